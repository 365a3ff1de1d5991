//! All integration tests, in one binary because each takes long to link.

mod batch_norm;
mod data;
#[cfg(feature = "mpi")]
mod mpi;
mod optim;
mod support;
mod training;
