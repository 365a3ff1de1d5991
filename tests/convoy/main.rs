//! All integration tests, in one binary because each takes long to link.

mod batch_norm;
mod idx;
#[cfg(feature = "mpi")]
mod mpi;
mod randomizer;
mod support;
mod training;
mod updater;
