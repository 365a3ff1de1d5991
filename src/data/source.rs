use std::ops::Range;

use super::DataError;

/// Storage that is cheap to read in runs of consecutive records.
pub trait ChunkSource: Send + Sync + 'static {
    /// One record. It is cloned into each batch, so large payloads belong behind an `Arc`.
    type Item: Clone + Send + Sync + 'static;

    /// The number of records.
    fn records(&self) -> usize;

    /// The memory that a record takes once read, which decides how many fit the window.
    fn record_bytes(&self) -> usize;

    /// Reads the given records, in stored order. Several threads may call it at once.
    fn read(&self, records: Range<usize>) -> Result<Vec<Self::Item>, DataError>;
}
