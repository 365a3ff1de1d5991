//! A run of workers from its start or its checkpoint to its end. Burn's strategy and the job
//! driver both take it through its epochs.

use std::time::{Duration, Instant};

use burn::{
    data::dataloader::DataLoader,
    optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler,
    tensor::{Device, Distribution, Tensor},
    train::{LearnerModel, TrainStep},
};

use super::{
    Moment, Resumed, TrainError,
    checkpoint::{Header, Identity, Place, Resumption, Signals, Workspace, Writer},
    feed::Counter,
    own_loop::replicas,
    worker::{Agenda, Loader, Memory, Observer, Routine, Worker},
};
use crate::{
    comm::{Comm, Failure, Team},
    data::{self, BatchSize, Batches, BlockLoader},
    norm,
    optim::Updater,
    params::{replica, training_device},
    sync::{LocalSgdConfig, SyncStatistics, Synced},
};

pub(crate) struct Plan<'a, M: LearnerModel> {
    pub team: &'a Team,
    pub config: &'a LocalSgdConfig,
    pub devices: &'a [Device],
    pub workspace: Option<&'a Workspace>,
    pub loader: Loader<M>,
    pub batches_per_step: usize,
    pub counter: Option<&'a Counter<<M as TrainStep>::Input>>,
    pub memory: Option<Memory<M>>,
    /// What else tells the run from another.
    pub description: Option<serde_json::Value>,
    /// The epochs that are already done, unless a checkpoint says otherwise.
    pub epochs_done: usize,
}

pub(crate) struct Run<'a, M: LearnerModel> {
    plan: Plan<'a, M>,
    pub workers: Vec<Worker<M>>,
    pub shares: Vec<Loader<M>>,
    /// For each worker, if layers are split.
    fillers: Vec<Loader<M>>,
    seed: u64,
    writer: Option<Writer>,
    signals: Option<Signals>,
    pub resumed: Resumed,
    /// The last pause.
    pub at: Moment,
    /// It has been interrupted, or its agenda has ended it.
    pub is_stopped: bool,
    /// The epoch that has ended is yet to be validated. A checkpoint remembers that.
    pub owes_review: bool,
    /// It has resumed in mid-epoch and not trained since, so its replicas may differ.
    is_open: bool,
    training_time: Duration,
}

pub(crate) struct Totals<M> {
    pub model: M,
    pub averaged: Option<M>,
    pub samples_seen: u64,
    pub statistics: Vec<SyncStatistics>,
    pub training_time: Duration,
    pub resumed: Resumed,
    pub was_signalled: bool,
}

impl<'a, M: LearnerModel> Plan<'a, M> {
    /// Starts this rank's workers: from the workspace's newest checkpoint, or with rank 0's weights.
    pub fn start(
        self,
        model: M,
        updater: &Updater,
        schedule: &ModuleLrScheduler,
    ) -> Result<Run<'a, M>, TrainError> {
        let Self { team, config, workspace, .. } = self;
        let every = workspace.map(|workspace| workspace.config.every);
        team.agree_on("its checkpoints", &every)?;
        team.agree("its gradient accumulation", self.batches_per_step as u64)?;
        team.agree("its first epoch", self.epochs_done as u64)?;
        team.agree("its data, seed, window or batch size", data::fingerprint(&*self.loader))?;
        let listens = workspace.is_some_and(|workspace| workspace.config.stop_on_signals);
        let signals = listens.then(Signals::listen).transpose().map_err(TrainError::Signals)?;
        let (identity, memory) =
            (workspace.map(|_| Identity::new(&replica(&model), updater, config)), self.memory);
        let workers = team.run(replicas(team, model, self.devices)?, |comm, model| {
            let (model, mut synced) =
                Synced::start(comm, config, model, updater.clone(), M::optimize)?;
            let model = synced.split(comm, config, model)?;
            Ok(Worker { memory, ..Worker::new(model, synced, schedule.clone()) })
        })?;
        if let Some(loader) =
            BlockLoader::recognise(&*self.loader).filter(|loader| loader.epoch() < self.epochs_done)
        {
            loader.set_epoch(self.epochs_done);
        }
        let draw = Tensor::<1>::random(
            [4],
            Distribution::Default,
            &training_device(&workers[0].model).inner(),
        );
        let mut run = Run {
            shares: shares(team, &*self.loader, &workers)?,
            fillers: workers
                .iter()
                .filter(|worker| !worker.synced.splits().is_empty())
                .map(|worker| data::one_record(&*self.loader, &training_device(&worker.model)))
                .collect(),
            workers,
            seed: team.first(xxhash_rust::xxh3::xxh3_64(draw.into_data().as_bytes())),
            writer: None,
            signals,
            resumed: Resumed::default(),
            at: Moment { epochs: self.epochs_done, ..Moment::default() },
            is_stopped: false,
            owes_review: false,
            is_open: false,
            training_time: Duration::ZERO,
            plan: self,
        };
        if let Some((workspace, identity)) = workspace.zip(identity) {
            run.take_up(workspace, identity)?;
        }
        Ok(run)
    }
}

