use std::{error::Error, marker::PhantomData, ops::Range};

use burn::data::dataset::Dataset;

use super::{ChunkSource, DataError, Extent, Records};

/// Any Burn [`Dataset`] as a source. Each chunk is one call of its `get_many`.
pub struct DatasetSource<D, I, E> {
    dataset: D,
    item_bytes: usize,
    yields: PhantomData<fn() -> Result<I, E>>,
}

impl<D: Dataset<I, E>, I, E: Error + Send + Sync + 'static> DatasetSource<D, I, E> {
    /// `item_bytes` is roughly the memory that an item takes, with what it points to. It decides
    /// how many fit the window.
    pub fn new(dataset: D, item_bytes: usize) -> Self {
        Self { dataset, item_bytes, yields: PhantomData }
    }
}

impl<D, I, E> ChunkSource for DatasetSource<D, I, E>
where
    D: Dataset<I, E> + 'static,
    I: Clone + Send + Sync + 'static,
    E: Error + Send + Sync + 'static,
{
    type Item = I;

    fn extent(&self) -> Extent {
        Extent::Uniform {
            records: self.dataset.len(),
            record_bytes: self.item_bytes.max(size_of::<I>()),
        }
    }

    fn read(&self, records: Range<usize>) -> Result<Records<I>, DataError> {
        let items = self.dataset.get_many(records.collect());
        Ok(items.map_err(|error| DataError::Source(error.into()))?.into_iter().collect())
    }
}
