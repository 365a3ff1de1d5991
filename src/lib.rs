//! Takes [Burn](https://burn.dev) training from one core to a cluster.
//!
//! Each part works alone, on an unmodified Burn model:
//!
//! - [`data`] shuffles and shares out data that need not fit in memory.
//! - [`optim`] updates weights in one pass over memory, and embeddings by the rows touched.
//! - [`train`] runs workers on threads and MPI ranks, and brings their models together.
//! - [`norm`] recomputes batch-norm statistics after training.
//!
//! The `fashion_mnist` example takes one run through all four.

pub mod data;
pub mod norm;
pub mod optim;
pub mod train;

mod cache;
mod comm;
mod panics;
mod params;
mod sync;

pub use comm::{Failure, Process, WorkerError};
pub use params::weights_hash;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
