use std::{io, path::PathBuf};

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
    /// A setting is out of range.
    #[error("{0}")]
    Setting(String),
    /// A source broke its contract by returning another number of records than it was asked for.
    #[error("the source returned {returned} records for the range {start}..{end}")]
    WrongCount {
        /// The first record asked for.
        start: usize,
        /// One past the last record asked for.
        end: usize,
        /// How many came back.
        returned: usize,
    },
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
    /// An error of your own [`ChunkSource`](super::ChunkSource).
    #[error(transparent)]
    Source(Box<dyn std::error::Error + Send + Sync>),
}
