use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    DataError, EpochSize,
    order::{Cuts, Timeline},
};

/// Counts changes to the order or to this state, so that an older one can be told apart.
const VERSION: u32 = 1;

/// Where a [`BlockLoader`](super::BlockLoader) is, and which order that refers to.
///
/// It is nine numbers for any size of data. Save it with any Serde format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoaderState {
    pub(super) epoch: usize,
    /// The records of the epoch that all workers together have been given.
    pub(super) offset: usize,
    pub(super) skipped_sweep: usize,
    pub(super) skipped: usize,
    pub(super) order: OrderId,
}

impl LoaderState {
    /// The epoch that a loader continues with, from 0.
    pub fn epoch(&self) -> usize {
        self.epoch
    }

    pub(crate) fn offset(&self) -> usize {
        self.offset
    }
}

/// Hashes of all that decides which record is at which position, kept apart to name what changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OrderId {
    version: u32,
    data: u32,
    seed: u32,
    window: u32,
    epochs: u32,
}

pub(super) fn hash_words(words: impl IntoIterator<Item = u64>) -> u64 {
    xxh3_64(&words.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>())
}

impl OrderId {
    pub fn new(timeline: &Timeline, identity: u64) -> Self {
        let Timeline { config, layout, .. } = timeline;
        let cuts = match &layout.cuts {
            Cuts::Every(size) => std::slice::from_ref(size),
            Cuts::At(starts) => starts,
        };
        let window = [layout.lanes, layout.group_chunks, layout.fits.into()]
            .into_iter()
            .chain(cuts.iter().copied());
        let epochs = match config.epoch_size {
            EpochSize::Sweeps(sweeps) => [0, sweeps as u64],
            EpochSize::Samples(samples) => [1, samples as u64],
        };
        Self {
            version: VERSION,
            data: hash_words([identity, layout.records as u64]) as u32,
            seed: hash_words(config.shuffle.then_some(config.seed)) as u32,
            window: hash_words(window.map(|number| number as u64)) as u32,
            epochs: hash_words(epochs) as u32,
        }
    }

    /// The order of a slice of each epoch.
    pub fn sliced(self, start: usize, end: usize) -> Self {
        Self { epochs: hash_words([self.epochs.into(), start as u64, end as u64]) as u32, ..self }
    }

    pub fn check(&self, saved: &Self) -> Result<(), DataError> {
        let parts = [
            ("format version", self.version == saved.version),
            ("data", self.data == saved.data),
            ("seed", self.seed == saved.seed),
            ("window", self.window == saved.window),
            ("epoch size", self.epochs == saved.epochs),
        ];
        match parts.into_iter().find(|(_, same)| !same) {
            Some((changed, _)) => Err(DataError::StateMismatch { changed }),
            None => Ok(()),
        }
    }
}
