//! The order of one sweep.
//!
//! The shuffled chunks are laid end to end on a *line*, where a chunk's place is its *slot* and a
//! record's place its *offset*. The line is cut into equal *lanes*, and each lane into *groups* of
//! a few slots, whose records are shuffled together. The sweep takes one record from each lane in
//! turn, so workers that take different lanes read different chunks.

use std::{ops::Range, sync::Arc};

use super::{
    deal::Deal,
    layout::{Cuts, Layout, even_part},
    permutation::{Permutation, derive_key},
};

pub(in crate::data) struct Sweep {
    pub index: usize,
    layout: Arc<Layout>,
    /// `None` for stored order.
    shuffle: Option<(u64, Deal)>,
    /// The offset of each slot and of the line's end, unless chunks are equal and it can be computed.
    starts: Vec<usize>,
}

/// A stretch of one lane whose records are shuffled together.
pub(in crate::data) struct Group {
    pub offsets: Range<usize>,
    pub chunks: Vec<usize>,
    /// The offset at which each of `chunks` starts.
    starts: Vec<usize>,
    shuffle: Option<Permutation>,
}

impl Sweep {
    pub fn new(layout: Arc<Layout>, seed: Option<u64>, index: usize) -> Self {
        let shuffle = seed.map(|seed| {
            let key = derive_key(seed, index as u64);
            (key, Deal::new(layout.chunks(), layout.group_chunks, derive_key(key, u64::MAX)))
        });
        let mut sweep = Self { index, layout, shuffle, starts: Vec::new() };
        if let Cuts::At(_) = sweep.layout.cuts {
            let mut starts = vec![0];
            for slot in 0..sweep.layout.chunks() {
                starts.push(starts[slot] + sweep.layout.chunk(sweep.chunk(slot)).len());
            }
            sweep.starts = starts;
        }
        sweep
    }

    pub fn lane(&self, lane: usize) -> Range<usize> {
        even_part(self.layout.records, lane, self.layout.lanes)
    }

    /// The group that holds `offset`, which lies in `lane`.
    pub fn group(&self, lane: usize, offset: usize) -> Group {
        let lane = self.lane(lane);
        // Groups are even, because a short last one would end the sweep on a poor shuffle.
        let first = self.slot(lane.start);
        let slots = self.slot(lane.end - 1) + 1 - first;
        let is_whole = self.layout.fits && self.shuffle.is_some();
        let groups = if is_whole { 1 } else { slots.div_ceil(self.layout.group_chunks) };
        let group = ((self.slot(offset) - first + 1) * groups - 1) / slots;
        let slots = first + group * slots / groups..first + (group + 1) * slots / groups;

        let offsets = self.start(slots.start).max(lane.start)..self.start(slots.end).min(lane.end);
        let shuffle = |(key, _): &(u64, _)| {
            Permutation::new(offsets.len(), derive_key(*key, offsets.start as u64))
        };
        Group {
            shuffle: self.shuffle.as_ref().map(shuffle),
            chunks: slots.clone().map(|slot| self.chunk(slot)).collect(),
            starts: slots.map(|slot| self.start(slot)).collect(),
            offsets,
        }
    }

    fn chunk(&self, slot: usize) -> usize {
        self.shuffle.as_ref().map_or(slot, |(_, deal)| deal.chunk(slot))
    }

    fn start(&self, slot: usize) -> usize {
        let Cuts::Every(size) = self.layout.cuts else { return self.starts[slot] };
        let chunks = self.layout.chunks();
        let short_slot = self.shuffle.as_ref().map_or(chunks - 1, |(_, deal)| deal.last_chunk_slot);
        slot * size - if slot > short_slot { chunks * size - self.layout.records } else { 0 }
    }

    fn slot(&self, offset: usize) -> usize {
        match self.layout.cuts {
            // Slots after the short chunk start early, by less than one chunk.
            Cuts::Every(size) => {
                offset / size + usize::from(self.start(offset / size + 1) <= offset)
            }
            Cuts::At(_) => self.starts.partition_point(|&start| start <= offset) - 1,
        }
    }
}

impl Group {
    /// The record shuffled to `offset`: an index into `chunks`, and one into that chunk.
    pub fn record(&self, offset: usize) -> (usize, usize) {
        let start = self.offsets.start;
        let source =
            self.shuffle.as_ref().map_or(offset, |shuffle| start + shuffle.apply(offset - start));
        let chunk = self.starts.partition_point(|&start| start <= source) - 1;
        (chunk, source - self.starts[chunk])
    }
}
