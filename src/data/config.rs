use burn::config::Config;
use serde::{Deserialize, Serialize};

use super::{BlockRandomizer, ChunkSource, DataError};

/// Configuration to create a [`BlockRandomizer`].
#[derive(Config, Debug)]
pub struct BlockRandomizerConfig {
    /// Decides the order, together with the data and the window. Give all ranks the same one.
    pub seed: u64,
    /// How much data a process holds at once; 1 GiB of decoded records by default.
    #[config(default = "Window::Bytes(1 << 30)")]
    pub window: Window,
    /// If false, records come in stored order, as for evaluation.
    #[config(default = true)]
    pub shuffle: bool,
    /// How much one `iter` of a loader delivers; one sweep by default.
    #[config(default = "EpochSize::Sweeps(1)")]
    pub epoch_size: EpochSize,
    /// Whether a batch may take records from the end of one sweep and the start of the next.
    #[config(default = false)]
    pub cross_sweeps: bool,
    /// How many invalid records each worker skips in a sweep. One more is an error.
    #[config(default = 0)]
    pub max_invalid: usize,
    /// The threads that read and decode ahead: by default one for each core, up to 8. With 0,
    /// chunks are read when they are needed. They never change the order.
    pub prefetch_threads: Option<usize>,
}

/// The data that a process holds at once.
///
/// Data that fits is read once and kept. Otherwise half of the window is being shuffled while the
/// other half is prefetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Window {
    /// Bytes of decoded records. This is a bound: one that cannot hold two chunks is refused.
    Bytes(usize),
    /// About this many samples, rounded down to whole chunks, and at least two chunks.
    Samples(usize),
    /// This many of the smallest chunks that the source allows, and at least two.
    Chunks(usize),
}

/// The length of an epoch, over all workers. Epochs follow each other with no gap or overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum EpochSize {
    /// Whole passes over the data.
    Sweeps(usize),
    /// Samples. A sequence belongs to the epoch that holds its first sample.
    Samples(usize),
}

impl BlockRandomizerConfig {
    /// Stored order, in which every record counts exactly once for any number of workers.
    pub fn unshuffled() -> Self {
        Self::new(0).with_shuffle(false)
    }

    /// Puts `source` behind a randomizer. No record is read until one is asked for.
    ///
    /// # Errors
    /// If a window in bytes cannot hold two chunks, or the epoch size is out of range.
    pub fn init<S: ChunkSource>(&self, source: S) -> Result<BlockRandomizer<S>, DataError> {
        BlockRandomizer::new(source, self)
    }
}
