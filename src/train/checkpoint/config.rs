use std::path::PathBuf;

use burn::config::Config;

use crate::{
    optim::{Limit, UpdaterError},
    train::Every,
};

/// Configuration of checkpoints that hold a whole run. A run that finds one goes on from it.
#[derive(Config, Debug)]
pub struct CheckpointConfig {
    /// They are folders `checkpoints/step-N` in here. All ranks must see the same files.
    pub workspace: PathBuf,
    /// After each epoch by default. One is also taken when a run ends or is interrupted.
    #[config(default = "Every::epochs(1)")]
    pub every: Every,
    /// How many of the newest stay; two by default.
    #[config(default = 2)]
    pub keep: usize,
    /// Installs handlers by which SIGINT, SIGTERM and SIGUSR1 interrupt the run.
    #[config(default = false)]
    pub stop_on_signals: bool,
}

impl CheckpointConfig {
    pub(crate) fn check(&self) -> Result<(), UpdaterError> {
        Limit::Positive.check("keep", self.keep as f64).and(self.every.check())
    }
}
