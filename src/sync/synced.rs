//! One worker's optimizer, with whatever keeps its replica in sync with the others.

use std::time::Instant;

use burn::{
    module::Module,
    optim::{GradientsParams, lr_scheduler::module_lr_scheduler::ModuleLearningRate},
};

use super::{
    LocalSgdConfig, Restored, Snapshot, SyncMethod, SyncStatistics,
    peer::{Optimize, Peer},
    report::Report,
    servers::Client,
    statistics::Ledger,
    weights::Inventory,
};
use crate::{
    comm::{Comm, Failure, WorkerError},
    optim::{Updater, UpdaterError},
    params::Splits,
};

pub(crate) struct Synced<M> {
    pub(super) member: Member,
    /// The workers that train. Those after them sit on ranks of servers.
    pub trainers: usize,
    method: Method<M>,
}

/// What a worker has under every method.
pub(super) struct Member {
    pub updater: Updater,
    pub inventory: Inventory,
    pub ledger: Ledger,
}

enum Method<M> {
    Peer(Box<Peer<M>>),
    Client(Client),
}

/// What has come of waiting for the other workers. All that get one of the last two get the same.
#[derive(Clone, Copy)]
pub(crate) enum Rest {
    /// They cannot pause here, so this one takes more steps.
    GoOn,
    /// All have taken so many steps of the epoch, or have no more data in it.
    Paused { steps: u64, stopping: bool },
    /// The busiest has taken so many steps, and all replicas are equal.
    EpochOver { steps: u64, stopping: bool },
}

impl<M: Module> Synced<M> {
    /// Starts from the weights of worker 0, because ranks initialize their models apart.
    pub fn start(
        comm: &Comm,
        config: &LocalSgdConfig,
        replica: M,
        updater: Updater,
        optimize: Optimize<M>,
    ) -> Result<(M, Self), Failure> {
        let mut inventory = Inventory::new(&replica);
        inventory.check_untied()?;
        // The replicas of one process are copies of one model.
        let replica =
            if comm.team.ranks() > 1 { inventory.broadcast(comm, replica)? } else { replica };
        let (trainers, method) = match &config.method {
            SyncMethod::Servers(topology) => {
                let client = Client::start(comm, topology, &replica, &inventory, &updater)?;
                (client.trainers(), Method::Client(client))
            }
            _ => {
                (comm.team.workers(), Method::Peer(Box::new(Peer::start(comm, config, optimize)?)))
            }
        };
        let ledger = Ledger::new(trainers, comm.worker() == 0, config.log_every);
        Ok((replica, Self { member: Member { updater, inventory, ledger }, trainers, method }))
    }

    /// Before the first step: leaves the replica with its worker's share of the layers that can be split.
    pub fn split(
        &mut self,
        comm: &Comm,
        config: &LocalSgdConfig,
        replica: M,
    ) -> Result<M, UpdaterError> {
        self.member.inventory.split(comm, config, &self.member.updater, replica)
    }

    pub fn splits(&self) -> &Splits {
        &self.member.inventory.splits
    }

    /// Between epochs: the replica with its split layers whole, in inference mode.
    pub fn whole(&self, comm: &Comm, model: &M) -> Result<M, WorkerError> {
        self.member.inventory.joined(comm, model.valid())
    }

    /// Takes a step, and syncs if that is due.
    pub fn step(
        &mut self,
        comm: &Comm,
        lr: ModuleLearningRate,
        model: M,
        grads: GradientsParams,
        samples: usize,
    ) -> Result<M, WorkerError> {
        comm.check()?;
        match &mut self.method {
            Method::Peer(peer) => peer.step(comm, &mut self.member, lr, model, grads, samples),
            Method::Client(client) => {
                client.step(comm, &mut self.member, lr, model, grads, samples)
            }
        }
    }

    /// This worker's steps in the epoch so far.
    pub fn epoch_steps(&self) -> u64 {
        match &self.method {
            Method::Peer(peer) => peer.epoch_steps(),
            Method::Client(client) => client.steps,
        }
    }

    /// Has all workers pause soon, at one step, and learn that they are to stop.
    pub fn request_stop(&mut self) {
        match &mut self.method {
            Method::Peer(peer) => peer.request_stop(),
            Method::Client(client) => client.request_stop(),
        }
    }

