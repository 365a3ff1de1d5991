//! The worker loop. It knows nothing of Burn's metrics, dashboard or checkpoints.

use burn::{
    data::dataloader::DataLoader,
    optim::{
        GradientsAccumulator, GradientsParams, ModuleOptimizer,
        lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler},
    },
    train::{InferenceStep, LearnerModel, TrainStep},
};

use crate::{
    comm::{Comm, Failure},
    data::Batches,
    params::Rows,
    sync::{Averaging, Work},
};

/// Hears of each batch that a worker has processed.
pub(super) trait Observer<Output>: Sync {
    fn batch(
        &self,
        output: Output,
        records: usize,
        lr: Option<ModuleLearningRate>,
    ) -> Result<(), Failure>;

    fn interrupted(&self) -> bool;
}

/// When workers step and sync.
pub(super) struct Rhythm {
    pub batches_per_step: usize,
    pub steps_per_sync: u64,
}

/// One replica, with an optimizer and a schedule that no other worker shares.
pub(super) struct Worker<M> {
    pub model: M,
    pub optimizer: ModuleOptimizer,
    pub schedule: ModuleLrScheduler,
    pub averaging: Averaging,
    /// Over all workers, up to the last sync.
    pub samples_seen: u64,
}

impl<M: LearnerModel> Worker<M> {
    /// Trains until every worker has used up its share, or one is interrupted. All replicas end equal.
    pub fn train_epoch(
        mut self,
        comm: &Comm,
        share: &dyn DataLoader<<M as TrainStep>::Input>,
        rhythm: &Rhythm,
        observer: &impl Observer<<M as TrainStep>::Output>,
    ) -> Result<Self, Failure> {
        let mut batches = Batches::new(share);
        loop {
            self.model = Rows::Padded.arrange(self.model);
            let mut mine = Work::default();
            while mine.steps < rhythm.steps_per_sync && !mine.interrupted {
                let step = batches.by_ref().take(rhythm.batches_per_step);
                let Some((grads, lr, samples)) = self.gradients(comm, step, observer)? else {
                    break;
                };
                self.model = self.model.optimize(&mut self.optimizer, lr, grads);
                mine = Work {
                    samples: mine.samples + samples,
                    steps: mine.steps + 1,
                    interrupted: observer.interrupted(),
                };
            }

            let all;
            (self.model, all) = self.averaging.sync(comm, self.model, mine)?;
            self.samples_seen += all.samples;
            // A worker with a shorter share must not fall behind on the schedule.
            for _ in mine.steps..all.steps {
                self.schedule.step();
            }
            if all.steps < rhythm.steps_per_sync || all.interrupted {
                self.model = Rows::Packed.arrange(self.model);
                return Ok(self);
            }
        }
    }

    /// The summed gradients, the rate and the samples of one step, or `None` if it has no batch.
    fn gradients<E: Into<Failure>>(
        &mut self,
        comm: &Comm,
        batches: impl Iterator<Item = Result<(<M as TrainStep>::Input, usize), E>>,
        observer: &impl Observer<<M as TrainStep>::Output>,
    ) -> Result<Option<(GradientsParams, ModuleLearningRate, u64)>, Failure> {
        let (mut sum, mut lr, mut samples) = (GradientsAccumulator::new(), None, 0);
        for batch in batches {
            comm.check()?;
            let (batch, records) = batch.map_err(Into::into)?;
            let lr = lr.get_or_insert_with(|| self.schedule.step());
            let output = TrainStep::step(&self.model, batch);
            sum.accumulate(&self.model, output.grads);
            samples += records as u64;
            observer.batch(output.item, records, Some(lr.clone()))?;
        }
        Ok(lr.map(|lr| (sum.grads(), lr, samples)))
    }
}

/// Runs a model that is in inference mode over a share of the validation data.
pub(super) fn validate<M: InferenceStep>(
    comm: &Comm,
    model: &M,
    share: &dyn DataLoader<M::Input>,
    observer: &impl Observer<M::Output>,
) -> Result<(), Failure> {
    for batch in Batches::new(share).take_while(|_| !observer.interrupted()) {
        comm.check()?;
        let (batch, records) = batch?;
        observer.batch(model.step(batch), records, None)?;
    }
    Ok(())
}
