//! Which record comes when, as pure functions of the seed and the data's layout. Nothing here reads.
//!
//! Sweeps lie end to end on a timeline, where a *position* counts the records before it.

mod deal;
mod layout;
mod permutation;
mod step;
mod sweep;
mod timeline;

pub(super) use layout::{Cuts, Layout, MIN_CHUNK_BYTES, even_part};
pub(super) use permutation::derive_key;
pub(super) use step::Stepper;
pub use step::{BatchSize, Unit};
pub(super) use sweep::{Group, Sweep};
pub(super) use timeline::{Lengths, Place, Timeline};
