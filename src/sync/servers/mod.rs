//! Parameter servers, after SINGA.
//!
//! A server group holds the whole model, cut into shards. A shard is a store behind a lock. Workers
//! in its process use it directly, and for those of other ranks a thread does the same on their behalf.
//!
//! Every copy of a shard knows how many steps of each worker group its weights include. That one
//! table of clocks bounds staleness, tells server groups when they have reconciled, and shows when
//! all workers have come to a pause or to the end of an epoch.

mod client;
mod message;
mod placement;
mod service;
mod shard;
mod slices;
mod store;
mod topology;

pub(super) use client::Client;
pub use topology::Topology;
