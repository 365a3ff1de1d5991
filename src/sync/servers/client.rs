//! One worker's side of a run with servers.

use std::{sync::Arc, time::Instant};

use burn::{
    module::Module,
    optim::{GradientsParams, lr_scheduler::module_lr_scheduler::ModuleLearningRate},
    store::RecordError,
    tensor::TensorData,
};

use super::{
    Topology,
    message::{Clock, News, Push, Request},
    service::{Part, Service},
    slices::Cut,
};
use crate::{
    comm::{Comm, Failure, WorkerError},
    optim::{Updater, UpdaterError},
    params::{Role, host_device, is_finite, listings, with_host_tensors},
    sync::{
        Holder, Rest, Restored, Round, Snapshot,
        gradients::Gradients,
        report::Report,
        synced::Member,
        weights::{CHANGING, Inventory},
    },
};

pub(in crate::sync) struct Client {
    service: Arc<Service>,
    server_group: usize,
    /// Where all groups were at the last pause.
    paused_at: Clock,
    /// This worker's steps in the epoch.
    pub steps: u64,
    is_in_epoch: bool,
    has_left: bool,
    wants_stop: bool,
    halt: Clock,
    /// Its samples since the last pause.
    samples: u64,
}

impl Client {
    pub fn start(
        comm: &Comm,
        topology: &Topology,
        replica: &impl Module,
        inventory: &Inventory,
        updater: &Updater,
    ) -> Result<Self, Failure> {
        let team = comm.team;
        let placement = topology.place(team.ranks(), team.local_workers().len())?;
        let unsuited = |setting, remedy: &str| {
            Err(UpdaterError::Unsuited { setting, remedy: remedy.into() }.into())
        };
        if !inventory.tables.is_empty() {
            return unsuited(
                "servers",
                "they hold no `SparseEmbedding`; use Burn's `Embedding`, or another method",
            );
        }
        if updater.whole.clip_norm.is_some() && placement.shards() > 1 {
            return unsuited(
                "clip_norm",
                "no server sees the whole gradient; use one server, `clip_value` or the all-reduce method",
            );
        }
        let server_group = placement.server_group(comm.worker(), team.rank());
        let service = comm.dealt(|| {
            let cut = Cut::new(&inventory.listed(CHANGING).collect::<Vec<_>>(), placement.shards());
            let service =
                Arc::new(Service::start(team, placement, cut, updater, &host_device(replica))?);
            Ok(vec![service; team.local_workers().len()])
        })?;
        Ok(Self {
            service,
            server_group,
            paused_at: Clock::default(),
            steps: 0,
            is_in_epoch: false,
            has_left: false,
            wants_stop: false,
            halt: Clock::NEVER,
            samples: 0,
        })
    }

    pub fn trainers(&self) -> usize {
        self.service.placement.trainers
    }

    pub fn is_in_epoch(&self) -> bool {
        self.is_in_epoch
    }

    pub fn request_stop(&mut self) {
        self.wants_stop = true;
    }

    pub fn must_rest(&self, until: u64) -> bool {
        self.steps >= until || self.at(self.steps) >= self.halt
    }

    pub fn step<M: Module>(
        &mut self,
        comm: &Comm,
        member: &mut Member,
        lr: ModuleLearningRate,
        model: M,
        grads: GradientsParams,
        samples: usize,
    ) -> Result<M, WorkerError> {
        let (worker, model) = (comm.worker(), self.open_epoch(comm, member, model)?);
        if worker >= self.trainers() {
            return Err(WorkerError::Failed {
                worker,
                cause: "a rank of servers takes no steps".into(),
            });
        }
        self.steps += 1;
        if self.wants_stop {
            self.halt = self.halt.min(self.at(self.steps + self.service.placement.max_staleness));
        }
        let (came, clock, Member { inventory, ledger, .. }) =
            (Instant::now(), self.at(self.steps), member);
        let grads = Gradients::take(&model, inventory, grads).into_dense().zip(&inventory.dense);
        let grads = grads.filter(|(_, listing)| CHANGING.contains(&listing.role));
        let model = with_host_tensors(model, &inventory.dense, CHANGING, |mut weights| {
            let (mut sent, mut rates) = (Vec::new(), Vec::new());
            for ((grad, listing), weight) in grads.zip(&weights) {
                rates.push(
                    grad.is_some().then(|| lr.lr_from_param(listing.id, Some(&listing.path))),
                );
                sent.push(match grad {
                    Some(grad) => grad.convert_dtype(weight.dtype()),
                    None if listing.role == Role::Statistic => weight.clone(),
                    None => TensorData::full_dtype(weight.shape().clone(), 0, weight.dtype()),
                });
            }
            check_finite(comm, inventory, &sent)?;
            let push = Request::Push(Push { worker, clock, samples, rates, halt: self.halt });
            let news = self.call(comm, &push, &sent, &mut weights)?;
            let staleness =
                clock.steps - news.iter().map(News::slowest).fold(clock, Ord::min).steps;
            ledger.total.total_staleness += staleness;
            ledger.total.max_staleness = ledger.total.max_staleness.max(staleness);
            self.halt = news.iter().map(|news| news.halt).fold(self.halt, Ord::min);
            Ok::<_, WorkerError>(weights)
        })?;
        // The samples of the others are counted at the next pause.
        ledger.enter(came, came, samples as u64, samples as u64);
        self.samples += samples as u64;
        Ok(model)
    }

