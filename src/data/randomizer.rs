use std::sync::Arc;

use burn::{
    config::Config,
    data::{
        dataloader::batcher::Batcher,
        dataset::{Dataset, DatasetError},
    },
};
use parking_lot::Mutex;

use super::{BlockLoader, ChunkSource, DataError, layout::Layout, reader::Reader, store::Store};

/// Configuration to create a [`BlockRandomizer`].
#[derive(Config, Debug)]
pub struct BlockRandomizerConfig {
    /// Decides the order, together with the data and the window. Give all ranks the same one.
    pub seed: u64,
    /// The bytes of records that a process holds at once; 1 GiB by default.
    ///
    /// Data that fits is read once and shuffled whole. Otherwise half of the window is being
    /// shuffled while the other half is prefetched.
    #[config(default = "1 << 30")]
    pub window_bytes: usize,
}

impl BlockRandomizerConfig {
    /// Puts `source` behind a randomizer. Nothing is read until a record is asked for.
    ///
    /// # Errors
    /// If the window holds neither the data nor two chunks of it.
    pub fn init<S: ChunkSource>(&self, source: S) -> Result<BlockRandomizer<S>, DataError> {
        let layout = Layout::new(source.records(), source.record_bytes(), self.window_bytes)?;
        let store = Arc::new(Store::new(source, layout, self.seed));
        Ok(BlockRandomizer { reader: Mutex::new(Reader::new(store.clone(), 0)), store })
    }
}

/// Shuffles chunks, then records within a window of chunks, after CNTK's reader of that name.
///
/// As a Burn [`Dataset`], `get(i)` is the i-th record of the current *sweep*, one shuffled pass
/// over the data. Read data larger than the window in ascending order: each jump costs a chunk.
/// To train, use [`loader`](Self::loader), which moves to the next sweep by itself.
pub struct BlockRandomizer<S: ChunkSource> {
    store: Arc<Store<S>>,
    reader: Mutex<Reader<S>>,
}

impl<S: ChunkSource> BlockRandomizer<S> {
    /// A Burn `DataLoader` that starts at the current sweep and shares this randomizer's chunks.
    /// `batch_size` counts the records in one worker's batch.
    ///
    /// # Errors
    /// If `batch_size` is zero.
    pub fn loader<O: 'static>(
        &self,
        batcher: impl Batcher<S::Item, O> + 'static,
        batch_size: usize,
    ) -> Result<Arc<BlockLoader<O>>, DataError> {
        BlockLoader::new(self.store.clone(), batcher, batch_size, self.sweep())
    }

    /// The sweep that `get` reads, from 0.
    pub fn sweep(&self) -> usize {
        self.reader.lock().sweep()
    }

    /// Moves to another sweep, which has another order.
    pub fn set_sweep(&self, sweep: usize) {
        *self.reader.lock() = Reader::new(self.store.clone(), sweep);
    }
}

impl<S: ChunkSource> Dataset<S::Item> for BlockRandomizer<S> {
    fn get(&self, index: usize) -> Result<S::Item, DatasetError> {
        self.reader.lock().get(index).map_err(DatasetError::new)
    }

    fn get_many(&self, indexes: Vec<usize>) -> Result<Vec<S::Item>, DatasetError> {
        self.reader.lock().read(&indexes).map_err(DatasetError::new)
    }

    fn len(&self) -> usize {
        self.store.layout.records
    }
}
