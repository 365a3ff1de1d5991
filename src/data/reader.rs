use std::sync::Arc;

use super::{
    ChunkSource, DataError,
    order::{Group, Place, Sweep, derive_key},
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
        let mut places = positions.map(|position| (position, timeline.place(position))).peekable();
        while let Some((_, place)) = places.peek() {
            self.enter(place);
            // All that the open windows hold are found before any is cloned, so their cache misses overlap.
            let mut found = Vec::with_capacity(places.len());
            while let Some((window, (position, place))) = places
                .next_if_map(|next| self.holder(&next.1).map(|window| (window, next)).ok_or(next))
            {
                let (chunk, index) = window.group.record(place.offset);
                found.push((position, place.sweep, window.chunks[chunk].records()?, index));
            }
            found.iter().for_each(|(.., records, index)| records.fetch(*index));
            for (position, sweep, records, index) in found {
                match records.get(index) {
                    Ok(item) => S::stamp(
                        items.push_mut(item.clone()),
                        derive_key(stamp_key, position as u64),
                    ),
                    Err(cause) => skipped.count(sweep, cause, budget)?,
                }
            }
        }
        Ok(items)
    }

    fn holder(&self, place: &Place) -> Option<&Window<S>> {
        let holds = |window: &&Window<S>| {
            window.sweep.index == place.sweep && window.group.offsets.contains(&place.offset)
        };
        self.windows[place.lane].as_ref().filter(holds)
    }

    /// Moves the window of a lane to a place, unless it is there.
    fn enter(&mut self, place: &Place) {
        if self.holder(place).is_some() {
            return;
        }
        let (Self { store, spare, windows, jumps }, &Place { sweep, lane, offset }) = (self, place);
        let passed = windows[lane].take();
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
        windows[lane] = Some(Window { sweep, group, chunks, spare });
    }
}

impl Skipped {
    fn count(
        &mut self,
        sweep: usize,
        cause: &Arc<DataError>,
        budget: usize,
    ) -> Result<(), DataError> {
        if sweep > self.sweep {
            *self = Self { sweep, count: 0 };
        }
        if self.count >= budget {
            return Err(DataError::InvalidRecord { cause: cause.clone(), budget });
        }
        self.count += 1;
        tracing::warn!("skipping an invalid record: {cause}");
        Ok(())
    }
}
