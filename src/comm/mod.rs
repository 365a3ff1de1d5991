//! How bytes move between workers.
//!
//! A job is one or more processes, the [`World`](world::World), each running a [`Team`] of worker
//! threads. For a collective, a team's threads meet, and the last to arrive does the work for all
//! of them, including the exchange with other processes. Threads, MPI ranks and threads within
//! ranks are thus one code path.

mod bridge;
mod collective;
mod cores;
mod error;
mod gpu_sum;
mod meeting;
#[cfg(feature = "mpi")]
mod mpi;
mod post;
mod spread;
mod sum;
mod team;
mod watch;
mod world;

pub(crate) use bridge::Bridge;
pub(crate) use collective::{Comm, Companions};
pub use error::{Failure, WorkerError};
pub(crate) use post::{Line, Post};
pub(crate) use spread::{Assign, Overwrite, Spread};
pub(crate) use team::Team;
pub(crate) use watch::{Alarm, DEFAULT_DEADLINE, Watch};
pub use world::Process;
