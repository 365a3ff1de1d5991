//! One worker's side of a run without servers: when to sync, and how.

use std::{sync::Arc, time::Instant};

use burn::{
    module::Module,
    optim::{
        GradientsParams, ModuleOptimizer, lr_scheduler::module_lr_scheduler::ModuleLearningRate,
    },
};

use super::{
    Holder, LocalSgdConfig, Period, Rest, Restored, Round, Snapshot, SyncMethod,
    config::Mechanism,
    gradients::Gradients,
    outer::Outcome,
    report::Report,
    synced::Member,
    weights::{CHANGING, Needed},
};
use crate::{
    comm::{Comm, Companions, Failure, WorkerError},
    optim::{Step, Updater},
    params::Role,
};

/// Has an optimizer take its step: `TrainStep::optimize`, which a model may have replaced.
pub(crate) type Optimize<M> = fn(M, &mut ModuleOptimizer, ModuleLearningRate, GradientsParams) -> M;

pub(super) struct Peer<M> {
    optimize: Optimize<M>,
    config: LocalSgdConfig,
    mechanism: Mechanism,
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
    stopping: bool,
    /// It may not pause before this step of the epoch or the next round, because others cannot.
    earliest_pause: u64,
}

impl<M: Module> Peer<M> {
    pub fn start(
        comm: &Comm,
        config: &LocalSgdConfig,
        optimize: Optimize<M>,
    ) -> Result<Self, Failure> {
        Ok(Self {
            optimize,
            config: config.clone(),
            mechanism: config.method.mechanism(comm.team.workers())?,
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
            stopping: false,
            earliest_pause: 0,
        })
    }

    pub fn step(
        &mut self,
        comm: &Comm,
        member: &mut Member,
        lr: ModuleLearningRate,
        model: M,
        grads: GradientsParams,
        samples: usize,
    ) -> Result<M, WorkerError> {
        let model = self.open_epoch(comm, member, model)?;
        self.mine.samples += samples as u64;
        self.mine.steps += 1;
        self.mine.epoch_steps += 1;
        self.mine.waiting = false;
        if self.joint_steps > 0 {
            return Ok(self.joint_step(comm, member, || lr, model, grads)?.0);
        }
        let model = self.update(&mut member.updater, lr, model, grads);
        if self.fraction_of_period(self.mine.steps, self.mine.samples) < 1.0 {
            return Ok(model);
        }
        let came = Instant::now();
        loop {
            // Those who would rather pause learn from this that they must finish the round first.
            let (all, _) = self.exchange(comm, &[])?;
            if !all.waiting {
                return self.round(comm, member, model, came, &all);
            }
        }
    }

    pub fn request_stop(&mut self) {
        self.mine.stopped = true;
    }

    pub fn must_rest(&self, until: u64) -> bool {
        // Others cannot put their gradients aside, so a joint step first spreads the word.
        let stops = self.stopping || (self.mine.stopped && self.joint_steps == 0);
        let steps = self.mine.epoch_steps;
        steps >= self.earliest_pause && (steps >= until || stops)
    }

    pub fn rest(
        &mut self,
        comm: &Comm,
        member: &mut Member,
        mut model: M,
        finished: bool,
        mut next_lr: impl FnMut() -> ModuleLearningRate,
    ) -> Result<(M, Rest), WorkerError> {
        model = self.open_epoch(comm, member, model)?;
        (self.mine.finished, self.mine.waiting) = (finished, !finished);
        loop {
            let came = Instant::now();
            let all = if self.joint_steps > 0 {
                let all;
                (model, all) =
                    self.joint_step(comm, member, &mut next_lr, model, GradientsParams::new())?;
                self.mine.epoch_steps = all.epoch_steps;
                if all.working {
                    continue;
                }
                all
            } else {
                self.exchange(comm, &[])?.0
            };
            let (steps, stopping) = (all.epoch_steps, self.stopping);
            if !all.waiting {
                model = self.round(comm, member, model, came, &all)?;
                if all.finished {
                    (self.mine.epoch_steps..steps).for_each(|_| drop(next_lr()));
                    self.mine = Report { stopped: self.mine.stopped, ..Report::default() };
                    self.is_in_epoch = false;
                    member.ledger.close_epoch();
                    return Ok((model, Rest::EpochOver { steps, stopping }));
                }
            } else if !all.working && all.fewest_waiting == steps {
                return Ok((model, Rest::Paused { steps, stopping }));
            } else if !finished && (all.working || self.mine.epoch_steps < steps) {
                self.earliest_pause = if all.working { u64::MAX } else { steps };
                return Ok((model, Rest::GoOn));
            }
        }
    }

    pub fn epoch_steps(&self) -> u64 {
        self.mine.epoch_steps
    }

    /// What weighs this replica in a mean of all: its work since the last sync. Elastic replicas
    /// differ even without any, and then weigh alike.
    pub fn unsynced(&self) -> Report {
        let least = matches!(self.mechanism, Mechanism::Elastic { .. }).into();
        Report { steps: self.mine.steps.max(least), ..self.mine }
    }

