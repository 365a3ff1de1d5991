use std::sync::Arc;

use super::{
    ChunkSource, DataError,
    order::{Group, Order},
    store::{Chunk, Store},
};

/// Reads records of one sweep, holding the chunks around its place in each lane that it visits.
pub(super) struct Reader<S: ChunkSource> {
    store: Arc<Store<S>>,
    order: Arc<Order>,
    windows: Vec<Option<Window<S>>>,
}

struct Window<S: ChunkSource> {
    group: Group,
    chunks: Vec<Arc<Chunk<S>>>,
    /// The next group's chunks, held so that they are prefetched and stay.
    _upcoming: Vec<Arc<Chunk<S>>>,
}

impl<S: ChunkSource> Reader<S> {
    pub fn new(store: Arc<Store<S>>, sweep: usize) -> Self {
        let windows = (0..store.layout.lanes).map(|_| None).collect();
        Self { order: store.order(sweep), store, windows }
    }

    pub fn sweep(&self) -> usize {
        self.order.sweep
    }

    pub fn read(&mut self, positions: &[usize]) -> Result<Vec<S::Item>, DataError> {
        positions.iter().map(|&position| self.get(position)).collect()
    }

    pub fn get(&mut self, position: usize) -> Result<S::Item, DataError> {
        let Self { store, order, windows } = self;
        let records = store.layout.records;
        assert!(position < records, "index {position} is out of bounds for {records} records");

        let (lane, offset) = order.place(position);
        let passed = windows[lane].take_if(|window| !window.group.offsets.contains(&offset));
        let window = windows[lane].get_or_insert_with(|| {
            let group = order.group(lane, offset).expect("a position lies within its lane");
            let chunks = store.hold(order.chunks(&group));
            // After the prefetched chunks have a new owner, and before more are asked for.
            drop(passed);
            let next = order.group(lane, group.offsets.end);
            let _upcoming = next.map(|next| store.hold(order.chunks(&next))).unwrap_or_default();
            Window { group, chunks, _upcoming }
        });
        let (chunk, index) = order.record(&window.group, offset);
        Ok(window.chunks[chunk].records()?[index].clone())
    }
}
