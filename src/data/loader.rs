use std::{
    any::Any,
    hash::{Hash, Hasher},
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderIterator, Progress, batcher::Batcher},
        dataset::DatasetError,
    },
    tensor::Device,
};
use parking_lot::Mutex;

use super::{
    ChunkSource, DataError,
    layout::{Layout, even_part},
    reader::Reader,
    store::Store,
};

/// Makes a batch from positions in one sweep.
type ReadBatch<O> = Box<dyn FnMut(&[usize], &Device) -> Result<O, DataError>>;

/// Every live loader. Burn hands strategies a `dyn DataLoader`, which cannot be downcast, so ours
/// are recognised by their address.
static LOADERS: Mutex<Vec<Weak<dyn Any + Send + Sync>>> = Mutex::new(Vec::new());

/// A Burn [`DataLoader`] over a [`BlockRandomizer`](super::BlockRandomizer).
///
/// Each call of `iter` is an epoch: it delivers every record once, in the next sweep's order. A
/// batch that cannot be read is delivered as an error.
pub struct BlockLoader<O> {
    open: Arc<dyn Fn(usize) -> ReadBatch<O> + Send + Sync>,
    plan: Plan,
    device: Option<Device>,
    /// Shared with `to_device` copies, which are what Burn's strategies iterate.
    next_sweep: Arc<AtomicUsize>,
}

/// Which positions of a sweep go into which batch.
#[derive(Clone, Hash)]
struct Plan {
    layout: Layout,
    seed: u64,
    positions: Range<usize>,
    batch_size: usize,
    worker: usize,
    workers: usize,
}

impl Plan {
    /// The records that all workers take in one step.
    fn step_size(&self) -> usize {
        self.batch_size.saturating_mul(self.workers)
    }

    fn records(&self) -> usize {
        even_part(self.positions.len(), self.worker, self.workers).len()
    }

    /// This worker's positions in a step. It is a run of the step sorted by lane, so that a worker
    /// keeps to the same lanes, and with them to its own chunks.
    fn batch(&self, step: usize) -> Vec<usize> {
        let start = self.positions.start + step * self.step_size();
        let end = self.positions.end.min(start.saturating_add(self.step_size()));
        let lanes = self.layout.lanes;
        let share = even_part(end - start, self.worker, self.workers);
        (0..lanes)
            .flat_map(|lane| (start + (lane + lanes - start % lanes) % lanes..end).step_by(lanes))
            .skip(share.start)
            .take(share.len())
            .collect()
    }
}

impl<O: 'static> BlockLoader<O> {
    pub(super) fn new<S: ChunkSource>(
        store: Arc<Store<S>>,
        batcher: impl Batcher<S::Item, O> + 'static,
        batch_size: usize,
        sweep: usize,
    ) -> Result<Arc<Self>, DataError> {
        if batch_size == 0 {
            return Err(DataError::Setting("the batch size must be at least 1".into()));
        }
        let Store { layout, seed, .. } = *store;
        let plan =
            Plan { layout, seed, positions: 0..layout.records, batch_size, worker: 0, workers: 1 };
        let batcher = Arc::new(batcher);
        let open = Arc::new(move |sweep| -> ReadBatch<O> {
            let (mut reader, batcher) = (Reader::new(store.clone(), sweep), batcher.clone());
            Box::new(move |positions, device| Ok(batcher.batch(reader.read(positions)?, device)))
        });
        Ok(Self { open, plan, device: None, next_sweep: Arc::new(sweep.into()) }.register())
    }

    /// The sweep that the next epoch reads, from 0.
    pub fn sweep(&self) -> usize {
        self.next_sweep.load(Relaxed)
    }

    /// Makes the next epoch read the given sweep.
    pub fn set_sweep(&self, sweep: usize) {
        self.next_sweep.store(sweep, Relaxed);
    }

    /// The share of one of `workers` workers, for a training loop of your own.
    ///
    /// Shares are disjoint and differ by at most one record. Their k-th batches together hold the
    /// k-th batch of a loader with `workers` times the batch size. A share starts at this loader's
    /// sweep and then counts its own.
    ///
    /// # Errors
    /// If `worker` is not below `workers`, or this loader is already one of several shares.
    pub fn share(&self, worker: usize, workers: usize) -> Result<Arc<Self>, DataError> {
        if worker >= workers {
            return Err(DataError::Setting(format!("there is no worker {worker} among {workers}")));
        }
        if self.plan.workers > 1 {
            return Err(DataError::Setting(
                "this loader is already one worker's share: pass the whole loader".into(),
            ));
        }
        Ok(self.detached(Plan { worker, workers, ..self.plan.clone() }))
    }

    /// The loader behind a trait object, if it is one of ours.
    pub(crate) fn recognise(loader: &dyn DataLoader<O>) -> Option<Arc<Self>> {
        let found =
            LOADERS.lock().iter().find(|ours| std::ptr::addr_eq(ours.as_ptr(), loader))?.upgrade();
        found?.downcast().ok()
    }

    fn detached(&self, plan: Plan) -> Arc<Self> {
        let next_sweep = Arc::new(self.sweep().into());
        Self { open: self.open.clone(), plan, device: self.device.clone(), next_sweep }.register()
    }

    fn register(self) -> Arc<Self> {
        let loader = Arc::new(self);
        let mut loaders = LOADERS.lock();
        loaders.retain(|loader| loader.strong_count() > 0);
        loaders.push(Arc::<Self>::downgrade(&loader));
        loader
    }

    /// Feeds `hasher` everything that decides the coming batches.
    pub(super) fn hash_order(&self, hasher: &mut impl Hasher) {
        (&self.plan, self.sweep()).hash(hasher);
    }
}

impl<O: 'static> DataLoader<O> for BlockLoader<O> {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<O> + 'a> {
        Box::new(Epoch {
            plan: &self.plan,
            read: (self.open)(self.next_sweep.fetch_add(1, Relaxed)),
            device: self.device.clone().unwrap_or_default(),
            step: 0,
            delivered: 0,
        })
    }

    fn num_items(&self) -> usize {
        self.plan.records()
    }

    fn to_device(&self, device: &Device) -> Arc<dyn DataLoader<O>> {
        Self {
            open: self.open.clone(),
            plan: self.plan.clone(),
            device: Some(device.clone()),
            next_sweep: self.next_sweep.clone(),
        }
        .register()
    }

    /// Records `start..end` of each sweep. Slices hold a window each; shares divide one.
    fn slice(&self, start: usize, end: usize) -> Arc<dyn DataLoader<O>> {
        // A share has one record of every `workers` positions.
        let Plan { positions, workers, .. } = &self.plan;
        let position =
            |record: usize| positions.start + record.saturating_mul(*workers).min(positions.len());
        self.detached(Plan { positions: position(start)..position(end), ..self.plan.clone() })
    }
}

struct Epoch<'a, O> {
    plan: &'a Plan,
    read: ReadBatch<O>,
    device: Device,
    step: usize,
    delivered: usize,
}

impl<O> Iterator for Epoch<'_, O> {
    type Item = Result<O, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.delivered == self.plan.records() {
            return None;
        }
        let positions = self.plan.batch(self.step);
        self.step += 1;
        self.delivered += positions.len();
        Some((self.read)(&positions, &self.device).map_err(DatasetError::new))
    }
}

impl<O> DataLoaderIterator<O> for Epoch<'_, O> {
    fn progress(&self) -> Progress {
        Progress::new(self.delivered, self.plan.records(), Some("items".into()))
    }
}