    pub fn snapshot(&self, comm: &Comm, member: &Member) -> Snapshot {
        let (Report { samples, steps, epoch_steps, .. }, worker) = (self.mine, comm.worker());
        let Self { outer_steps, longest_round, joint_steps, is_in_epoch: is_open, .. } = *self;
        let table_steps = member.inventory.synced_steps.clone();
        // After nothing but joint steps, all workers are alike.
        let is_distinct = worker == 0 || joint_steps == 0 || !member.inventory.splits.is_empty();
        Snapshot {
            round: Round {
                samples,
                steps,
                epoch_steps,
                is_open,
                outer_steps,
                longest_round,
                joint_steps,
                table_steps,
            },
            has_weights: is_distinct,
            optimizers: Vec::from_iter(
                is_distinct.then(|| (Holder::Worker(worker), member.updater.clone())),
            ),
            outer: if worker == 0 { self.companions.lock().clone() } else { Vec::new() },
        }
    }

    pub fn restore(&mut self, member: &mut Member, Restored { round, mut outer, .. }: Restored) {
        let Round {
            samples,
            steps,
            epoch_steps,
            is_open,
            outer_steps,
            longest_round,
            joint_steps,
            table_steps,
        } = round;
        self.mine = Report { samples, steps, epoch_steps, ..Report::default() };
        (self.is_in_epoch, self.joint_steps) = (is_open, joint_steps);
        (self.outer_steps, self.longest_round) = (outer_steps, longest_round);
        member.inventory.synced_steps.iter_mut().zip(table_steps).for_each(|(new, old)| *new = old);
        // A rule whose settings have given it other buffers keeps only the anchor.
        let len = 1 + self.mechanism.slots();
        for kept in outer.iter_mut().filter(|kept| !kept.is_empty() && kept.len() != len) {
            kept.truncate(1);
            kept.resize(len, kept[0].zeros_like());
        }
        if !outer.is_empty() {
            *self.companions.lock() = outer;
        }
    }

    fn exchange(&mut self, comm: &Comm, marks: &[u64]) -> Result<(Report, Vec<u64>), WorkerError> {
        self.mine.exchange(comm, marks).inspect(|(all, _)| self.stopping |= all.stopped)
    }

    /// Takes up what has been done to the replicas since the last epoch.
    fn open_epoch(&mut self, comm: &Comm, member: &mut Member, model: M) -> Result<M, WorkerError> {
        if std::mem::replace(&mut self.is_in_epoch, true) {
            return Ok(model);
        }
        member.inventory.refresh(&model);
        self.anchor_once_local(comm, member, model)
    }

    fn update(
        &self,
        updater: &mut Updater,
        lr: ModuleLearningRate,
        model: M,
        grads: GradientsParams,
    ) -> M {
        let Updater { optimizer, whole, .. } = updater;
        #[cfg(feature = "gpu")]
        let grads = crate::params::gpu::pack_single_filters(&model, grads);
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
        member: &mut Member,
        lr: impl FnOnce() -> ModuleLearningRate,
        model: M,
        grads: GradientsParams,
    ) -> Result<(M, Report), WorkerError> {
        let (grads, came) = (Gradients::take(&model, &member.inventory, grads), Instant::now());
        let (all, marked) = self.exchange(comm, &grads.marks())?;
        if !all.working {
            return Ok((model, all));
        }
        let began = Instant::now();
        let (model, grads) = grads.sum(
            comm,
            &member.inventory,
            model,
            &marked,
            self.mine.weight(&all, comm.worker()),
        )?;
        self.close_round(member, came, began, &all);
        self.joint_steps -= 1;
        let model = self.update(&mut member.updater, lr(), model, grads);
        Ok((self.anchor_once_local(comm, member, model)?, all))
    }

    /// Brings the weights together.
    fn round(
        &mut self,
        comm: &Comm,
        member: &mut Member,
        model: M,
        came: Instant,
        all: &Report,
    ) -> Result<M, WorkerError> {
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
        let weight = self.mine.weight(all, comm.worker());
        let mut model = member.inventory.with_buffers(
            comm,
            model,
            CHANGING,
            needed,
            |inventory, buffers| {
                comm.weighted_sum(
                    weight,
                    buffers,
                    Some(&inventory.names()),
                    &self.companions,
                    &outcome,
                )
            },
        )?;
        if self.config.reset_momentum && all.steps > 0 {
            model = member.updater.reset_momentum(model);
        }
        self.close_round(member, came, began, all);
        Ok(model)
    }

    fn close_round(&mut self, member: &mut Member, came: Instant, began: Instant, all: &Report) {
        member.ledger.enter(came, began, self.mine.samples, all.samples);
        (self.mine.samples, self.mine.steps, self.earliest_pause) = (0, 0, 0);
    }

    /// If steps are local, takes the replicas, which are equal, as the common model. The outer rule
    /// keeps its state unless the parameters are others.
    fn anchor_once_local(
        &self,
        comm: &Comm,
        member: &mut Member,
        model: M,
    ) -> Result<M, WorkerError> {
        if self.joint_steps > 0 || matches!(self.mechanism, Mechanism::Mean) {
            return Ok(model);
        }
        member.inventory.with_buffers(comm, model, CHANGING, Needed::All, |inventory, buffers| {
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
                        kept.resize_with(1 + self.mechanism.slots(), || buffer.zeros_like());
                        kept[0] = buffer.clone();
                    }
                }
            })?;
            Ok(buffers)
        })
    }
}
