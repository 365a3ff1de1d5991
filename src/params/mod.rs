//! A module seen as its tensors: private copies, host buffers and hashes.

mod buffer;
#[cfg(feature = "flex")]
pub(crate) mod flex;
mod graft;
mod hash;
mod heap;
mod host;
mod pack;
mod pitch;
mod replica;
mod split;
mod stand_in;

pub(crate) use buffer::{all_finite, blend, bytes_mut, exact_tensor, is_finite, precision};
pub(crate) use graft::graft;
pub(crate) use hash::fingerprint;
pub use hash::weights_hash;
pub(crate) use heap::{huge_zeros, retain_freed_memory};
pub(crate) use host::{Listing, Role, into_host, listings, with_host_tensors};
pub(crate) use pack::{Pack, Stored, outline, save};
pub(crate) use pitch::Rows;
pub(crate) use replica::{device, host_device, in_context_of, replica, training_device};
pub(crate) use split::{Splits, Units, as_splittable, is_splittable};
pub(crate) use stand_in::{is_burns_optimizer, set_during, wants_stand_in, with_stand_ins};