    /// Whether to [`rest`](Self::rest) now, given the step of the epoch at which all plan to pause.
    pub fn must_rest(&self, until: u64) -> bool {
        match &self.method {
            Method::Peer(peer) => peer.must_rest(until),
            Method::Client(client) => client.must_rest(until),
        }
    }

    /// Attends the syncs of the others until all pause, or all have `finished` their data. A pause
    /// changes nothing in what the run computes.
    ///
    /// `next_lr` is called once for each step that this worker takes fewer than the busiest.
    pub fn rest(
        &mut self,
        comm: &Comm,
        model: M,
        until: u64,
        finished: bool,
        next_lr: impl FnMut() -> ModuleLearningRate,
    ) -> Result<(M, Rest), WorkerError> {
        match &mut self.method {
            Method::Peer(peer) => peer.rest(comm, &mut self.member, model, finished, next_lr),
            Method::Client(client) => {
                client.rest(comm, &mut self.member, model, until, finished, next_lr)
            }
        }
    }

    /// Ends the run from a pause, with equal replicas.
    pub fn close(
        &mut self,
        comm: &Comm,
        model: M,
        next_lr: impl FnMut() -> ModuleLearningRate,
    ) -> Result<M, WorkerError> {
        match &mut self.method {
            Method::Peer(peer) => Ok(peer.rest(comm, &mut self.member, model, true, next_lr)?.0),
            Method::Client(_) => Ok(model),
        }
    }

    /// Servers cannot tell a worker that has gone from one that is slow.
    pub fn check_departure(&self, comm: &Comm) -> Result<(), WorkerError> {
        match &self.method {
            Method::Client(client) if client.is_in_epoch() => {
                Err(WorkerError::Left { worker: comm.worker() })
            }
            _ => Ok(()),
        }
    }

    /// In a pause: the mean of the replicas, in inference mode.
    pub fn common(&self, comm: &Comm, model: &M) -> Result<M, WorkerError> {
        let unsynced = match &self.method {
            Method::Peer(peer) => peer.unsynced(),
            Method::Client(_) => Report::default(),
        };
        self.mean(comm, model.valid(), unsynced)
    }

    /// In a pause: the mean of the workers' weight averages, if they keep any, by their `samples`.
    pub fn averaged(&self, comm: &Comm, model: &M, samples: u64) -> Result<Option<M>, WorkerError> {
        let averaged = match &self.method {
            _ if self.member.updater.whole.average.is_none() => None,
            Method::Peer(_) => self.member.updater.averaged(model),
            Method::Client(client) => Some(client.averaged(comm, &self.member, model)?),
        };
        averaged
            .map(|model| self.mean(comm, model, Report { samples, ..Report::default() }))
            .transpose()
    }

    fn mean(&self, comm: &Comm, copy: M, mine: Report) -> Result<M, WorkerError> {
        let weight = mine.weight(&mine.exchange(comm, &[])?.0, comm.worker());
        self.whole(comm, &self.member.inventory.clone().mean(comm, copy.train(), weight)?)
    }

    /// In a pause.
    pub fn snapshot(&self, comm: &Comm) -> Snapshot {
        match &self.method {
            Method::Peer(peer) => peer.snapshot(comm, &self.member),
            Method::Client(client) => client.snapshot(comm),
        }
    }

    /// The server groups whose state this worker is to restore, and the number of all.
    pub fn server_groups(&self, comm: &Comm) -> (Vec<usize>, usize) {
        match &self.method {
            Method::Peer(_) => (Vec::new(), 0),
            Method::Client(client) => client.server_groups(comm),
        }
    }

    /// Before the first step. `model` has the saved weights.
    pub fn restore(&mut self, model: M, mut saved: Restored) -> Result<M, Failure> {
        let updater = &mut self.member.updater;
        if let Some(state) = saved.optimizer.take() {
            *updater = updater.clone().with_state(state)?;
        }
        let model = updater.attach(model);
        match &mut self.method {
            Method::Peer(peer) => peer.restore(&mut self.member, saved),
            Method::Client(client) => client.restore(saved)?,
        }
        Ok(model)
    }

    pub fn updater(&self) -> &Updater {
        &self.member.updater
    }

    pub fn statistics(&self) -> SyncStatistics {
        self.member.ledger.total
    }

    /// Leaves the time since the last sync out of the statistics.
    pub fn restart_clock(&mut self) {
        self.member.ledger.clock = Instant::now();
    }
}
