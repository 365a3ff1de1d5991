use std::{fmt, ops::Range, path::Path, sync::Arc};

use super::Headings;
use crate::{
    data::{
        Block, ChunkSource, DataError, Extent, Records, Sequence, Stream, order::MIN_CHUNK_BYTES,
        sequence::Table, state::hash_words,
    },
    panics::catch_panic,
};

/// The memory that a record takes besides its numbers.
pub(super) const HANDLE_BYTES: usize = size_of::<Option<Sequence>>();

/// One file, or a few that hold the streams of the same records. Records count from its start.
pub(super) trait Shard: Send + Sync {
    /// The file that errors name.
    fn path(&self) -> &Path;

    fn streams(&self) -> &Arc<[Stream]>;

    fn extent(&self) -> Extent;

    /// Reads at least the given records; formats read whole blocks.
    fn read(&self, records: Range<usize>) -> Result<Table, DataError>;

    fn lengths(&self) -> Result<Option<Vec<u32>>, DataError> {
        Ok(None)
    }

    fn headings(&self) -> Option<&Headings> {
        None
    }

    fn identity(&self) -> u64;
}

/// Runs a decoder, so that even its panic on a damaged file names the file.
pub(super) fn guarded<T>(
    path: &Path,
    decode: impl FnOnce() -> Result<T, DataError>,
) -> Result<T, DataError> {
    catch_panic(decode)
        .map_err(|message| DataError::invalid(path, format!("its decoder panicked: {message}")))?
}

/// One or more files of [`Sequence`]s, in any of the built-in formats.
///
/// Open arrays with [`idx`](Self::idx) and [`npy`](Self::npy), and other formats through their
/// configs, such as [`CsvConfig`](crate::data::CsvConfig). Opening checks each file's structure.
pub struct FileSource {
    pub(super) shards: Vec<Box<dyn Shard>>,
    /// The first record of each shard, and the total.
    starts: Vec<usize>,
}

impl FileSource {
    pub(super) fn new(shards: Vec<Box<dyn Shard>>) -> Result<Self, DataError> {
        let first = shards
            .first()
            .ok_or_else(|| DataError::Setting("a source needs at least one file".into()))?;
        let mut starts = vec![0_usize];
        for (index, shard) in shards.iter().enumerate() {
            if shard.streams() != first.streams() {
                let describe = |streams: &[Stream]| {
                    let each = streams
                        .iter()
                        .map(|Stream { name, kind, shape }| format!("{name:?} {kind:?} {shape:?}"));
                    each.collect::<Vec<_>>().join(", ")
                };
                let (found, wanted) = (describe(shard.streams()), describe(first.streams()));
                let problem = format!(
                    "it has the streams {found}, but {} has {wanted}",
                    first.path().display()
                );
                return Err(DataError::invalid(shard.path(), problem));
            }
            starts.push(starts[index] + shard.extent().records());
        }
        let mut headed = shards.iter().filter_map(|shard| shard.headings());
        if let Some(first) = headed.next() {
            headed.try_for_each(|headings| headings.check_against(first))?;
        }
        Ok(Self { shards, starts })
    }

    pub(crate) fn headings(&self) -> Option<&Headings> {
        self.shards.iter().find_map(|shard| shard.headings())
    }

    /// The records of several sources, one after another.
    ///
    /// # Errors
    /// If there is no source, or their streams differ.
    pub fn chain(sources: impl IntoIterator<Item = Self>) -> Result<Self, DataError> {
        Self::new(sources.into_iter().flat_map(|source| source.shards).collect())
    }

    /// The streams that each sequence has.
    pub fn streams(&self) -> &[Stream] {
        self.shards[0].streams()
    }
}

impl ChunkSource for FileSource {
    type Item = Sequence;

    fn extent(&self) -> Extent {
        let extents: Vec<_> = self.shards.iter().map(|shard| shard.extent()).collect();
        let size = |extent: &Extent| match extent {
            Extent::Uniform { record_bytes, .. } => Some(*record_bytes),
            Extent::Blocks(_) => None,
        };
        if let Some(record_bytes) = size(&extents[0])
            .filter(|&bytes| extents.iter().all(|other| size(other) == Some(bytes)))
        {
            return Extent::Uniform { records: self.starts[extents.len()], record_bytes };
        }
        let blocks = |extent| match extent {
            Extent::Blocks(blocks) => blocks,
            Extent::Uniform { records, record_bytes } => {
                let most = MIN_CHUNK_BYTES.div_ceil(record_bytes);
                let sizes = (0..records).step_by(most).map(|start| most.min(records - start));
                sizes.map(|records| Block { records, bytes: records * record_bytes }).collect()
            }
        };
        Extent::Blocks(extents.into_iter().flat_map(blocks).collect())
    }

    fn read(&self, records: Range<usize>) -> Result<Records<Sequence>, DataError> {
        let total = self.starts[self.shards.len()];
        if records.end > total {
            return Err(DataError::Chunk { records, problem: format!("it has only {total}") });
        }
        let mut out = Records::default();
        out.reserve(records.len());
        for index in covering(&self.starts, &records) {
            let (shard, start, end) =
                (&self.shards[index], self.starts[index], self.starts[index + 1]);
            let wanted = records.start.max(start) - start..records.end.min(end) - start;
            if !wanted.is_empty() {
                guarded(shard.path(), || shard.read(wanted.clone()))?.deliver(wanted, &mut out);
            }
        }
        Ok(out)
    }

    fn lengths(&self) -> Result<Option<Vec<u32>>, DataError> {
        let mut all: Option<Vec<u32>> = None;
        for (shard, &[start, end]) in self.shards.iter().zip(self.starts.array_windows()) {
            if let Some(lengths) = guarded(shard.path(), || shard.lengths())? {
                all.get_or_insert_with(|| vec![1; start]).extend(lengths);
            }
            all.iter_mut().for_each(|all| all.resize(end, 1));
        }
        Ok(all)
    }

    fn identity(&self) -> u64 {
        hash_words(self.shards.iter().map(|shard| shard.identity()))
    }

    fn stamp(sequence: &mut Sequence, key: u64) {
        sequence.key = key as u32;
    }
}

impl fmt::Debug for FileSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files: Vec<_> = self.shards.iter().map(|shard| shard.path()).collect();
        f.debug_struct("FileSource")
            .field("files", &files)
            .field("streams", &self.streams())
            .finish()
    }
}

/// The blocks that hold any of `records`, given the first record of each block and the total.
pub(super) fn covering(starts: &[usize], records: &Range<usize>) -> Range<usize> {
    starts.partition_point(|&start| start <= records.start) - 1
        ..starts.partition_point(|&start| start < records.end)
}

/// The first record of each block, and the total.
pub(super) fn block_starts(blocks: &[Block]) -> Vec<usize> {
    let mut starts = vec![0];
    blocks.iter().enumerate().for_each(|(index, block)| starts.push(starts[index] + block.records));
    starts
}
