//! All integration tests, in one binary because each takes long to link.

mod batch_norm;
mod data;
mod faults;
#[cfg(feature = "mpi")]
mod mpi;
mod optim;
mod support;
mod sync;
mod training;
mod transports;
