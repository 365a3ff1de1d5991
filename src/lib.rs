//! Takes [Burn](https://burn.dev) training from one core to a cluster.
//!
//! Each part works alone, on an unmodified Burn model:
//!
//! - [`data`] shuffles and shares out data that need not fit in memory.
//! - [`optim`] updates weights in one pass over memory, and embeddings by the rows touched.
//! - [`train`] runs workers on threads and MPI ranks, and brings their models together.
//! - [`norm`] recomputes batch-norm statistics after training.
//! - [`nn`] has layers that Burn lacks, and splits large ones among workers.
//! - [`job`] runs all of these from one file.
//!
//! The `fashion_mnist` example takes one run through the first four.

pub mod data;
pub mod job;
pub mod nn;
pub mod norm;
pub mod optim;
pub mod train;

mod backend;
mod cache;
mod comm;
mod panics;
mod params;
mod settings;
mod sync;

pub use backend::{DeviceError, open_device};
pub use comm::{Failure, Process, WorkerError};
pub use params::weights_hash;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
