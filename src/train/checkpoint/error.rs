use std::path::{Path, PathBuf};

use crate::comm::Failure;

/// Why a checkpoint could not be written, or a run could not go on from one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// A file could not be read or written, as on a full disk. Earlier checkpoints are whole.
    #[error("cannot use {}: {cause}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What went wrong.
        cause: Failure,
    },
    /// Another run is using the workspace.
    #[error("another job is using {}: wait for it, or choose another workspace", .0.display())]
    InUse(PathBuf),
    /// Some rank does not see the files of rank 0.
    #[error("not all ranks see the same {}: put the workspace on a shared file system", .0.display())]
    NotShared(PathBuf),
    /// There are checkpoints, but none is whole.
    #[error("no checkpoint is whole ({}): restore one, or remove them to start afresh", .0.join("; "))]
    AllDamaged(Vec<String>),
    /// A later release wrote the checkpoint.
    #[error("{} has format {found}, and this release reads up to {known}: upgrade burn-convoy", path.display())]
    Format {
        /// The checkpoint.
        path: PathBuf,
        /// Its version.
        found: u32,
        /// The newest version that can be read.
        known: u32,
    },
    /// The checkpoint is of another run.
    #[error("cannot go on from {}: {}. Undo that, or choose another workspace", path.display(), differences.join("; "))]
    Mismatch {
        /// The checkpoint.
        path: PathBuf,
        /// What has changed.
        differences: Vec<String>,
    },
}

impl CheckpointError {
    pub(crate) fn at<E: Into<Failure>>(path: impl AsRef<Path>) -> impl FnOnce(E) -> Self {
        move |cause| Self::File { path: path.as_ref().into(), cause: cause.into() }
    }
}
