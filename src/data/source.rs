use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::DataError;

/// Storage that is cheap to read in runs of consecutive records.
pub trait ChunkSource: Send + Sync + 'static {
    /// One record. It is cloned into each batch, so large payloads belong behind an `Arc`.
    type Item: Clone + Send + Sync + 'static;

    /// How many records there are, and where they can be cut into chunks.
    fn extent(&self) -> Extent;

    /// Reads the given records, in stored order. Several threads may call it at once.
    fn read(&self, records: Range<usize>) -> Result<Records<Self::Item>, DataError>;

    /// The length of each record in samples, or `None` if each is one sample. Called at most once,
    /// and only if a window, an epoch or a batch is counted in samples.
    fn lengths(&self) -> Result<Option<Vec<u32>>, DataError> {
        Ok(None)
    }

    /// A number that changes when the content does, so that a stale state is refused.
    fn identity(&self) -> u64 {
        0
    }

    /// Gives a record that is being delivered a number to seed its augmentation with. The number
    /// depends only on the seed and the record's position, so a resumed run repeats it.
    fn stamp(_item: &mut Self::Item, _key: u64)
    where
        Self: Sized,
    {
    }
}

/// The size of a source. Bytes are those that records take in memory once they are read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Records of about equal size, of which any run can be read.
    Uniform {
        /// The number of records.
        records: usize,
        /// The size of one.
        record_bytes: usize,
    },
    /// Runs of records that are best read whole. A chunk is one or more of them.
    Blocks(Vec<Block>),
}

/// A run of records, such as a file or a row group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// The number of records.
    pub records: usize,
    /// The size of all of them.
    pub bytes: usize,
}

impl Extent {
    /// The number of records.
    pub fn records(&self) -> usize {
        match self {
            Self::Uniform { records, .. } => *records,
            Self::Blocks(blocks) => blocks.iter().map(|block| block.records).sum(),
        }
    }

    /// The size of all records.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Uniform { records, record_bytes } => records.saturating_mul(*record_bytes),
            Self::Blocks(blocks) => {
                blocks.iter().map(|block| block.bytes).fold(0, usize::saturating_add)
            }
        }
    }
}

/// What a source has read: collect it from items, or push records one by one if some may be invalid.
#[derive(Clone, Debug)]
pub struct Records<T> {
    items: Vec<Option<T>>,
    faults: BTreeMap<usize, Arc<DataError>>,
}

impl<T> Records<T> {
    /// Appends a record, or the reason why it is invalid. An invalid record keeps its place in the
    /// order, and is skipped or reported as [`max_invalid`](super::BlockRandomizerConfig::max_invalid) says.
    pub fn push(&mut self, record: Result<T, DataError>) {
        let index = self.items.len();
        self.items.push(record.map_err(|fault| self.faults.insert(index, Arc::new(fault))).ok());
    }

    /// The records in order, each with the reason if it is invalid.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Result<&T, &Arc<DataError>>> {
        (0..self.items.len()).map(|index| self.get(index))
    }

    pub(super) fn get(&self, index: usize) -> Result<&T, &Arc<DataError>> {
        self.items[index].as_ref().ok_or_else(|| &self.faults[&index])
    }

    pub(super) fn fetch(&self, index: usize) {
        crate::cache::fetch(&self.items[index]);
    }

    pub(super) fn reserve(&mut self, records: usize) {
        self.items.reserve_exact(records);
    }
}

impl<T> Default for Records<T> {
    fn default() -> Self {
        Self { items: Vec::new(), faults: BTreeMap::new() }
    }
}

impl<T> FromIterator<T> for Records<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self { items: items.into_iter().map(Some).collect(), faults: BTreeMap::new() }
    }
}
