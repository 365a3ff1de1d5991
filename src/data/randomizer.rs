use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
    thread::{self, ThreadId},
};

use burn::{
    data::{
        dataloader::batcher::Batcher,
        dataset::{Dataset, DatasetError},
    },
    tensor::Device,
};
use parking_lot::Mutex;

use super::{
    BatchSize, BlockLoader, BlockRandomizerConfig, ChunkSource, DataError, ReadStatistics,
    reader::{Reader, Skipped, Spare},
    store::Store,
};

/// The jumps that one thread may make in a short time: enough to look at a few records.
const JUMP_ALLOWANCE: usize = 256;
/// The threads whose chunks are kept. Burn's loader has one for each of its workers.
const MAX_READERS: usize = 256;

/// Shuffles chunks, then records within a window of chunks, after CNTK's reader of that name.
///
/// To train, use a [`loader`](Self::loader). As a Burn [`Dataset`], `get(i)` is the i-th record of
/// the current *sweep*, one shuffled pass over the data. Once `get_many`, which Burn's own loader
/// calls, has delivered every record, its next call moves on to the next sweep.
pub struct BlockRandomizer<S: ChunkSource> {
    store: Arc<Store<S>>,
    pass: Mutex<Pass<S>>,
}

/// The state of reading one sweep as a dataset.
struct Pass<S: ChunkSource> {
    sweep: usize,
    /// The runs of records that `get_many` has delivered, as start and end.
    delivered: BTreeMap<usize, usize>,
    visitors: VecDeque<(ThreadId, Visitor<S>)>,
}

/// One thread's reader.
struct Visitor<S: ChunkSource> {
    reader: Reader<S>,
    skipped: Skipped,
    /// Records read since a jump was last forgiven.
    credit: usize,
}

impl<S: ChunkSource> BlockRandomizer<S> {
    pub(super) fn new(source: S, config: &BlockRandomizerConfig) -> Result<Self, DataError> {
        Ok(Self { store: Arc::new(Store::new(source, config)?), pass: Mutex::new(Pass::new(0)) })
    }

    /// A Burn `DataLoader` that starts at epoch 0 and shares this randomizer's chunks.
    ///
    /// # Errors
    /// If the batch size is zero, or counts samples and their numbers cannot be read.
    pub fn loader<O: Send + 'static>(
        &self,
        batcher: impl Batcher<S::Item, O> + 'static,
        size: impl Into<BatchSize>,
    ) -> Result<Arc<BlockLoader<O>>, DataError> {
        self.loader_with(size, move |items, device| Ok(batcher.batch(items, device)))
    }

    /// As [`loader`](Self::loader), with a function that makes each batch and may fail.
    ///
    /// # Errors
    /// As [`loader`](Self::loader).
    pub fn loader_with<O: Send + 'static>(
        &self,
        size: impl Into<BatchSize>,
        batch: impl Fn(Vec<S::Item>, &Device) -> Result<O, DataError> + Send + Sync + 'static,
    ) -> Result<Arc<BlockLoader<O>>, DataError> {
        BlockLoader::new(self.store.clone(), size.into(), batch)
    }

    /// The sweep that `get` reads, from 0.
    pub fn sweep(&self) -> usize {
        self.pass.lock().sweep
    }

    /// Makes `get` read another sweep, which has another order.
    pub fn set_sweep(&self, sweep: usize) {
        *self.pass.lock() = Pass::new(sweep);
    }

    /// What has been read so far, and how long readers have waited for it.
    pub fn statistics(&self) -> ReadStatistics {
        *self.store.statistics.lock()
    }

    fn read(&self, indices: &[usize], budget: usize) -> Result<Vec<S::Item>, DataError> {
        let layout = &self.store.timeline.layout;
        let records = layout.records;
        if let Some(index) = indices.iter().find(|&&index| index >= records) {
            panic!("index {index} is out of bounds for {records} records");
        }
        // Taken out of the pass, so that threads read side by side.
        let me = thread::current().id();
        let (sweep, known) = {
            let mut pass = self.pass.lock();
            let seat = pass.visitors.iter().position(|(thread, _)| *thread == me);
            (pass.sweep, seat.and_then(|seat| pass.visitors.remove(seat)))
        };
        let mut visitor = known.map(|(_, visitor)| visitor).unwrap_or_else(|| {
            let spare =
                if indices.first() == Some(&0) { Spare::WithinSweep } else { Spare::KeepFirst };
            Visitor {
                reader: Reader::new(self.store.clone(), spare),
                skipped: Skipped::default(),
                credit: 0,
            }
        });

        let mut items = Vec::with_capacity(indices.len());
        let outcome = indices.chunks(JUMP_ALLOWANCE).try_for_each(|indices| {
            let Visitor { reader, skipped, credit } = &mut visitor;
            let jumps = reader.jumps;
            let positions =
                indices.iter().map(|index| sweep.saturating_mul(records).saturating_add(*index));
            items.extend(reader.read(positions, budget, skipped)?);
            if !layout.fits && reader.jumps > jumps.max(JUMP_ALLOWANCE) {
                return Err(DataError::Thrashing);
            }
            // A jump is paid for by reading about as many records as it has loaded.
            let price = (records / layout.chunks()) * layout.group_chunks + 2;
            *credit += indices.len();
            reader.jumps = reader.jumps.saturating_sub(*credit / price);
            *credit %= price;
            Ok(())
        });

        let mut pass = self.pass.lock();
        if pass.sweep == sweep {
            pass.visitors.push_front((me, visitor));
            pass.visitors.truncate(MAX_READERS);
        }
        outcome.map(|()| items)
    }
}

impl<S: ChunkSource> Pass<S> {
    fn new(sweep: usize) -> Self {
        Self { sweep, delivered: BTreeMap::new(), visitors: VecDeque::new() }
    }

    fn note_delivery(&mut self, Range { mut start, mut end }: Range<usize>) {
        // A repeat means that the last pass was abandoned, and a new one has begun.
        if self.delivered.range(..end).next_back().is_some_and(|(_, &run_end)| run_end > start) {
            self.delivered.clear();
        }
        if let Some((&before, _)) =
            self.delivered.range(..start).next_back().filter(|run| *run.1 == start)
        {
            start = before;
        }
        end = self.delivered.remove(&end).unwrap_or(end);
        self.delivered.insert(start, end);
    }
}

impl<S: ChunkSource> Dataset<S::Item> for BlockRandomizer<S> {
    fn get(&self, index: usize) -> Result<S::Item, DatasetError> {
        Ok(self.read(&[index], 0).map_err(DatasetError::new)?.swap_remove(0))
    }

    fn get_many(&self, indexes: Vec<usize>) -> Result<Vec<S::Item>, DatasetError> {
        {
            let mut pass = self.pass.lock();
            if pass.delivered.get(&0) == Some(&self.len()) {
                *pass = Pass::new(pass.sweep + 1);
            }
        }
        let items = self
            .read(&indexes, self.store.timeline.config.max_invalid)
            .map_err(DatasetError::new)?;
        let mut pass = self.pass.lock();
        for run in indexes.chunk_by(|index, next| index + 1 == *next) {
            pass.note_delivery(run[0]..run[0] + run.len());
        }
        Ok(items)
    }

    fn len(&self) -> usize {
        self.store.timeline.layout.records
    }
}
