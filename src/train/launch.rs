//! Workers under Burn's `SupervisedTraining`.

use std::{sync::Arc, time::Duration};

use burn::{
    optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler,
    tensor::Device,
    train::{
        Interrupter, Interruption, Learner, LearnerModel, SupervisedTraining, TrainStep,
        TrainingStrategy, renderer::MetricsRenderer,
    },
};
use parking_lot::Mutex;

use super::{
    CheckpointConfig, ProgressRenderer, Resumed, SyncFigure, SyncMetric, TrainError,
    checkpoint::Workspace, epochs::Strategy, feed::Counter, run::Totals,
};
use crate::{
    optim::Updater,
    sync::{LocalSgdConfig, SyncStatistics},
};

/// A [`LocalSgdConfig`] as a Burn training strategy, with the settings that a config cannot hold.
pub struct LocalSgd<M: LearnerModel> {
    pub(super) config: LocalSgdConfig,
    pub(super) counter: Option<Counter<<M as TrainStep>::Input>>,
    pub(super) devices: Vec<Device>,
    checkpoints: Option<CheckpointConfig>,
    /// Worker 0's statistics at its last sync.
    pub(super) latest: Arc<Mutex<SyncStatistics>>,
}

/// What [`LocalSgd::launch`] returns.
#[non_exhaustive]
pub struct Trained<M> {
    /// The model, in inference mode. It is the same on every rank.
    pub model: M,
    /// If the updater keeps a weight average: its mean over the workers, with batch-norm statistics
    /// refitted in a single pass.
    pub averaged: Option<M>,
    /// The samples that all workers of all ranks trained on, with those before a resume.
    pub samples_seen: u64,
    /// The time spent training, with loading and syncing, and without validation.
    pub training_time: Duration,
    /// The statistics of each worker of this process.
    pub statistics: Vec<SyncStatistics>,
    /// What was found in the workspace of its checkpoints.
    pub resumed: Resumed,
    /// Set if this process's `Interrupter` ended the run, or a signal to any rank did.
    pub interrupted: Option<Interruption>,
    /// Burn's dashboard stays on the screen until this is dropped.
    pub renderer: Box<dyn MetricsRenderer>,
}

impl<M> Trained<M> {
    /// The throughput of all workers together.
    pub fn samples_per_second(&self) -> f64 {
        SyncStatistics {
            samples: self.statistics[0].samples,
            elapsed: self.training_time,
            ..Default::default()
        }
        .samples_per_second()
    }
}

impl LocalSgdConfig {
    /// The strategy, to give it more settings before it is launched.
    pub fn init<M: LearnerModel>(&self) -> LocalSgd<M> {
        LocalSgd {
            config: self.clone(),
            counter: None,
            devices: Vec::new(),
            checkpoints: None,
            latest: Arc::default(),
        }
    }

    /// Short for [`init`](Self::init) and [`LocalSgd::launch`].
    ///
    /// # Errors
    /// As that.
    pub fn launch<M: LearnerModel>(
        &self,
        training: SupervisedTraining<M>,
        model: M,
        optimizer: impl Into<Updater>,
        lr: impl Into<ModuleLrScheduler>,
    ) -> Result<Trained<M>, TrainError> {
        self.init().launch(training, model, optimizer, lr)
    }
}

impl<M: LearnerModel> LocalSgd<M> {
    /// Says how many samples a batch's loss is a mean over, such as its tokens. Without it they are
    /// its records. They weigh the workers, and are what periods and statistics count.
    #[must_use]
    pub fn counting(
        self,
        samples: impl Fn(&<M as TrainStep>::Input) -> usize + Send + Sync + 'static,
    ) -> Self {
        Self { counter: Some(Box::new(samples)), ..self }
    }

    /// Takes checkpoints, and goes on from the newest if there is one.
    #[must_use]
    pub fn checkpointing(self, config: CheckpointConfig) -> Self {
        Self { checkpoints: Some(config), ..self }
    }

    /// Has the workers of each host take these devices in turn, in place of the model's.
    #[must_use]
    pub fn on(self, devices: impl IntoIterator<Item = Device>) -> Self {
        Self { devices: devices.into_iter().collect(), ..self }
    }

    /// A figure of this run's syncs, for `SupervisedTraining::metric_train_numeric`.
    pub fn metric(&self, figure: SyncFigure) -> SyncMetric {
        SyncMetric::new(figure, self.latest.clone())
    }

    /// Trains `model`, in place of `training.launch(Learner::new(model, optimizer, lr))`.
    ///
    /// Metrics, early stopping, gradient accumulation, checkpoints and the dashboard work as they
    /// were set up in `training`. Any Burn loader and optimizer will do. The loader's batch size
    /// is that of one worker.
    ///
    /// Under `mpirun`, call it on every rank. Training starts from rank 0's weights, and only rank
    /// 0 draws the dashboard and writes files.
    ///
    /// # Errors
    /// If a setting is out of range or differs between ranks, a value is not finite, or a worker
    /// fails, panics or stalls. Under MPI a worker's failure is printed and ends all ranks.
    pub fn launch(
        self,
        mut training: SupervisedTraining<M>,
        model: M,
        optimizer: impl Into<Updater>,
        lr: impl Into<ModuleLrScheduler>,
    ) -> Result<Trained<M>, TrainError> {
        let (updater, schedule) = (optimizer.into(), lr.into());
        let team = self.config.team(&updater)?;
        let workspace =
            self.checkpoints.as_ref().map(|config| Workspace::open(&team, config)).transpose()?;
        if team.rank() != 0 {
            training = training
                .renderer(Box::new(ProgressRenderer::silent()))
                .with_application_logger(None);
        }
        let learner = Learner::new(model, updater.optimizer.clone(), schedule.clone());
        let strategy = Arc::new(Strategy {
            settings: self,
            team,
            workspace,
            updater,
            schedule,
            outcome: Mutex::new(None),
        });
        let result = training
            .with_training_strategy(TrainingStrategy::Custom(strategy.clone()))
            .launch(learner);

        let outcome = strategy.outcome.lock().take().transpose()?;
        if let Some(error) = result.error {
            return Err(error.into());
        }
        let Totals {
            averaged,
            samples_seen,
            statistics,
            training_time,
            resumed,
            was_signalled,
            ..
        } = outcome.expect("Burn runs the strategy, or gives an error");
        Ok(Trained {
            model: result.model,
            averaged,
            samples_seen,
            resumed,
            training_time,
            statistics,
            interrupted: result.interrupted.or_else(|| was_signalled.then(by_signal).flatten()),
            renderer: result.renderer,
        })
    }
}

/// Only an `Interrupter` can make one.
fn by_signal() -> Option<Interruption> {
    let interrupter = Interrupter::new();
    interrupter.stop(Some("a signal"));
    interrupter.interruption()
}
