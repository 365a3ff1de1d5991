use std::ops::Range;

use super::permutation::{Permutation, derive_key};

/// A shuffle of chunks in which any run of slots is spread evenly over the stored data.
///
/// The chunks are cut into *strata* of neighbours. Each stratum is shuffled, and the strata deal one
/// chunk each in turn. A uniform shuffle would let a group miss whole classes of sorted data.
pub(super) struct Deal {
    key: u64,
    /// The chunks of each stratum, in the order of their turns.
    strata: Vec<Range<usize>>,
    last_chunk: usize,
    /// The last chunk may be short. Dealt apart, it lets a slot's offset be computed directly.
    pub last_chunk_slot: usize,
}

impl Deal {
    pub fn new(chunks: usize, strata: usize, key: u64) -> Self {
        let last_chunk = chunks.saturating_sub(1);
        let count = strata.clamp(1, last_chunk.max(1));
        let turns = Permutation::new(count, derive_key(key, 0));
        let mut strata = vec![0..0; count];
        let mut start = 0;
        for turn in (0..count).map(|stratum| turns.apply(stratum)) {
            // The early turns come once more where the chunks do not divide evenly.
            let end = start + last_chunk / count + usize::from(turn < last_chunk % count);
            strata[turn] = start..end;
            start = end;
        }
        let last_chunk_slot = (derive_key(key, 1) % (last_chunk as u64 + 1)) as usize;
        Self { key: derive_key(key, 2), strata, last_chunk, last_chunk_slot }
    }

    pub fn chunk(&self, slot: usize) -> usize {
        if slot == self.last_chunk_slot {
            return self.last_chunk;
        }
        let dealt = slot - usize::from(slot > self.last_chunk_slot);
        let (round, turn) = (dealt / self.strata.len(), dealt % self.strata.len());
        let stratum = &self.strata[turn];
        stratum.start
            + Permutation::new(stratum.len(), derive_key(self.key, turn as u64)).apply(round)
    }
}
