//! Checkpoints under the Burn strategy.

mod damage;
mod resize;
mod resume;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use burn::data::dataloader::DataLoader;
use burn_convoy::{
    optim::{Curve, Rule, ScheduleConfig, Updater, UpdaterConfig, WeightAverage},
    train::{CheckpointConfig, Every, LocalSgdConfig, TrainError, Trained},
    weights_hash,
};

use crate::{support::*, transports::on_first_rank};

/// A run with every kind of state.
#[derive(Clone)]
struct Run {
    config: LocalSgdConfig,
    /// Makes each launch a loader of its own, as a new process would have.
    loader: Arc<dyn Fn() -> Arc<dyn DataLoader<Batch>>>,
    model: fn() -> Net,
    updater: Updater,
    epochs: usize,
    every: Every,
}

impl Run {
    fn new(config: LocalSgdConfig, records: usize) -> Self {
        Self {
            config,
            loader: Arc::new(move || loader(records, 4)),
            model: || Net::normalized(0, &devices()[0]),
            updater: UpdaterConfig::new(Rule::adamw())
                .with_average(Some(WeightAverage::ema(0.9)))
                .init()
                .unwrap(),
            epochs: 2,
            every: Every::steps(1),
        }
    }

    fn launch(&self, workspace: &Path) -> Result<Trained<Net>, TrainError> {
        let checkpoints =
            CheckpointConfig::new(workspace.into()).with_every(self.every).with_keep(usize::MAX);
        let schedule =
            ScheduleConfig::new(0.02, Curve::Inverse { gamma: 0.1, power: 1.0 }).init().unwrap();
        let setup = training(workspace, (self.loader)(), self.epochs);
        self.config.init().checkpointing(checkpoints).launch(
            setup,
            (self.model)(),
            self.updater.clone(),
            schedule,
        )
    }
}

fn outcome(trained: &Trained<Net>) -> (u64, Option<u64>, u64) {
    (
        weights_hash(&trained.model),
        trained.averaged.as_ref().map(weights_hash),
        trained.samples_seen,
    )
}

fn folder(workspace: &Path, step: usize) -> PathBuf {
    workspace.join(format!("checkpoints/step-{step}"))
}

/// The steps of a workspace's checkpoints, in rising order.
pub fn steps(workspace: &Path) -> Vec<usize> {
    let names = fs::read_dir(workspace.join("checkpoints"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let mut steps: Vec<_> =
        names.filter_map(|name| name.to_str()?.strip_prefix("step-")?.parse().ok()).collect();
    steps.sort_unstable();
    steps
}

/// Leaves a workspace as a kill would have, just after the checkpoint of `step`.
pub fn rewind(workspace: &Path, step: usize) {
    on_first_rank(|| {
        let later = steps(workspace).into_iter().filter(|&other| other > step);
        later.for_each(|later| fs::remove_dir_all(folder(workspace, later)).unwrap());
    });
}
