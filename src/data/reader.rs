use std::sync::Arc;

use super::{
    ChunkSource, DataError,
    order::{Group, Sweep, derive_key},
    store::{Chunk, Store},
};

/// Reads records by position, holding the chunks around its place in each lane that it visits.
pub(super) struct Reader<S: ChunkSource> {
    store: Arc<Store<S>>,
    spare: Spare,
    windows: Vec<Option<Window<S>>>,
    /// How often it has left a group for another than the next.
    pub jumps: usize,
}

/// What a reader does with the half of its window that it is not reading.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spare {
    /// Prefetches the next group, also across the end of a sweep.
    Onward,
    /// Prefetches the next group of the same sweep.
    WithinSweep,
    /// Keeps the first group, for the reader of the part before, which ends there.
    KeepFirst,
}

struct Window<S: ChunkSource> {
    sweep: Arc<Sweep>,
    group: Group,
    chunks: Vec<Arc<Chunk<S>>>,
    spare: Vec<Arc<Chunk<S>>>,
}

/// The invalid records that have been skipped in the latest sweep that had any.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Skipped {
    pub sweep: usize,
    pub count: usize,
}

impl<S: ChunkSource> Reader<S> {
    pub fn new(store: Arc<Store<S>>, spare: Spare) -> Self {
        let windows = (0..store.timeline.layout.lanes).map(|_| None).collect();
        Self { store, spare, windows, jumps: 0 }
    }

    /// The valid records at `positions`. More than `budget` invalid ones in a sweep are an error.
    pub fn read(
        &mut self,
        positions: impl ExactSizeIterator<Item = usize>,
        budget: usize,
        skipped: &mut Skipped,
    ) -> Result<Vec<S::Item>, DataError> {
        let timeline = self.store.timeline.clone();
        let stamp_key = !timeline.config.seed;
        let mut items = Vec::with_capacity(positions.len());
        for position in positions {
            let place = timeline.place(position);
            let window = self.window(place.sweep, place.lane, place.offset);
            let (chunk, index) = window.group.record(place.offset);
            match window.chunks[chunk].records()?.get(index) {
                Ok(item) => {
                    let mut item = item.clone();
                    S::stamp(&mut item, derive_key(stamp_key, position as u64));
                    items.push(item);
                }
                Err(cause) => {
                    if place.sweep > skipped.sweep {
                        *skipped = Skipped { sweep: place.sweep, count: 0 };
                    }
                    if skipped.count >= budget {
                        return Err(DataError::InvalidRecord { cause: cause.clone(), budget });
                    }
                    skipped.count += 1;
                    tracing::warn!("skipping an invalid record: {cause}");
                }
            }
        }
        Ok(items)
    }

    fn window(&mut self, sweep: usize, lane: usize, offset: usize) -> &Window<S> {
        let Self { store, spare, windows, jumps } = self;
        let passed = windows[lane]
            .take_if(|held| held.sweep.index != sweep || !held.group.offsets.contains(&offset));
        windows[lane].get_or_insert_with(|| {
            let sweep = store.timeline.sweep(sweep);
            let group = sweep.group(lane, offset);
            let chunks = store.hold(&group.chunks, true);
            *jumps += usize::from(
                passed.as_ref().is_some_and(|held| held.group.offsets.end != group.offsets.start),
            );
            // The old chunks go after the prefetched ones have a new owner, and before more are asked for.
            let kept = passed.map(|held| held.spare).filter(|_| *spare == Spare::KeepFirst);

            let lane_offsets = sweep.lane(lane);
            let prefetch = |next: Group| store.hold(&next.chunks, false);
            let spare = match spare {
                Spare::KeepFirst => kept.unwrap_or_else(|| chunks.clone()),
                _ if group.offsets.end < lane_offsets.end => {
                    prefetch(sweep.group(lane, group.offsets.end))
                }
                Spare::Onward if !store.timeline.layout.fits => {
                    prefetch(store.timeline.sweep(sweep.index + 1).group(lane, lane_offsets.start))
                }
                _ => Vec::new(),
            };
            Window { sweep, group, chunks, spare }
        })
    }
}
