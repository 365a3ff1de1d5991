//! All integration tests, in one binary because each takes long to link.

mod batch_norm;
mod checkpoint;
mod data;
mod faults;
#[cfg(all(feature = "gpu", feature = "flex"))]
mod gpu;
mod job;
#[cfg(feature = "mpi")]
mod mpi;
mod net;
mod optim;
mod partition;
mod programs;
mod servers;
mod support;
mod sync;
mod training;
mod transports;