    pub fn rest<M: Module>(
        &mut self,
        comm: &Comm,
        member: &mut Member,
        model: M,
        until: u64,
        finished: bool,
        mut next_lr: impl FnMut() -> ModuleLearningRate,
    ) -> Result<(M, Rest), WorkerError> {
        let model = self.open_epoch(comm, member, model)?;
        let (came, trains) = (Instant::now(), comm.worker() < self.trainers());
        let leaves = finished && trains && !std::mem::replace(&mut self.has_left, true);
        let request =
            Request::Rest { leaving: leaves.then(|| comm.worker()), until: self.at(until) };
        let model = with_host_tensors(model, &member.inventory.dense, CHANGING, |mut weights| {
            self.call(comm, &request, &[], &mut weights)?;
            check_finite(comm, &member.inventory, &weights).map(|()| weights)
        })?;

        let (samples, stopped) = (std::mem::take(&mut self.samples), self.wants_stop);
        let mine =
            Report { samples, epoch_steps: self.steps, finished, stopped, ..Report::default() };
        let (all, _) = mine.exchange(comm, &[])?;
        self.service.drain(&|| comm.check_all_present())?;
        comm.barrier()?;
        let (steps, stopping) = (all.epoch_steps, all.stopped);
        member.ledger.enter_wait(came, all.samples - samples);
        if !all.finished {
            self.paused_at.steps = steps;
            return Ok((model, Rest::Paused { steps, stopping }));
        }
        self.paused_at = self.paused_at.next_epoch();
        (self.steps..steps).for_each(|_| drop(next_lr()));
        (self.steps, self.is_in_epoch, self.has_left) = (0, false, false);
        member.ledger.close_epoch();
        Ok((model, Rest::EpochOver { steps, stopping }))
    }

    /// Its server group's average of the weights.
    pub fn averaged<M: Module>(
        &self,
        comm: &Comm,
        member: &Member,
        model: &M,
    ) -> Result<M, WorkerError> {
        let mut copy = model.valid().train();
        if !self.is_in_epoch {
            copy = self.upload(comm, member, copy)?;
        }
        let averaged =
            with_host_tensors(copy, &member.inventory.dense, CHANGING, |mut weights| {
                self.call(comm, &Request::Average, &[], &mut weights).map(|_| weights)
            })?;
        Ok(averaged.valid())
    }

    pub fn snapshot(&self, comm: &Comm) -> Snapshot {
        let hosted = self.service.hosted.iter().filter(|_| comm.leads_process());
        let optimizers = hosted.map(|(&(group, shard), hosted)| {
            (Holder::Server { group, shard }, hosted.shard.lock().store.updater.clone())
        });
        Snapshot {
            round: Round { epoch_steps: self.steps, ..Round::default() },
            has_weights: comm.worker() == 0,
            optimizers: optimizers.collect(),
            outer: Vec::new(),
        }
    }

    pub fn server_groups(&self, comm: &Comm) -> (Vec<usize>, usize) {
        let hosted = self.service.hosted.keys().filter(|_| comm.leads_process());
        let mut groups: Vec<_> = hosted.map(|&(group, _)| group).collect();
        groups.dedup();
        (groups, self.service.placement.server_groups)
    }

    pub fn restore(&mut self, saved: Restored) -> Result<(), RecordError> {
        (self.steps, self.paused_at.steps) = (saved.round.epoch_steps, saved.paused_at);
        for ((group, _), hosted) in &self.service.hosted {
            if let Some(state) = saved.server_groups.get(group) {
                hosted.shard.lock().store.restore(state)?;
            }
        }
        Ok(())
    }

    fn at(&self, steps: u64) -> Clock {
        Clock { steps, ..self.paused_at }
    }

    /// Takes up what has been done to the replicas since the last epoch.
    fn open_epoch<M: Module>(
        &mut self,
        comm: &Comm,
        member: &Member,
        model: M,
    ) -> Result<M, WorkerError> {
        if std::mem::replace(&mut self.is_in_epoch, true) {
            return Ok(model);
        }
        let known = member.inventory.dense.iter().map(|listing| (listing.id, listing.role));
        if !listings(&model).iter().map(|listing| (listing.id, listing.role)).eq(known) {
            let cause = "with servers, the same parameters must train for the whole run".into();
            return Err(WorkerError::Failed { worker: comm.worker(), cause });
        }
        self.upload(comm, member, model)
    }

    /// Gives the shards of each process the weights of its replicas, which are equal.
    fn upload<M: Module>(&self, comm: &Comm, member: &Member, model: M) -> Result<M, WorkerError> {
        with_host_tensors(model, &member.inventory.dense, CHANGING, |weights| {
            let sliced = self.service.cut.read(&weights);
            for (&(_, shard), hosted) in self.service.hosted.iter().filter(|_| comm.leads_process())
            {
                hosted.shard.lock().open(&sliced[shard], self.paused_at);
            }
            comm.barrier().map(|()| weights)
        })
    }

    fn call(
        &self,
        comm: &Comm,
        request: &Request,
        sent: &[TensorData],
        weights: &mut [TensorData],
    ) -> Result<Vec<News>, WorkerError> {
        let cut = &self.service.cut;
        let mut sent =
            if request.brings_buffers() { cut.read(sent) } else { Vec::new() }.into_iter();
        let part =
            |(shard, received)| Part { shard, sent: sent.next().unwrap_or_default(), received };
        let parts = cut.write(weights).into_iter().enumerate().map(part).collect();
        let caller = comm.worker() - comm.team.local_workers().start;
        self.service.call(caller, self.server_group, request, parts, &|| comm.check_all_present())
    }
}

fn check_finite(
    comm: &Comm,
    inventory: &Inventory,
    buffers: &[TensorData],
) -> Result<(), WorkerError> {
    match buffers.iter().zip(inventory.listed(CHANGING)).find(|(buffer, _)| !is_finite(buffer)) {
        Some((_, listing)) => {
            Err(WorkerError::NotFinite { worker: comm.worker(), parameter: listing.path.clone() })
        }
        None => Ok(()),
    }
}
