use std::{
    env,
    fmt::Display,
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
    time::Duration,
};

use super::{DEFAULT_DEADLINE, Line, WorkerError};

/// This process's place among those that `mpirun` started. Alone, it is rank 0 of 1.
///
/// Every rank ends a run with the same model, so let rank 0 alone print and save it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// The index of this process, from 0.
    pub rank: usize,
    /// The number of processes.
    pub ranks: usize,
    /// A random number that all ranks of this launch share, such as to name a fresh workspace by.
    pub job: u64,
}

impl Process {
    /// Finds out the place of this process. Under `mpirun` the first call starts MPI, which is
    /// finalized when the process exits.
    ///
    /// # Errors
    /// If the program was started on several ranks that cannot reach each other, as when it was
    /// built without the `mpi` feature.
    pub fn current() -> Result<Self, WorkerError> {
        let (world, job) = joined()?;
        Ok(Self { rank: world.rank(), ranks: world.ranks(), job })
    }
}

/// What a rank is about to do.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "only MPI calls the roll by itself"))]
pub(super) enum Call {
    Exit,
    /// Its workers have all returned.
    Return,
    Gather,
    Sum,
}

/// The processes of a job. All of them make the same calls in the same order.
///
/// The calls cannot fail: where a process is lost, late or out of step, the whole job is ended.
pub(super) trait World: Send + Sync {
    fn rank(&self) -> usize;

    fn ranks(&self) -> usize;

    /// Waits until all ranks are about to do the same, with as many bytes.
    fn roll_call(&self, call: Call, bytes: usize, deadline: Duration);

    /// Every rank's words, end to end in rank order. All ranks give the same number.
    fn all_gather(&self, words: &[u64], deadline: Duration) -> Vec<u64>;

    /// Sends to and receives from the given ranks, all at once. Unlike the calls above, it concerns
    /// only those ranks, and threads may make it side by side on different lines.
    fn exchange(
        &self,
        line: Line,
        outgoing: &[(usize, &[u8])],
        incoming: Vec<(usize, &mut [u8])>,
        deadline: Duration,
    );

    /// A whole message that has arrived on `line`, from the given rank or any, and its sender.
    fn try_receive(&self, line: Line, from: Option<usize>) -> Option<(usize, Vec<u8>)>;

    /// Ends the other processes, and with them this one. Returns only if there are none.
    fn fail(&self, error: &dyn Display);
}

/// The [`World`], with the deadline of one run.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub world: &'static dyn World,
    pub deadline: Duration,
}

impl Link {
    pub fn rank(self) -> usize {
        self.world.rank()
    }

    pub fn ranks(self) -> usize {
        self.world.ranks()
    }

    pub fn roll_call(self, call: Call, bytes: usize) {
        self.world.roll_call(call, bytes, self.deadline);
    }

    pub fn all_gather(self, words: &[u64]) -> Vec<u64> {
        self.world.all_gather(words, self.deadline)
    }

    pub fn exchange(self, outgoing: &[(usize, &[u8])], incoming: Vec<(usize, &mut [u8])>) {
        self.world.exchange(Line::Collective, outgoing, incoming, self.deadline);
    }
}

struct Alone;

impl World for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn ranks(&self) -> usize {
        1
    }

    fn roll_call(&self, _: Call, _: usize, _: Duration) {}

    fn all_gather(&self, words: &[u64], _: Duration) -> Vec<u64> {
        words.to_vec()
    }

    fn exchange(&self, _: Line, _: &[(usize, &[u8])], _: Vec<(usize, &mut [u8])>, _: Duration) {}

    fn try_receive(&self, _: Line, _: Option<usize>) -> Option<(usize, Vec<u8>)> {
        None
    }

    fn fail(&self, _error: &dyn Display) {}
}

/// Joins the job on first use. MPI can be started only once, so a process has one world.
pub(super) fn world() -> Result<&'static dyn World, WorkerError> {
    Ok(joined()?.0)
}

/// The world, and a random number of its rank 0.
fn joined() -> Result<(&'static dyn World, u64), WorkerError> {
    static WORLD: LazyLock<Result<(&'static dyn World, u64), String>> = LazyLock::new(|| {
        join().map(|world| {
            (world, world.all_gather(&[RandomState::new().hash_one(())], DEFAULT_DEADLINE)[0])
        })
    });
    WORLD.clone().map_err(WorkerError::Launch)
}

/// The least number of ranks that the launcher has started, or `None` if there is no launcher.
pub(super) fn announced_ranks() -> Option<usize> {
    // Open MPI sets the first and MPICH's family the second; PMIx, as under Slurm, gives only a rank.
    number("OMPI_COMM_WORLD_SIZE")
        .or_else(|| number("PMI_SIZE"))
        .or_else(|| Some(slurm_tasks().max(number("PMIX_RANK")? + 1)))
}

/// The tasks that `srun` has started together.
fn slurm_tasks() -> usize {
    number("SLURM_STEP_NUM_TASKS").unwrap_or(1)
}

fn number(variable: &str) -> Option<usize> {
    env::var(variable).ok()?.parse().ok()
}

fn join() -> Result<&'static dyn World, String> {
    let at_least = announced_ranks();
    #[cfg(feature = "mpi")]
    if at_least.is_some()
        && let Some(world) = super::mpi::join()?
    {
        return Ok(world);
    }
    let remedy = if cfg!(feature = "mpi") {
        "use the launcher of the MPI library that the program was built with"
    } else {
        "build with burn-convoy's `mpi` feature"
    };
    match at_least {
        Some(2..) => Err(format!(
            "this process is one of several MPI ranks, but would train alone: {remedy}"
        )),
        None if slurm_tasks() > 1 => {
            Err("this process is one of several Slurm tasks, but would train alone: \
             give srun `--mpi=pmix`, or unset SLURM_STEP_NUM_TASKS if each task is a run of its own"
                .into())
        }
        _ => Ok(&Alone),
    }
}
