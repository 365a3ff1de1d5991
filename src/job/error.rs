use std::path::{Path, PathBuf};

use crate::{
    comm::{Failure, WorkerError},
    data::DataError,
    norm::BatchNormError,
    train::{CheckpointError, TrainError},
};

/// Why a job was refused, or did not finish.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JobError {
    /// A file could not be read or written.
    #[error("cannot use {}: {cause}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What went wrong.
        cause: Failure,
    },
    /// The job cannot be run as it is written.
    #[error("{}{problem}", place.as_ref().map(|(path, line)| format!("{}, line {line}: ", path.display())).unwrap_or_default())]
    Invalid {
        /// The file and the line, from 1, unless the job was written in code.
        place: Option<(PathBuf, usize)>,
        /// What is wrong, and what to change.
        problem: String,
    },
    /// The data could not be opened or read.
    #[error(transparent)]
    Data(#[from] DataError),
    /// Training could not start, or failed.
    #[error(transparent)]
    Train(#[from] TrainError),
    /// The batch-norm pass failed.
    #[error(transparent)]
    BatchNorm(#[from] BatchNormError),
}

impl JobError {
    pub(super) fn at<E: Into<Failure>>(path: impl AsRef<Path>) -> impl FnOnce(E) -> Self {
        move |cause| Self::File { path: path.as_ref().into(), cause: cause.into() }
    }
}

impl From<CheckpointError> for JobError {
    fn from(error: CheckpointError) -> Self {
        Self::Train(error.into())
    }
}

impl From<WorkerError> for JobError {
    fn from(error: WorkerError) -> Self {
        Self::Train(error.into())
    }
}
