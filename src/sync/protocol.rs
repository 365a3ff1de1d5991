//! One worker's side of a run: when to sync, and how.

use std::{sync::Arc, time::Instant};

use burn::{
    module::Module,
    optim::{
        GradientsParams, ModuleOptimizer, lr_scheduler::module_lr_scheduler::ModuleLearningRate,
    },
    tensor::TensorData,
};

use super::{
    LocalSgdConfig, Period, SyncMethod, SyncStatistics,
    config::Mechanism,
    gradients::Gradients,
    outer::Outcome,
    report::Report,
    statistics::Ledger,
    weights::{CHANGING, Inventory, Needed},
};
use crate::{
    comm::{Comm, Companions, Failure, Overwrite, WorkerError},
    optim::{Step, Updater},
    params::Role,
};

/// Has an optimizer take its step: `TrainStep::optimize`, which a model may have replaced.
pub(crate) type Optimize<M> = fn(M, &mut ModuleOptimizer, ModuleLearningRate, GradientsParams) -> M;

/// An optimizer that keeps its replica in sync with the others.
pub(crate) struct Synced<M> {
    pub updater: Updater,
    optimize: Optimize<M>,
    config: LocalSgdConfig,
    mechanism: Mechanism,
    inventory: Inventory,
    /// The common model and the outer rule's state, once for the process.
    companions: Arc<Companions>,
    outer_steps: usize,
    /// The most of a period that a round has had, which is less than all if epochs are shorter.
    longest_round: f64,
    is_in_epoch: bool,
    /// The steps that are still to be taken on the mean of all gradients.
    joint_steps: usize,
    mine: Report,
    /// Some worker has been asked to stop, and all know.
    pub stopped: bool,
    ledger: Ledger,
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
        let workers = comm.team.workers();
        let mut synced = Self {
            updater,
            optimize,
            config: config.clone(),
            mechanism: config.method.mechanism(workers)?,
            inventory: Inventory::new(&replica),
            companions: comm.shared(Companions::default)?,
            outer_steps: 0,
            longest_round: 0.0,
            is_in_epoch: false,
            joint_steps: if let SyncMethod::AllReduce = config.method {
                usize::MAX
            } else {
                config.warm_up_steps
            },
            mine: Report::default(),
            stopped: false,
            ledger: Ledger::new(workers, comm.worker() == 0, config.log_every),
        };
        // The replicas of one process are copies of one model.
        let replica = if comm.team.ranks() > 1 {
            synced.inventory.broadcast(comm, replica)?
        } else {
            replica
        };
        synced.restart_clock();
        Ok((replica, synced))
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
        let model = self.open_epoch(comm, model)?;
        self.mine.samples += samples as u64;
        self.mine.steps += 1;
        self.mine.epoch_steps += 1;
        if self.joint_steps > 0 {
            return Ok(self.joint_step(comm, || lr, model, grads)?.0);
        }
        let model = self.update(lr, model, grads);
        if self.fraction_of_period(self.mine.steps, self.mine.samples) < 1.0 {
            Ok(model)
        } else {
            Ok(self.round(comm, model)?.0)
        }
    }

    /// Attends the syncs of the others until all have finished, and ends with equal replicas.
    /// `next_lr` is called once for each step that this worker has taken fewer than the busiest.
    pub fn finish_epoch(
        &mut self,
        comm: &Comm,
        mut model: M,
        mut next_lr: impl FnMut() -> ModuleLearningRate,
    ) -> Result<M, WorkerError> {
        model = self.open_epoch(comm, model)?;
        (self.is_in_epoch, self.mine.finished) = (false, true);
        let mut all = Report::default();
        while self.joint_steps > 0 && !all.finished {
            (model, all) = self.joint_step(comm, &mut next_lr, model, GradientsParams::new())?;
            self.mine.epoch_steps = all.epoch_steps;
        }
        loop {
            (model, all) = self.round(comm, model)?;
            if all.finished {
                break;
            }
        }
        (self.mine.epoch_steps..all.epoch_steps).for_each(|_| drop(next_lr()));
        self.mine = Report { stopped: self.mine.stopped, ..Report::default() };
        self.ledger.close_epoch();
        Ok(model)
    }

    /// The mean of the workers' weight averages, if they keep any.
    pub fn averaged(&self, comm: &Comm, model: &M) -> Result<Option<M>, WorkerError> {
        let Some(averaged) = self.updater.averaged(model) else { return Ok(None) };
        let mine = Report { samples: self.ledger.total.own_samples, ..Report::default() };
        let weight = mine.weight(&mine.exchange(comm, &[])?.0, comm.worker());
        let mean = self.inventory.clone().with_buffers(
            comm,
            averaged.train(),
            CHANGING,
            Needed::All,
            |inventory, buffers| {
                comm.weighted_sum(
                    weight,
                    buffers,
                    Some(&names(inventory)),
                    &Companions::default(),
                    &Overwrite,
                )
            },
        )?;
        Ok(Some(mean.valid()))
    }

    /// Has all workers stop at the next sync.
    pub fn request_stop(&mut self) {
        self.mine.stopped = true;
    }

    pub fn statistics(&self) -> SyncStatistics {
        self.ledger.total
    }

    /// Leaves the time since the last sync out of the statistics.
    pub fn restart_clock(&mut self) {
        self.ledger.clock = Instant::now();
    }

    /// Takes up what has been done to the replicas since the last epoch.
    fn open_epoch(&mut self, comm: &Comm, model: M) -> Result<M, WorkerError> {
        if std::mem::replace(&mut self.is_in_epoch, true) {
            return Ok(model);
        }
        self.inventory.refresh(&model);
        self.anchor_once_local(comm, model)
    }

    fn update(&mut self, lr: ModuleLearningRate, model: M, grads: GradientsParams) -> M {
        let Updater { optimizer, whole, .. } = &mut self.updater;
        whole.step(optimizer, model, grads, |model, optimizer, grads| {
            (self.optimize)(model, optimizer, lr, grads)
        })
    }

    fn fraction_of_period(&self, steps: u64, samples: u64) -> f64 {
        match self.config.period {
            Period::Steps(period) => steps as f64 / period as f64,
            Period::Samples(period) => samples.max(1) as f64 / period as f64,
        }
    }

    /// Steps on the mean of all gradients, unless nobody has one.
    fn joint_step(
        &mut self,
        comm: &Comm,
        lr: impl FnOnce() -> ModuleLearningRate,
        model: M,
        grads: GradientsParams,
    ) -> Result<(M, Report), WorkerError> {
        let (grads, came) = (Gradients::take(&model, grads), Instant::now());
        let (all, marked) = self.mine.exchange(comm, &grads.marks())?;
        if all.finished {
            return Ok((model, all));
        }
        let began = Instant::now();
        let (model, grads) = grads.sum(
            comm,
            &self.inventory,
            model,
            &marked,
            self.mine.weight(&all, comm.worker()),
        )?;
        self.close_round(came, began, &all);
        self.joint_steps -= 1;
        let model = self.update(lr(), model, grads);
        Ok((self.anchor_once_local(comm, model)?, all))
    }

    /// Brings the weights together.
    fn round(&mut self, comm: &Comm, model: M) -> Result<(M, Report), WorkerError> {
        let came = Instant::now();
        let (all, _) = self.mine.exchange(comm, &[])?;
        let began = Instant::now();
        let outcome = match self.mechanism {
            Mechanism::Outer { ref config, rate } if all.steps > 0 => {
                self.outer_steps += 1;
                let fraction = self.fraction_of_period(all.most_steps, all.most_samples).min(1.0);
                self.longest_round = self.longest_round.max(fraction);
                Outcome::Outer {
                    step: Step::new(config, self.outer_steps, rate, Default::default()),
                    fraction: fraction / self.longest_round,
                }
            }
            Mechanism::Elastic { pull } => Outcome::Elastic {
                pull: if all.steps > 0 { pull } else { 0.0 },
                closes: all.finished,
            },
            _ => Outcome::Mean,
        };
        let needed = match self.mechanism {
            Mechanism::Mean if all.finished => Needed::Unequal,
            Mechanism::Mean => Needed::Moved,
            _ => Needed::All,
        };
        let weight = self.mine.weight(&all, comm.worker());
        let mut model =
            self.inventory.with_buffers(comm, model, CHANGING, needed, |inventory, buffers| {
                comm.weighted_sum(
                    weight,
                    buffers,
                    Some(&names(inventory)),
                    &self.companions,
                    &outcome,
                )
            })?;
        if self.config.reset_momentum && all.steps > 0 {
            model = self.updater.reset_momentum(model);
        }
        self.close_round(came, began, &all);
        Ok((model, all))
    }

    fn close_round(&mut self, came: Instant, began: Instant, all: &Report) {
        self.ledger.enter(came, began, self.mine.samples, all.samples);
        (self.mine.samples, self.mine.steps) = (0, 0);
        self.stopped |= all.stopped;
    }

    /// If steps are local, takes the replicas, which are equal, as the common model. The outer rule
    /// keeps its state unless the parameters are others.
    fn anchor_once_local(&mut self, comm: &Comm, model: M) -> Result<M, WorkerError> {
        let slots = match &self.mechanism {
            _ if self.joint_steps > 0 => return Ok(model),
            Mechanism::Mean => return Ok(model),
            Mechanism::Outer { config, rate } => {
                Step::new(config, 1, *rate, Default::default()).slots()
            }
            Mechanism::Elastic { .. } => 0,
        };
        self.inventory.with_buffers(comm, model, CHANGING, Needed::All, |inventory, buffers| {
            comm.shared(|| {
                let companions = &mut *self.companions.lock();
                if companions.len() != buffers.len() {
                    *companions = vec![Vec::new(); buffers.len()];
                }
                let each = companions.iter_mut().zip(&buffers).zip(inventory.listed(CHANGING));
                for ((kept, buffer), listing) in each {
                    kept.retain(|kept| {
                        listing.role == Role::Trained
                            && (kept.shape(), kept.dtype()) == (buffer.shape(), buffer.dtype())
                    });
                    if listing.role == Role::Trained {
                        kept.resize_with(1 + slots, || {
                            TensorData::full_dtype(buffer.shape().clone(), 0, buffer.dtype())
                        });
                        kept[0] = buffer.clone();
                    }
                }
            })?;
            Ok(buffers)
        })
    }
}

fn names(inventory: &Inventory) -> Vec<&str> {
    inventory.listed(CHANGING).map(|listing| &*listing.path).collect()
}
