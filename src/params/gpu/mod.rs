//! Access to GPU tensors for kernels of our own.

mod filters;
pub(crate) mod launch;
mod queue;
mod squares;

pub(crate) use filters::pack_single_filters;
pub(crate) use queue::{from_handle, into_handle, queue};
pub(crate) use squares::Squares;