impl<M: LearnerModel> Run<'_, M> {
    /// Trains until the epoch ends or the run is stopped. Then all replicas are equal.
    pub fn train_epoch(
        &mut self,
        observer: &impl Observer<<M as TrainStep>::Output>,
        agenda: &impl Agenda<M>,
    ) -> Result<(), TrainError> {
        let Plan { team, batches_per_step, counter, .. } = self.plan;
        let routine = Routine {
            batches_per_step,
            counter,
            epochs: self.at.epochs,
            // Burn has one generator for a process, so only a worker that is alone there can own it.
            seed: (self.workers.len() == 1).then_some(self.seed),
            writer: self.writer.as_ref(),
            signals: self.signals.as_ref(),
        };
        let loaders =
            self.shares.iter().enumerate().map(|(seat, share)| (share, self.fillers.get(seat)));
        let (start, inputs) = (Instant::now(), self.workers.drain(..).zip(loaders));
        let ends = team.run(inputs, |comm, (worker, loaders)| {
            worker.train_epoch(comm, loaders, &routine, observer, agenda)
        })?;
        self.training_time += start.elapsed();
        (self.at, self.is_stopped) = (ends[0].1, ends[0].2);
        (self.owes_review, self.is_open) = (self.at.ends_epoch, false);
        self.workers = ends.into_iter().map(|(worker, ..)| worker).collect();
        if let Some(loader) =
            BlockLoader::recognise(&*self.plan.loader).filter(|_| self.at.ends_epoch)
        {
            loader.set_epoch(loader.epoch() + 1);
        }
        self.writer.iter().filter(|writer| writer.has_failed()).try_for_each(Writer::finish)
    }

    /// Runs `job` on every worker, between epochs.
    pub fn on_workers<T: Send>(
        &mut self,
        job: impl Fn(&Comm, &Worker<M>) -> Result<T, Failure> + Sync,
    ) -> Result<Vec<T>, TrainError> {
        Ok(self.plan.team.run(&mut self.workers, |comm, worker| job(comm, worker))?)
    }

    /// After an epoch: takes a checkpoint if one is due, or the run is about to end.
    pub fn checkpoint(&mut self, is_last: bool) -> Result<(), TrainError> {
        let (at, owes_review) = (self.at, self.owes_review);
        let is_due =
            |writer: &&Writer| at.ends_epoch && (is_last || writer.config.every.is_due(at));
        if let Some(writer) = self.writer.as_ref().filter(is_due) {
            self.plan.team.run(
                self.workers.iter_mut().zip(&self.shares),
                |comm, (worker, share)| {
                    writer.save(comm, worker, Place::default().in_share(&**share), at, owes_review)
                },
            )?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Totals<M>, TrainError> {
        self.writer.iter().try_for_each(Writer::finish)?;
        if self.is_open {
            self.workers = self
                .plan
                .team
                .run(self.workers.drain(..), |comm, worker| Ok(worker.close(comm)?))?;
        }
        let (loader, was_signalled) =
            (self.plan.loader.clone(), self.signals.as_ref().is_some_and(Signals::has_come));
        let mut ends = self.on_workers(|comm, Worker { model, synced, samples, .. }| {
            let refit = |averaged| {
                norm::refit(comm, averaged, &*loader, |model, batch| TrainStep::step(model, batch))
            };
            let averaged = synced.averaged(comm, model, *samples)?.map(refit).transpose()?;
            Ok((synced.whole(comm, model)?, averaged, comm.all_gather(&[*samples])?.iter().sum()))
        })?;
        let (model, averaged, samples_seen) = ends.swap_remove(0);
        Ok(Totals {
            averaged,
            samples_seen,
            statistics: self.workers.iter().map(|worker| worker.synced.statistics()).collect(),
            model,
            training_time: self.training_time,
            resumed: self.resumed,
            was_signalled: self.plan.team.any(was_signalled) && self.is_stopped,
        })
    }

    /// Goes on from the workspace's newest checkpoint, if it has one, and readies it for more.
    fn take_up(&mut self, workspace: &Workspace, identity: Identity) -> Result<(), TrainError> {
        let (team, ours) = (self.plan.team, BlockLoader::recognise(&*self.plan.loader));
        let mut header = self.header(identity, ours.as_deref());
        let (newest, skipped) = workspace.newest(team)?;
        self.resumed.skipped = skipped;
        if let Some(checkpoint) = newest {
            let saved = Resumption::new(checkpoint, &mut header, team.workers(), ours.as_deref())?;
            self.workers =
                team.run(self.workers.drain(..), |comm, worker| saved.restore(comm, worker))?;
            let (step, epochs) = (saved.checkpoint.manifest.step, saved.checkpoint.manifest.epochs);
            (self.seed, self.resumed.step, self.resumed.changes) =
                (header.seed, step, saved.changes);
            self.at = Moment {
                step,
                since: step.saturating_sub(1),
                epochs,
                ends_epoch: saved.checkpoint.manifest.epoch_steps == 0,
            };
            (self.owes_review, self.is_open) =
                (saved.checkpoint.manifest.owes_review, !self.at.ends_epoch);
            match ours.zip(header.batch) {
                Some((loader, (size, global))) => {
                    let fits = size.per_step(header.trainers) == global;
                    let resized = loader.resized(if fits {
                        size
                    } else {
                        BatchSize::global(global, size.unit)
                    });
                    self.shares = shares(team, &*resized, &self.workers)?;
                    self.workers
                        .iter()
                        .zip(&self.shares)
                        .try_for_each(|(worker, share)| worker.place.seek(&**share))?;
                    let places = saved.workers[..header.trainers]
                        .iter()
                        .filter_map(|state| state.place.loader);
                    loader.set_epoch(places.map(|place| place.epoch()).min().unwrap_or(epochs));
                }
                // Burn's loaders draw each epoch's order when it is begun.
                None => self
                    .shares
                    .iter()
                    .for_each(|share| (0..epochs).for_each(|_| drop(share.iter()))),
            }
        }
        team.agree("the checkpoint that it sees", self.at.step as u64)?;
        if team.rank() == 0 {
            workspace.tidy(self.at.step).inspect_err(|error| team.fail(error))?;
        }
        self.writer = Some(Writer::new(workspace, header, self.at.step));
        Ok(())
    }

    fn header(
        &self,
        identity: Identity,
        ours: Option<&BlockLoader<<M as TrainStep>::Input>>,
    ) -> Header {
        let (Plan { config, loader, batches_per_step, .. }, worker) =
            (&self.plan, &self.workers[0]);
        let (trainers, first_rate) =
            (worker.synced.trainers, worker.schedule.clone().step().base());
        let mut identity = identity
            .with("gradient accumulation", batches_per_step)
            .with("job", &self.plan.description);
        if ours.is_none() {
            // Nothing else can be learnt of Burn's loaders.
            let whole = loader.slice(0, loader.num_items());
            let first =
                Batches::new(&*whole).next().and_then(Result::ok).map(|(_, records)| records);
            identity =
                identity.with("number of records", loader.num_items()).with("batch size", first);
        }
        Header {
            identity,
            trainers,
            batch: ours.map(BlockLoader::batch_size).map(|size| (size, size.per_step(trainers))),
            block_momentum: config.method.block_momentum_for(trainers),
            seed: self.seed,
            free: Identity::default()
                .with("first rate", first_rate)
                .with("sync period", config.period)
                .with("sync method", &config.method),
            splits: worker.synced.splits().clone(),
        }
    }
}

/// Each local worker's share, on its device.
fn shares<M: LearnerModel>(
    team: &Team,
    loader: &dyn DataLoader<<M as TrainStep>::Input>,
    workers: &[Worker<M>],
) -> Result<Vec<Loader<M>>, TrainError> {
    let devices: Vec<_> = workers.iter().map(|worker| training_device(&worker.model)).collect();
    let shares =
        data::shares(loader, team.local_workers(), workers[0].synced.trainers, &devices[0])?;
    Ok(shares.iter().zip(&devices).map(|(share, device)| share.to_device(device)).collect())
}
