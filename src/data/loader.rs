use std::{
    any::Any,
    hash::{Hash, Hasher},
    ops::Range,
    sync::{Arc, Weak},
};

use burn::{
    data::dataloader::{DataLoader, DataLoaderIterator},
    tensor::Device,
};
use parking_lot::Mutex;

use super::{
    BatchSize, ChunkSource, DataError, LoaderState, Odometer, ReadStatistics, Unit,
    epoch::{Cursor, Epoch, Position},
    maker::Maker,
    odometer::Odometers,
    order::{Stepper, Timeline},
    reader::{Reader, Skipped, Spare},
    state::OrderId,
    store::Store,
};

/// Every live loader. Burn hands strategies a `dyn DataLoader`, which cannot be downcast, so ours
/// are recognised by their address.
static LOADERS: Mutex<Vec<Weak<dyn Any + Send + Sync>>> = Mutex::new(Vec::new());

/// A Burn [`DataLoader`] over a [`BlockRandomizer`](super::BlockRandomizer).
///
/// Each call of `iter` delivers the next epoch, in a new order. A batch that cannot be read is
/// delivered as an error and ends the iterator; the next one starts with that batch again.
///
/// For a GPU, another thread makes the next batch while the current one trains.
pub struct BlockLoader<O> {
    open: Arc<dyn Fn() -> Maker<O> + Send + Sync>,
    timeline: Arc<Timeline>,
    statistics: Arc<Mutex<ReadStatistics>>,
    odometers: Odometers,
    part: Part,
    device: Option<Device>,
    /// Shared with `to_device` copies, which are what Burn's strategies iterate.
    cursor: Arc<Mutex<Cursor<O>>>,
}

/// Which records of an epoch a loader delivers, and in which batches.
#[derive(Clone)]
struct Part {
    order: OrderId,
    /// Offsets into the epoch. Only Burn's `slice` narrows it.
    slice: Range<usize>,
    size: BatchSize,
    worker: usize,
    workers: usize,
}

impl<O: 'static> BlockLoader<O> {
    pub(super) fn new<S: ChunkSource>(
        store: Arc<Store<S>>,
        size: BatchSize,
        batch: impl Fn(Vec<S::Item>, &Device) -> Result<O, DataError> + Send + Sync + 'static,
    ) -> Result<Arc<Self>, DataError>
    where
        O: Send,
    {
        size.check(1)?;
        let (timeline, statistics) = (store.timeline.clone(), store.statistics.clone());
        if size.unit == Unit::Samples {
            timeline.load_lengths(&*store.source)?;
        }
        let order = OrderId::new(&timeline, store.source.identity());
        let part = Part { order, slice: 0..usize::MAX, size, worker: 0, workers: 1 };

        let (batch, budget) = (Arc::new(batch), timeline.config.max_invalid);
        let open = Arc::new(move || -> Maker<O> {
            let (mut reader, batch) = (Reader::new(store.clone(), Spare::Onward), batch.clone());
            Maker::new(move |positions, skipped, device| {
                let items = reader.read(positions.into_iter(), budget, skipped)?;
                let records = items.len();
                (records > 0).then(|| Ok((batch(items, device)?, records))).transpose()
            })
        });
        let cursor = Arc::new(Mutex::new(Cursor::new(Position::default())));
        Ok(Self {
            open,
            timeline,
            statistics,
            odometers: Odometers::default(),
            part,
            device: None,
            cursor,
        }
        .register())
    }

    /// The epoch that the next `iter` delivers, from 0.
    pub fn epoch(&self) -> usize {
        self.cursor.lock().upcoming().epoch
    }

    /// Makes the next `iter` deliver the given epoch, from its start.
    pub fn set_epoch(&self, epoch: usize) {
        self.cursor.lock().seek(Position::start_of(epoch));
    }

    /// The place after the last batch that was delivered, however far prefetching has got.
    ///
    /// Shares agree on it at each step, so save that of worker 0.
    pub fn state(&self) -> LoaderState {
        let Position { epoch, offset, skipped } = self.cursor.lock().position;
        LoaderState {
            epoch,
            offset,
            skipped_sweep: skipped.sweep,
            skipped: skipped.count,
            order: self.part.order,
        }
    }

    /// Makes the next `iter` continue from a saved state. The batch size and the number of workers
    /// may have changed.
    ///
    /// # Errors
    /// If the data, the seed, the window or the epoch size has changed.
    pub fn load_state(&self, state: &LoaderState) -> Result<(), DataError> {
        self.part.order.check(&state.order)?;
        if state.offset > self.positions(state.epoch).len() {
            return Err(DataError::StateMismatch { changed: "length of the epoch" });
        }
        let skipped = Skipped { sweep: state.skipped_sweep, count: state.skipped };
        self.cursor.lock().seek(Position { epoch: state.epoch, offset: state.offset, skipped });
        Ok(())
    }

    /// The share of one of `workers` workers, for a training loop of your own.
    ///
    /// Each step of an epoch is divided among the shares: within one record for batches counted in
    /// sequences, and else by their samples. A share starts at this loader's place and then keeps
    /// its own. It has no batch for a step with fewer records than there are workers before it.
    ///
    /// # Errors
    /// If there is no such worker, there are more than the global batch size, or this loader is
    /// already one of several shares.
    pub fn share(&self, worker: usize, workers: usize) -> Result<Arc<Self>, DataError> {
        if worker >= workers {
            return Err(DataError::Setting(format!("there is no worker {worker} among {workers}")));
        }
        if self.part.workers > 1 {
            return Err(DataError::Setting(
                "this loader is already one worker's share: pass the whole loader".into(),
            ));
        }
        self.part.size.check(workers)?;
        Ok(self
            .detached(Part { worker, workers, ..self.part.clone() }, self.cursor.lock().upcoming()))
    }

    /// What this loader's randomizer has read so far, and how long readers have waited for it.
    pub fn statistics(&self) -> ReadStatistics {
        *self.statistics.lock()
    }

    /// Whether it is a slice of nothing.
    pub(crate) fn is_empty(&self) -> bool {
        self.part.slice.is_empty()
    }

    pub(crate) fn batch_size(&self) -> BatchSize {
        self.part.size
    }

    /// A copy that no schedule follows.
    pub(super) fn unmetered(&self) -> Self {
        Self { odometers: Odometers::default(), ..self.copy() }
    }

    /// A loader with a place of its own, and other batches.
    pub(crate) fn resized(&self, size: BatchSize) -> Arc<Self> {
        self.detached(Part { size, ..self.part.clone() }, self.cursor.lock().upcoming())
    }

    pub(super) fn fits_window(&self) -> bool {
        self.timeline.layout.fits
    }

    pub(super) fn is_shuffled(&self) -> bool {
        self.timeline.config.shuffle
    }

    pub(crate) fn odometer(&self) -> Odometer {
        self.odometers.add()
    }

    /// The loader behind a trait object, if it is one of ours.
    pub(crate) fn recognise(loader: &dyn DataLoader<O>) -> Option<Arc<Self>> {
        let found =
            LOADERS.lock().iter().find(|ours| std::ptr::addr_eq(ours.as_ptr(), loader))?.upgrade();
        found?.downcast().ok()
    }

    /// Feeds `hasher` everything that decides the coming batches.
    pub(super) fn hash_order(&self, hasher: &mut impl Hasher) {
        let (Part { order, size, .. }, Position { epoch, offset, .. }) =
            (&self.part, self.cursor.lock().upcoming());
        let batches =
            (size.unit as u8, size.global, size.per_worker, self.timeline.config.cross_sweeps);
        (order, batches, epoch, offset).hash(hasher);
    }

    fn positions(&self, epoch: usize) -> Range<usize> {
        let (whole, slice) = (self.timeline.epoch(epoch), &self.part.slice);
        whole.start + slice.start.min(whole.len())..whole.start + slice.end.min(whole.len())
    }

    fn stepper(&self) -> Stepper<'_> {
        Stepper::new(&self.timeline, self.part.size, self.part.worker, self.part.workers)
    }

    fn detached(&self, part: Part, position: Position) -> Arc<Self> {
        Self { part, cursor: Arc::new(Mutex::new(Cursor::new(position))), ..self.copy() }.register()
    }

    fn copy(&self) -> Self {
        Self {
            open: self.open.clone(),
            timeline: self.timeline.clone(),
            statistics: self.statistics.clone(),
            odometers: self.odometers.clone(),
            part: self.part.clone(),
            device: self.device.clone(),
            cursor: self.cursor.clone(),
        }
    }

    fn register(self) -> Arc<Self> {
        let loader = Arc::new(self);
        let mut loaders = LOADERS.lock();
        loaders.retain(|loader| loader.strong_count() > 0);
        loaders.push(Arc::<Self>::downgrade(&loader));
        loader
    }
}

