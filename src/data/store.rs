use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, OnceLock, Weak, mpsc},
    thread,
};

use parking_lot::Mutex;

use super::{ChunkSource, DataError, layout::Layout, order::Order};

/// The chunks in memory, shared by all the readers of one randomizer.
///
/// Readers own the chunks that they need and the store only finds them, so a chunk is freed as
/// soon as its last reader moves on.
pub(super) struct Store<S: ChunkSource> {
    pub layout: Layout,
    pub seed: u64,
    source: Arc<S>,
    held: Mutex<Held<S>>,
    latest_order: Mutex<Option<Arc<Order>>>,
    prefetch: mpsc::Sender<Weak<Chunk<S>>>,
}

struct Held<S: ChunkSource> {
    by_index: HashMap<usize, Weak<Chunk<S>>>,
    /// Keeps data that fits the window from being read again in each sweep.
    pinned: Vec<Arc<Chunk<S>>>,
}

/// A chunk that is read by whichever thread asks first.
pub(super) struct Chunk<S: ChunkSource> {
    source: Arc<S>,
    range: Range<usize>,
    reading: Mutex<()>,
    records: OnceLock<Vec<S::Item>>,
}

impl<S: ChunkSource> Store<S> {
    pub fn new(source: S, layout: Layout, seed: u64) -> Self {
        let (prefetch, requests) = mpsc::channel::<Weak<Chunk<S>>>();
        thread::spawn(move || {
            for chunk in requests.iter().filter_map(|chunk| chunk.upgrade()) {
                // A failed read is not kept: the reader that needs the chunk repeats and reports it.
                let _ = chunk.records();
            }
        });
        Self {
            layout,
            seed,
            source: Arc::new(source),
            held: Mutex::new(Held { by_index: HashMap::new(), pinned: Vec::new() }),
            latest_order: Mutex::new(None),
            prefetch,
        }
    }

    pub fn order(&self, sweep: usize) -> Arc<Order> {
        let mut latest = self.latest_order.lock();
        latest.take_if(|order| order.sweep != sweep);
        latest.get_or_insert_with(|| Arc::new(Order::new(self.layout, self.seed, sweep))).clone()
    }

    /// Takes hold of chunks, and has those that are not in memory read in the background.
    pub fn hold(&self, indices: &[usize]) -> Vec<Arc<Chunk<S>>> {
        let mut held = self.held.lock();
        held.by_index.retain(|_, chunk| chunk.strong_count() > 0);
        let hold = |&index: &usize| {
            if let Some(chunk) = held.by_index.get(&index).and_then(Weak::upgrade) {
                return chunk;
            }
            let chunk = Arc::new(Chunk {
                source: self.source.clone(),
                range: self.layout.chunk(index),
                reading: Mutex::new(()),
                records: OnceLock::new(),
            });
            held.by_index.insert(index, Arc::downgrade(&chunk));
            if self.layout.fits_window() {
                held.pinned.push(chunk.clone());
            }
            // If the source panicked on the prefetch thread, readers meet the panic themselves.
            let _ = self.prefetch.send(Arc::downgrade(&chunk));
            chunk
        };
        indices.iter().map(hold).collect()
    }
}

impl<S: ChunkSource> Chunk<S> {
    pub fn records(&self) -> Result<&[S::Item], DataError> {
        if let Some(records) = self.records.get() {
            return Ok(records);
        }
        let _reading = self.reading.lock();
        if let Some(records) = self.records.get() {
            return Ok(records);
        }
        let records = self.source.read(self.range.clone())?;
        if records.len() != self.range.len() {
            let Range { start, end } = self.range;
            return Err(DataError::WrongCount { start, end, returned: records.len() });
        }
        Ok(self.records.get_or_init(|| records))
    }
}
