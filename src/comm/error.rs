/// Whatever made a worker give up.
pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Why workers could not start, or did not finish.
///
/// Under MPI a worker's failure is not returned: it is printed, and every rank is ended.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WorkerError {
    /// The number of workers is out of range.
    #[error("a process runs from 1 to {limit} workers, not {workers}")]
    Count {
        /// The number asked for.
        workers: usize,
        /// The most that a process runs.
        limit: usize,
    },
    /// The program cannot work with the way in which it was started.
    #[error("cannot start: {0}")]
    Launch(String),
    /// Ranks that must run the same job do not.
    #[error("rank {rank} differs from rank 0 in {what}: every rank must run the same job")]
    Disagreement {
        /// The first rank that differs.
        rank: usize,
        /// What it has differently.
        what: &'static str,
    },
    /// A worker met an error.
    #[error("worker {worker} failed: {cause}")]
    Failed {
        /// The worker's index over all ranks.
        worker: usize,
        /// Its error.
        cause: Failure,
    },
    /// A worker panicked.
    #[error("worker {worker} panicked: {message}")]
    Panicked {
        /// The worker's index over all ranks.
        worker: usize,
        /// The panic's message.
        message: String,
    },
}

/// Ends the wait of a worker whose teammate has gone. The teammate's own error is the one reported.
#[derive(Debug, thiserror::Error)]
#[error("another worker left before this one had finished")]
pub(crate) struct Abandoned;
