//! Shuffled, sharded reading of data that need not fit in memory.
//!
//! A [`ChunkSource`] such as [`IdxSource`] says what is stored. A [`BlockRandomizer`] puts it in
//! order and is a Burn `Dataset`; its [`BlockLoader`] is a Burn `DataLoader`.

mod error;
mod idx;
mod layout;
mod loader;
mod order;
mod permutation;
mod randomizer;
mod reader;
mod share;
mod source;
mod store;

pub use error::DataError;
pub use idx::{IdxBatch, IdxBatcher, IdxRecord, IdxSource};
pub use loader::BlockLoader;
pub use randomizer::{BlockRandomizer, BlockRandomizerConfig};
pub(crate) use share::{Batches, fingerprint, shares};
pub use source::ChunkSource;
