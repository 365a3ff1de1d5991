use std::{
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

/// Why data could not be opened or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DataError {
    /// A file is missing or unreadable.
    #[error("cannot read {}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system or the decompressor reported.
        cause: io::Error,
    },
    /// A file is damaged, or does not hold what was asked for.
    #[error("{}: {problem}", path.display())]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A line of a text file is wrong or ambiguous.
    #[error("{}, line {line}: {problem}", path.display())]
    Line {
        /// The file.
        path: PathBuf,
        /// The line, from 1.
        line: u64,
        /// What is wrong with it.
        problem: String,
    },
    /// A record is invalid, and the budget for skipping such records is used up.
    #[error("{cause} (`max_invalid` lets {budget} such records be skipped in a sweep)")]
    InvalidRecord {
        /// What is wrong with the record.
        cause: Arc<DataError>,
        /// The setting.
        budget: usize,
    },
    /// A source panicked, or returned another number of records than it was asked for.
    #[error("the source failed on the chunk of records {records:?}: {problem}")]
    Chunk {
        /// The records that it was asked for.
        records: Range<usize>,
        /// What it did.
        problem: String,
    },
    /// A stream is missing, or cannot take the form that was asked for.
    #[error("stream {name:?} {problem}")]
    Stream {
        /// The stream.
        name: String,
        /// What is wrong.
        problem: String,
    },
    /// A setting is out of range.
    #[error("{0}")]
    Setting(String),
    /// A saved state belongs to another order.
    #[error("cannot resume: the {changed} is not that of the saved state")]
    StateMismatch {
        /// What differs.
        changed: &'static str,
    },
    /// A randomizer was read as a `Dataset` in an order that defeats its window.
    #[error(
        "the data is larger than the window and is being read out of order, at a chunk for each \
         record: it is already shuffled, so remove `.shuffle()`, or make the window hold all of it"
    )]
    Thrashing,
    /// A loader ended before its own `progress` said that it was complete.
    #[error(
        "the loader ended after {delivered} of its {promised} items; did one of its threads panic?"
    )]
    ShortEpoch {
        /// The items that came.
        delivered: usize,
        /// The items that it announced.
        promised: usize,
    },
    /// An error of your own [`ChunkSource`](super::ChunkSource) or dataset.
    #[error(transparent)]
    Source(Box<dyn std::error::Error + Send + Sync>),
}

impl DataError {
    pub(super) fn io(path: &Path, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::UnexpectedEof => Self::invalid(path, "the file is truncated"),
            _ => Self::Io { path: path.into(), cause },
        }
    }

    pub(super) fn invalid(path: &Path, problem: impl ToString) -> Self {
        Self::Invalid { path: path.into(), problem: problem.to_string() }
    }

    pub(super) fn line(path: &Path, line: u64, problem: impl ToString) -> Self {
        Self::Line { path: path.into(), line, problem: problem.to_string() }
    }

    pub(super) fn stream(name: &str, problem: impl ToString) -> Self {
        Self::Stream { name: name.into(), problem: problem.to_string() }
    }
}