impl<O: 'static> DataLoader<O> for BlockLoader<O> {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<O> + 'a> {
        let mut cursor = self.cursor.lock();
        let (number, parked) = cursor.begin();
        let (position, stepper) = (cursor.position, self.stepper());
        let whole = self.positions(position.epoch);
        let rest = whole.start + position.offset..whole.end;
        let expected = stepper.records(whole);
        Box::new(Epoch {
            cursor: &self.cursor,
            odometers: &self.odometers,
            begins: position.offset == 0 && self.part.slice.start == 0,
            is_whole: self.part.slice == (0..usize::MAX),
            number,
            read: Some(parked.unwrap_or_else(|| (self.open)())),
            device: self.device.clone().unwrap_or_default(),
            delivered: expected.saturating_sub(stepper.records(rest.clone())),
            stepper,
            position,
            rest,
            after_next: None,
            expected,
        })
    }

    /// The records of a whole epoch. For a share of batches counted in samples, its expected part.
    fn num_items(&self) -> usize {
        self.stepper().records(self.positions(self.epoch()))
    }

    fn to_device(&self, device: &Device) -> Arc<dyn DataLoader<O>> {
        Self { device: Some(device.clone()), ..self.copy() }.register()
    }

    /// Places `start..end` of each epoch, whose records change with it: this is no way to set
    /// validation data aside. Slices hold a window each; shares divide one.
    fn slice(&self, start: usize, end: usize) -> Arc<dyn DataLoader<O>> {
        let Part { order, slice, workers, .. } = &self.part;
        let items = self.num_items();
        // A share has one record of every `workers`. The last slice takes what a longer epoch has more.
        let offset = |item: usize| {
            let within = slice.start.saturating_add(item.saturating_mul(*workers)).min(slice.end);
            if item < items { within } else { slice.end }
        };
        let slice = offset(start)..offset(end.max(start));
        let part = Part { order: order.sliced(slice.start, slice.end), slice, ..self.part.clone() };
        self.detached(part, Position::start_of(self.epoch()))
    }
}
