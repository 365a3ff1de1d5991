use std::ops::Range;

use crate::data::{Block, DataError, Extent, Window};

/// Smaller reads cost more in calls and seeks than they add to the shuffle.
pub(in crate::data) const MIN_CHUNK_BYTES: usize = 64 << 10;
/// A lane mixes this many chunks before a second lane is worth having. With half as many, ten
/// sorted classes are uneven enough in a group to cost a point of accuracy.
const MIN_GROUP_CHUNKS: usize = 32;
const MAX_LANES: usize = 64;
/// A lane holds the group that it is reading and the one being prefetched.
const GROUPS_PER_LANE: usize = 2;

/// How the data is cut up. It follows from the data and the window, never from the workers.
#[derive(Debug)]
pub(in crate::data) struct Layout {
    pub records: usize,
    pub cuts: Cuts,
    /// The number of independent streams that a sweep interleaves. A power of two.
    pub lanes: usize,
    /// The number of chunks whose records a lane shuffles together.
    pub group_chunks: usize,
    /// All the data stays in memory, and each lane is a single group.
    pub fits: bool,
}

/// Where chunks start.
#[derive(Debug)]
pub(in crate::data) enum Cuts {
    /// At every multiple of this many records, which takes no memory however large the data is.
    Every(usize),
    At(Vec<usize>),
}

impl Layout {
    /// `samples` is used only for a window in samples.
    pub fn new(
        extent: &Extent,
        window: Window,
        samples: usize,
        shuffle: bool,
    ) -> Result<Self, DataError> {
        let (records, bytes) = (extent.records(), extent.bytes());
        let window_bytes = match window {
            Window::Bytes(window) => window,
            Window::Samples(window) => {
                (bytes as u128 * window.min(samples) as u128 / samples.max(1) as u128) as usize
            }
            Window::Chunks(_) => 0,
        };
        let target = window_bytes.min(bytes) / (MAX_LANES * GROUPS_PER_LANE * MIN_GROUP_CHUNKS);
        let (cuts, largest) = cut(extent, target.max(MIN_CHUNK_BYTES));
        let mut layout = Self { records, cuts, lanes: 1, group_chunks: 1, fits: true };
        let chunks = layout.chunks();

        let held = match window {
            Window::Chunks(window) => window,
            _ if bytes <= window_bytes => chunks,
            _ => largest.that_fit(window_bytes),
        };
        if held < GROUPS_PER_LANE.min(chunks) && matches!(window, Window::Bytes(_)) {
            return Err(DataError::Setting(format!(
                "a window of {window_bytes} bytes cannot hold two chunks of this data: give it at \
                 least {}, or store the data in smaller row groups",
                largest.sum_of(GROUPS_PER_LANE).min(bytes)
            )));
        }
        layout.fits = chunks <= held.max(GROUPS_PER_LANE);
        let mixed = if layout.fits { chunks } else { held / GROUPS_PER_LANE }.max(1);
        let lanes = 1 << (mixed / MIN_GROUP_CHUNKS).clamp(1, MAX_LANES).ilog2();
        layout.group_chunks = mixed / lanes;
        if shuffle {
            layout.lanes = lanes;
        }
        Ok(layout)
    }

    pub fn chunks(&self) -> usize {
        match &self.cuts {
            Cuts::Every(size) => self.records.div_ceil(*size),
            Cuts::At(starts) => starts.len(),
        }
    }

    /// The records stored in a chunk.
    pub fn chunk(&self, chunk: usize) -> Range<usize> {
        match &self.cuts {
            Cuts::Every(size) => chunk * size..self.records.min((chunk + 1) * size),
            Cuts::At(starts) => starts[chunk]..*starts.get(chunk + 1).unwrap_or(&self.records),
        }
    }
}

/// The sizes of the chunks in bytes, largest first, because any of them may meet in the window.
enum Largest {
    All(usize),
    Sorted(Vec<usize>),
}

impl Largest {
    fn sum_of(&self, count: usize) -> usize {
        match self {
            Self::All(size) => size.saturating_mul(count),
            Self::Sorted(sizes) => sizes.iter().copied().take(count).fold(0, usize::saturating_add),
        }
    }

    fn that_fit(&self, mut room: usize) -> usize {
        match self {
            Self::All(size) => room / size,
            Self::Sorted(sizes) => sizes
                .iter()
                .map_while(|&size| room.checked_sub(size).map(|left| room = left))
                .count(),
        }
    }
}

/// Cuts the data into chunks of at least `target` bytes; only the last may be smaller.
fn cut(extent: &Extent, target: usize) -> (Cuts, Largest) {
    match extent {
        Extent::Uniform { record_bytes, .. } => {
            let record_bytes = *record_bytes.max(&1);
            let records = target.div_ceil(record_bytes);
            (Cuts::Every(records), Largest::All(records.saturating_mul(record_bytes)))
        }
        Extent::Blocks(blocks) => {
            let (mut starts, mut sizes, mut next) = (Vec::new(), Vec::<usize>::new(), 0);
            for &Block { records, bytes } in blocks.iter().filter(|block| block.records > 0) {
                match sizes.last_mut().filter(|size| **size < target) {
                    Some(size) => *size = size.saturating_add(bytes),
                    None => {
                        starts.push(next);
                        sizes.push(bytes);
                    }
                }
                next += records;
            }
            sizes.sort_unstable_by(|first, second| second.cmp(first));
            (Cuts::At(starts), Largest::Sorted(sizes))
        }
    }
}

/// Part `part` of `0..len` cut into `parts` runs that differ by at most one, the longer ones first.
pub(in crate::data) fn even_part(len: usize, part: usize, parts: usize) -> Range<usize> {
    let start = |part: usize| part * (len / parts) + part.min(len % parts);
    start(part)..start(part + 1)
}
