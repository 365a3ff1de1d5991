//! The order of one sweep, as a pure function of seed, sweep and layout.
//!
//! The shuffled chunks are laid end to end on a *line*, where a chunk's place is its *slot* and a
//! record's place its *offset*. The line is cut into equal *lanes*, and each lane into *groups* of
//! a few slots, whose records are shuffled together. The sweep takes one record from each lane in
//! turn, so workers that take different lanes read different chunks.

use std::ops::Range;

use super::{
    layout::{Layout, even_part},
    permutation::{Permutation, derive_key},
};

pub(super) struct Order {
    pub sweep: usize,
    layout: Layout,
    key: u64,
    /// The chunk in each slot.
    chunks: Vec<usize>,
    /// The offset at which each slot starts.
    starts: Vec<usize>,
}

/// A stretch of one lane whose records are shuffled together.
pub(super) struct Group {
    pub offsets: Range<usize>,
    slots: Range<usize>,
    shuffle: Permutation,
}

impl Order {
    pub fn new(layout: Layout, seed: u64, sweep: usize) -> Self {
        let key = derive_key(seed, sweep as u64);
        let shuffle = Permutation::new(layout.chunks(), derive_key(key, u64::MAX));
        let chunks: Vec<_> = (0..layout.chunks()).map(|slot| shuffle.apply(slot)).collect();
        let starts = chunks
            .iter()
            .scan(0, |next, &chunk| {
                Some(std::mem::replace(next, *next + layout.chunk(chunk).len()))
            })
            .collect();
        Self { sweep, layout, key, chunks, starts }
    }

    /// The lane of a position in the sweep, and its offset before its group is shuffled.
    pub fn place(&self, position: usize) -> (usize, usize) {
        let lane = position % self.layout.lanes;
        (lane, self.lane(lane).start + position / self.layout.lanes)
    }

    /// The group that holds `offset`, or `None` past the end of the lane.
    pub fn group(&self, lane: usize, offset: usize) -> Option<Group> {
        let lane = self.lane(lane);
        if !lane.contains(&offset) {
            return None;
        }
        // Groups are even, because a short last one would end the sweep on a poor shuffle.
        let first = self.slot(lane.start);
        let slots = self.slot(lane.end - 1) + 1 - first;
        let groups = slots.div_ceil(self.layout.group_chunks);
        let group = ((self.slot(offset) - first + 1) * groups - 1) / slots;
        let slots = first + group * slots / groups..first + (group + 1) * slots / groups;

        let end = self.starts.get(slots.end).map_or(lane.end, |&end| end.min(lane.end));
        let offsets = self.starts[slots.start].max(lane.start)..end;
        let shuffle = Permutation::new(offsets.len(), derive_key(self.key, offsets.start as u64));
        Some(Group { offsets, slots, shuffle })
    }

    pub fn chunks(&self, group: &Group) -> &[usize] {
        &self.chunks[group.slots.clone()]
    }

    /// The record shuffled to `offset`: an index into [`chunks`](Self::chunks), and one into that chunk.
    pub fn record(&self, group: &Group, offset: usize) -> (usize, usize) {
        let source = group.offsets.start + group.shuffle.apply(offset - group.offsets.start);
        let starts = &self.starts[group.slots.clone()];
        let slot = starts.partition_point(|&start| start <= source) - 1;
        (slot, source - starts[slot])
    }

    fn lane(&self, lane: usize) -> Range<usize> {
        even_part(self.layout.records, lane, self.layout.lanes)
    }

    fn slot(&self, offset: usize) -> usize {
        self.starts.partition_point(|&start| start <= offset) - 1
    }
}
