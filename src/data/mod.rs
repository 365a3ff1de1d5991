//! Shuffled, sharded, resumable reading of data that need not fit in memory.
//!
//! A [`ChunkSource`] says what is stored: a [`FileSource`] for the formats that are built in, a
//! [`DatasetSource`] for any Burn dataset, or one of your own. A [`BlockRandomizer`] puts it in
//! order and is a Burn `Dataset`; its [`BlockLoader`] is a Burn `DataLoader`.

mod config;
mod dataset;
mod epoch;
mod error;
mod format;
mod loader;
mod maker;
mod odometer;
mod order;
mod prefetch;
mod randomizer;
mod reader;
mod sample;
mod sequence;
mod share;
mod source;
mod state;
mod store;

pub use config::{BlockRandomizerConfig, EpochSize, Window};
pub use dataset::DatasetSource;
pub use error::DataError;
pub(crate) use format::Headings;
#[cfg(feature = "image")]
pub use format::ImageConfig;
#[cfg(feature = "parquet")]
pub use format::ParquetConfig;
pub use format::{CsvConfig, CtfConfig, FileSource, TextConfig, TextSource};
pub use loader::BlockLoader;
pub(crate) use odometer::Odometer;
pub use order::{BatchSize, Unit};
pub use randomizer::BlockRandomizer;
pub(crate) use sample::Sample;
pub use sequence::{
    Crop, ImageTransform, Sequence, SequenceBatch, SequenceBatcher, SequenceBuilder, SparseBatch,
    Stream, StreamConfig, StreamKind,
};
pub(crate) use share::{Batches, fingerprint, one_record, shares, whole_shares};
pub use source::{Block, ChunkSource, Extent, Records};
pub use state::LoaderState;
pub use store::ReadStatistics;
