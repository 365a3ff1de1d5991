use std::time::Duration;

/// Whatever made a worker give up.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Why workers could not start, or did not finish. Workers are counted over all ranks.
///
/// Under MPI a worker's failure is not returned: it is printed with its rank, and every rank is ended.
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
        /// The worker.
        worker: usize,
        /// Its error.
        cause: Failure,
    },
    /// A worker panicked.
    #[error("worker {worker} panicked: {message}")]
    Panicked {
        /// The worker.
        worker: usize,
        /// The panic's message.
        message: String,
    },
    /// A worker returned while others needed it.
    #[error(
        "worker {worker} returned while others were still syncing: every worker must finish every epoch"
    )]
    Left {
        /// The worker.
        worker: usize,
    },
    /// Workers made different calls where all must make the same.
    #[error(
        "worker {worker} is out of step with worker {other}: all must sum, share and finish epochs in the same order"
    )]
    OutOfStep {
        /// The worker that came later.
        worker: usize,
        /// The one that was waiting.
        other: usize,
    },
    /// Workers did not come to a sync in time.
    #[error("workers {workers:?} have stalled: the others gave up after {deadline:?}")]
    Stalled {
        /// The late workers.
        workers: Vec<usize>,
        /// How long the others waited.
        deadline: Duration,
    },
    /// A value was NaN or infinite. It has reached neither another worker nor a checkpoint.
    #[error("worker {worker} has a value that is not finite in `{parameter}`")]
    NotFinite {
        /// The worker.
        worker: usize,
        /// The path of the parameter in the model.
        parameter: String,
    },
    /// A thread that serves parameters has failed.
    #[error("a parameter server failed: {0}")]
    Server(String),
    /// Another worker has failed. Pass this on: the run ends with that worker's error.
    #[error("another worker has failed")]
    Abandoned,
}
