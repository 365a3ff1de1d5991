use std::ops::Range;

use super::DataError;

/// Smaller reads cost more in calls and seeks than they add to the shuffle.
const MIN_CHUNK_BYTES: usize = 64 << 10;
/// A lane mixes this many chunks before a second lane is worth having.
const MIN_GROUP_CHUNKS: usize = 16;
const MAX_LANES: usize = 64;
/// A lane holds the group that it is reading and the one being prefetched.
const GROUPS_PER_LANE: usize = 2;

/// How the data is cut up. It follows from the data and the window, never from the workers.
#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Layout {
    pub records: usize,
    pub chunk_records: usize,
    /// The number of independent streams that a sweep interleaves.
    pub lanes: usize,
    /// The most chunks whose records a lane shuffles together.
    pub group_chunks: usize,
}

impl Layout {
    pub fn new(
        records: usize,
        record_bytes: usize,
        window_bytes: usize,
    ) -> Result<Self, DataError> {
        let record_bytes = record_bytes.max(1);
        let chunk_bytes = window_bytes / (MAX_LANES * GROUPS_PER_LANE * MIN_GROUP_CHUNKS);
        let chunk_records =
            (chunk_bytes / record_bytes).max(MIN_CHUNK_BYTES.div_ceil(record_bytes));
        let chunk_bytes = chunk_records * record_bytes;
        let mixed_chunks = window_bytes / chunk_bytes / GROUPS_PER_LANE;

        let (lanes, group_chunks) = if records <= window_bytes / record_bytes {
            (1, records.div_ceil(chunk_records).max(1))
        } else if mixed_chunks == 0 {
            return Err(DataError::Setting(format!(
                "a window of {window_bytes} bytes is too small for this data: give it at least {}",
                chunk_bytes.saturating_mul(GROUPS_PER_LANE)
            )));
        } else {
            // A power of two, so that the usual numbers of workers get whole lanes.
            let lanes = 1 << (mixed_chunks / MIN_GROUP_CHUNKS).clamp(1, MAX_LANES).ilog2();
            (lanes, mixed_chunks / lanes)
        };
        Ok(Self { records, chunk_records, lanes, group_chunks })
    }

    pub fn chunks(&self) -> usize {
        self.records.div_ceil(self.chunk_records)
    }

    /// The records stored in a chunk.
    pub fn chunk(&self, chunk: usize) -> Range<usize> {
        let start = chunk * self.chunk_records;
        start..self.records.min(start + self.chunk_records)
    }

    /// Whether all the data is shuffled together, and so stays in memory between sweeps.
    pub fn fits_window(&self) -> bool {
        self.lanes == 1 && self.chunks() <= self.group_chunks
    }
}

/// Part `part` of `0..len` cut into `parts` runs that differ by at most one, the longer ones first.
pub(super) fn even_part(len: usize, part: usize, parts: usize) -> Range<usize> {
    let start = |part: usize| part * (len / parts) + part.min(len % parts);
    start(part)..start(part + 1)
}
