use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{DataConfig, NetConfig};
use crate::{
    norm::BatchNormPassConfig,
    optim::{ScheduleConfig, UpdaterConfig},
    settings::{Defaults, filled, filled_option},
    train::{CheckpointConfig, Every, LocalSgdConfig},
};

/// All that decides a run. A TOML file has the same keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct JobConfig {
    /// The folder for all that the run writes. A run that finds checkpoints there goes on from them.
    pub workspace: PathBuf,
    /// When training ends. A finished run goes on if this is raised.
    pub length: Length,
    /// Decides the order of the data, and weights that are yet to be drawn.
    #[serde(default)]
    pub seed: u64,
    /// [Names of devices](crate::open_device), which the workers of each host take in turn. By
    /// default they use the model's.
    #[serde(default)]
    pub devices: Vec<String>,
    /// Model files or checkpoint folders whose weights start a fresh run, matched by name. Later
    /// ones win.
    #[serde(default)]
    pub pretrained: Vec<PathBuf>,
    /// The batches whose gradients are summed for a step.
    #[serde(default = "one")]
    pub accumulate: usize,
    /// When the means of the training metrics are shown; each 100 steps and each epoch by default.
    #[serde(default = "often")]
    pub display: Every,
    /// When the validation data is run; after each epoch by default, and always at the end.
    #[serde(default = "each_epoch")]
    pub validate: Every,
    /// When the test data is run; only at the end by default.
    #[serde(default)]
    pub test: Every,
    /// When a checkpoint is taken; after each epoch by default, and always at the end.
    #[serde(default = "each_epoch")]
    pub checkpoint: Every,
    /// How many of the newest checkpoints stay; two by default.
    #[serde(default = "usual_keep")]
    pub keep: usize,
    /// Whether SIGINT, SIGTERM and SIGUSR1 make the run save and stop, as they do by default.
    #[serde(default = "yes")]
    pub stop_on_signals: bool,
    /// Writes the model's outputs for the test data to `predictions.csv`.
    #[serde(default)]
    pub predictions: bool,
    /// The files that [`Job::data`](super::Job::data) opens.
    pub data: Option<DataConfig>,
    /// AdamW by default.
    #[serde(default = "Defaults::defaults", deserialize_with = "filled")]
    pub updater: UpdaterConfig,
    /// A constant 0.001 by default.
    #[serde(default = "Defaults::defaults", deserialize_with = "filled")]
    pub schedule: ScheduleConfig,
    /// Parameters with a rate or decay of their own. The scales of groups that overlap multiply.
    #[serde(default)]
    pub groups: Vec<GroupConfig>,
    /// The workers, and their sync method or topology.
    #[serde(default = "Defaults::defaults", deserialize_with = "filled")]
    pub sync: LocalSgdConfig,
    /// The pass after training, if there is to be one. It has the workers of `sync`.
    #[serde(default, deserialize_with = "filled_option")]
    pub batch_norm: Option<BatchNormPassConfig>,
    /// The model, for [`Job::train_net`](super::Job::train_net).
    pub net: Option<NetConfig>,
}

/// How long a job trains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Length {
    /// Optimizer steps of each worker, over as many epochs as that takes.
    Steps(usize),
    /// Whole epochs.
    Epochs(usize),
}

/// Factors on the rate and the decay of some parameters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupConfig {
    /// The paths of parameters or of modules, such as `layers.0.bias` or `encoder`.
    pub paths: Vec<String>,
    /// On the schedule's rate.
    #[serde(default = "one")]
    pub rate_scale: f64,
    /// On L1, L2 and decoupled decay, with AdamW's own.
    #[serde(default = "one")]
    pub decay_scale: f64,
}

pub(super) fn one<T: num_traits::One>() -> T {
    T::one()
}

fn yes() -> bool {
    true
}

fn often() -> Every {
    Every { steps: Some(100), ..each_epoch() }
}

fn each_epoch() -> Every {
    Every::epochs(1)
}

fn usual_keep() -> usize {
    CheckpointConfig::new(PathBuf::new()).keep
}

impl JobConfig {
    /// A job with all other fields at their defaults.
    pub fn new(workspace: impl Into<PathBuf>, length: Length) -> Self {
        let required = serde_json::json!({ "workspace": "", "length": length });
        Self {
            workspace: workspace.into(),
            ..Self::deserialize(required).expect("all else has a default")
        }
    }

    pub(super) fn checkpoints(&self) -> CheckpointConfig {
        let Self { checkpoint: every, keep, stop_on_signals, .. } = *self;
        CheckpointConfig { workspace: self.workspace.clone(), every, keep, stop_on_signals }
    }
}
