//! A module seen as its tensors: private copies, buffers and hashes.

mod arithmetic;
mod buffer;
mod bytes;

#[cfg(feature = "flex")]
pub(crate) mod flex;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
mod graft;
mod hash;
mod heap;
mod lend;
mod listing;
mod pack;
mod pitch;
mod replica;
mod split;
mod staging;
mod stand_in;
mod stream;

pub(crate) use arithmetic::{all_finite, blend, bytes_mut, exact_tensor, is_finite, precision};
pub(crate) use buffer::{Buffer, cast, flat, zeros};
pub(crate) use bytes::{borrowed, concatenated, detached, read_file};
pub(crate) use graft::graft;
pub(crate) use hash::fingerprint;
pub use hash::weights_hash;
pub(crate) use heap::{huge_capacity, huge_zeros, retain_freed_memory};
pub(crate) use lend::{with_buffers, with_host_tensors};
pub(crate) use listing::{Listing, Role, listings};
pub(crate) use pack::{Pack, Stored, outline, save};
pub(crate) use pitch::Rows;
pub(crate) use replica::{device, host_device, host_or, in_context_of, replica, training_device};
pub(crate) use split::{Splits, Units, as_splittable, is_splittable};
pub(crate) use staging::{Place, carried, download, moved, staged};
pub(crate) use stand_in::{is_burns_optimizer, set_during, wants_stand_in, with_stand_ins};
pub(crate) use stream::{Stream, for_other_threads};
