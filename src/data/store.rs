use std::{
    collections::HashMap,
    num::NonZero,
    ops::Range,
    sync::{Arc, OnceLock, Weak},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    BlockRandomizerConfig, ChunkSource, DataError, Records,
    order::Timeline,
    prefetch::{Prefetch, Prefetcher},
};
use crate::panics::catch_panic;

const MAX_DEFAULT_THREADS: usize = 8;

/// What a randomizer and all its loaders have read in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadStatistics {
    /// The chunks read from the source.
    pub chunks_loaded: usize,
    /// The records in them.
    pub records_loaded: usize,
    /// The time that readers spent on chunks that had not been prefetched, summed over threads.
    pub waiting: Duration,
}

/// The chunks in memory, shared by all the readers of one randomizer.
///
/// Readers own the chunks that they need and the store only finds them, so a chunk is freed as
/// soon as its last reader moves on.
pub(super) struct Store<S: ChunkSource> {
    pub timeline: Arc<Timeline>,
    pub source: Arc<S>,
    pub statistics: Arc<Mutex<ReadStatistics>>,
    held: Mutex<Held<S>>,
    prefetcher: Prefetcher,
}

struct Held<S: ChunkSource> {
    by_index: HashMap<usize, Weak<Chunk<S>>>,
    /// Keeps data that fits the window from being read again in each sweep.
    pinned: Vec<Arc<Chunk<S>>>,
}

/// A chunk that is read by whichever thread asks first.
pub(super) struct Chunk<S: ChunkSource> {
    source: Arc<S>,
    statistics: Arc<Mutex<ReadStatistics>>,
    range: Range<usize>,
    reading: Mutex<()>,
    records: OnceLock<Records<S::Item>>,
}

impl<S: ChunkSource> Store<S> {
    pub fn new(source: S, config: &BlockRandomizerConfig) -> Result<Self, DataError> {
        let cores =
            || thread::available_parallelism().map_or(1, NonZero::get).min(MAX_DEFAULT_THREADS);
        Ok(Self {
            timeline: Arc::new(Timeline::new(&source, config)?),
            source: Arc::new(source),
            statistics: Arc::default(),
            held: Mutex::new(Held { by_index: HashMap::new(), pinned: Vec::new() }),
            prefetcher: Prefetcher::new(config.prefetch_threads.unwrap_or_else(cores))?,
        })
    }

    /// Takes hold of chunks, and has those that are not in memory read in the background.
    pub fn hold(&self, indices: &[usize], urgent: bool) -> Vec<Arc<Chunk<S>>> {
        let mut held = self.held.lock();
        if held.by_index.len() + indices.len() > held.by_index.capacity() {
            held.by_index.retain(|_, chunk| chunk.strong_count() > 0);
        }
        let hold = |&index: &usize| {
            held.by_index.get(&index).and_then(Weak::upgrade).unwrap_or_else(|| {
                let chunk = Arc::new(Chunk {
                    source: self.source.clone(),
                    statistics: self.statistics.clone(),
                    range: self.timeline.layout.chunk(index),
                    reading: Mutex::new(()),
                    records: OnceLock::new(),
                });
                held.by_index.insert(index, Arc::downgrade(&chunk));
                if self.timeline.layout.fits {
                    held.pinned.push(chunk.clone());
                }
                chunk
            })
        };
        let chunks: Vec<_> = indices.iter().map(hold).collect();
        let missing = chunks.iter().filter(|chunk| chunk.records.get().is_none());
        self.prefetcher
            .request(missing.map(|chunk| Arc::downgrade(chunk) as Weak<dyn Prefetch>), urgent);
        chunks
    }
}

impl<S: ChunkSource> Chunk<S> {
    pub fn records(&self) -> Result<&Records<S::Item>, DataError> {
        self.records.get().map(Ok).unwrap_or_else(|| {
            let start = Instant::now();
            let _reading = self.reading.lock();
            let records = self.load();
            self.statistics.lock().waiting += start.elapsed();
            records
        })
    }

    /// The caller holds `reading`.
    fn load(&self) -> Result<&Records<S::Item>, DataError> {
        if let Some(records) = self.records.get() {
            return Ok(records);
        }
        let broken = |problem| DataError::Chunk { records: self.range.clone(), problem };
        let records = catch_panic(|| self.source.read(self.range.clone()))
            .map_err(|message| broken(format!("it panicked: {message}")))??;
        if records.iter().len() != self.range.len() {
            return Err(broken(format!("it returned {} records", records.iter().len())));
        }
        let mut statistics = self.statistics.lock();
        statistics.chunks_loaded += 1;
        statistics.records_loaded += self.range.len();
        Ok(self.records.get_or_init(|| records))
    }
}

impl<S: ChunkSource> Prefetch for Chunk<S> {
    fn prefetch(&self) {
        if let Some(_reading) = self.reading.try_lock() {
            // A failed read is not kept: the reader that needs the chunk repeats and reports it.
            let _ = self.load();
        }
    }
}
