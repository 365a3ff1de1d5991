//! A module seen as its tensors: private copies, host buffers and hashes.

#[cfg(feature = "flex")]
pub(crate) mod flex;
mod hash;
mod heap;
mod host;
mod pitch;
mod replica;

pub(crate) use hash::fingerprint;
pub use hash::weights_hash;
pub(crate) use heap::retain_freed_memory;
pub(crate) use host::{Role, roles, with_host_tensors};
pub(crate) use pitch::Rows;
pub(crate) use replica::{device, replica, training_device};
