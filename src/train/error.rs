use std::sync::Arc;

use burn::train::TrainingError;

use super::CheckpointError;
use crate::{comm::WorkerError, data::DataError, optim::UpdaterError};

/// Why training did not start, or did not finish.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TrainError {
    /// A setting is out of range.
    #[error(transparent)]
    Setting(#[from] UpdaterError),
    /// A loader could not be shared out.
    #[error(transparent)]
    Data(#[from] DataError),
    /// A worker could not start, or failed.
    #[error(transparent)]
    Worker(#[from] WorkerError),
    /// A checkpoint could not be written, or does not fit the run.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// Handlers for signals could not be installed.
    #[error("cannot listen for signals: {0}")]
    Signals(std::io::Error),
    /// Burn's metrics or checkpointer failed.
    #[error(transparent)]
    Burn(#[from] Arc<TrainingError>),
}
