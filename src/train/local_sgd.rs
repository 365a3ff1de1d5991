use std::{mem, sync::Arc, time::Duration};

use burn::{
    config::Config,
    optim::{ModuleOptimizer, lr_scheduler::module_lr_scheduler::ModuleLrScheduler},
    train::{
        Interruption, Learner, LearnerModel, SupervisedTraining, TrainingError, TrainingStrategy,
        renderer::MetricsRenderer,
    },
};
use parking_lot::Mutex;

use super::{
    ProgressRenderer,
    epochs::{Strategy, Totals},
};
use crate::{
    comm::{Team, WorkerError},
    data::DataError,
};

/// Configuration of local SGD: workers train replicas on their own shares of the data, and replace
/// them by their mean every few steps.
///
/// The workers are threads of this process and, under `mpirun`, of all other ranks too.
#[derive(Config, Debug)]
pub struct LocalSgdConfig {
    /// The worker threads in each process, which divide its cores between them.
    ///
    /// The number changes the result, so it is never taken from the machine.
    #[config(default = 1)]
    pub workers: usize,
    /// The optimizer steps between two averagings. Each epoch also ends with one.
    #[config(default = 16)]
    pub sync_every: usize,
}

/// What [`LocalSgdConfig::launch`] returns.
#[non_exhaustive]
pub struct Trained<M> {
    /// The averaged model, in inference mode. It is the same on every rank.
    pub model: M,
    /// The records that all workers of all ranks trained on.
    pub samples_seen: u64,
    /// The time spent training, with loading and syncing, and without validation.
    pub training_time: Duration,
    /// Set if this process's `Interrupter` ended the run.
    pub interrupted: Option<Interruption>,
    /// Burn's dashboard stays on the screen until this is dropped.
    pub renderer: Box<dyn MetricsRenderer>,
}

impl<M> Trained<M> {
    /// The throughput of all workers together.
    pub fn samples_per_second(&self) -> f64 {
        if self.samples_seen == 0 {
            0.0
        } else {
            self.samples_seen as f64 / self.training_time.as_secs_f64()
        }
    }
}

/// Why training did not start, or did not finish.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TrainError {
    /// The sync period is zero.
    #[error("sync_every must be at least 1 step")]
    SyncPeriod,
    /// A loader could not be shared out.
    #[error(transparent)]
    Data(#[from] DataError),
    /// A worker could not start, or failed.
    #[error(transparent)]
    Worker(#[from] WorkerError),
    /// Burn's metrics or checkpointer failed.
    #[error(transparent)]
    Burn(#[from] Arc<TrainingError>),
}

impl LocalSgdConfig {
    /// Trains `model`, in place of `training.launch(Learner::new(model, optimizer, lr))`.
    ///
    /// Metrics, early stopping, gradient accumulation, checkpoints and the dashboard work as they
    /// were set up in `training`. Any Burn loader and optimizer will do. The loader's batch size
    /// is that of one worker, and every worker runs on the model's device.
    ///
    /// Under `mpirun`, call it on every rank. Training starts from rank 0's weights, and only rank
    /// 0 validates, draws the dashboard and writes files.
    ///
    /// # Errors
    /// If a setting is out of range or differs between ranks, or a worker fails or panics. Under
    /// MPI a worker's failure is printed and ends all ranks.
    pub fn launch<M: LearnerModel>(
        &self,
        mut training: SupervisedTraining<M>,
        model: M,
        optimizer: impl Into<crate::optim::Updater>,
        lr: impl Into<ModuleLrScheduler>,
    ) -> Result<Trained<M>, TrainError> {
        if self.sync_every == 0 {
            return Err(TrainError::SyncPeriod);
        }
        crate::params::retain_freed_memory();
        let strategy = Arc::new(Strategy {
            team: Team::new(self.workers)?,
            optimizer: optimizer.into().optimizer,
            schedule: lr.into(),
            steps_per_sync: self.sync_every as u64,
            outcome: Mutex::new(Ok(Totals::default())),
        });
        if strategy.team.rank() != 0 {
            training = training
                .renderer(Box::new(ProgressRenderer::silent()))
                .with_application_logger(None);
        }
        let learner = Learner::new(model, strategy.optimizer.clone(), strategy.schedule.clone());
        let result = training
            .with_training_strategy(TrainingStrategy::Custom(strategy.clone()))
            .launch(learner);

        let Totals { samples_seen, training_time } =
            mem::replace(&mut *strategy.outcome.lock(), Ok(Totals::default()))?;
        if let Some(error) = result.error {
            return Err(error.into());
        }
        Ok(Trained {
            model: result.model,
            samples_seen,
            training_time,
            interrupted: result.interrupted,
            renderer: result.renderer,
        })
    }
}
