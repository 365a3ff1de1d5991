//! Makes a loader's batches: for a GPU on another thread, so that the upload overlaps training.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{Arc, LazyLock, mpsc},
    thread,
};

use burn::tensor::Device;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{DataError, reader::Skipped, sequence::Habits};
use crate::backend::is_gpu;

/// They last as long as the process, because Burn gives each thread a stream with its own memory.
static UPLOADERS: LazyLock<ThreadPool> = LazyLock::new(|| {
    let threads = thread::available_parallelism().map_or(1, usize::from).clamp(2, 8);
    let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "upload".into());
    pool.build().expect("the process can start a few threads")
});

/// A batch and the number of its records, or `None` if all of them were skipped.
type Batch<O> = Result<Option<(O, usize)>, DataError>;

pub(super) struct Made<O> {
    pub batch: Batch<O>,
    /// With those of this batch.
    pub skipped: Skipped,
}

/// Gives a batch that has been begun.
type Promise<O> = Box<dyn FnOnce() -> Made<O> + Send>;

pub(super) struct Maker<O> {
    begin: Box<dyn Fn(Vec<usize>, Skipped, Device) -> Promise<O> + Send>,
    begun: Option<Promise<O>>,
}

impl<O> Maker<O> {
    /// `read` makes the batch of some positions.
    pub fn new(
        read: impl FnMut(Vec<usize>, &mut Skipped, &Device) -> Batch<O> + Send + 'static,
    ) -> Self
    where
        O: Send + 'static,
    {
        let (read, habits) = (Arc::new(Mutex::new(read)), Habits::default());
        let begin = move |positions, mut skipped, device: Device| -> Promise<O> {
            let (read, habits) = (read.clone(), is_gpu(&device).then(|| habits.clone()));
            let is_early = habits.is_some();
            let make = move || {
                let mut batch = read.lock()(positions, &mut skipped, &device);
                if let (Some(habits), Ok(Some((batch, _)))) = (habits, &mut batch) {
                    habits.anticipate(batch);
                }
                if is_early && cfg!(feature = "cuda") {
                    // On CUDA, another stream does not wait for what a batcher computes in place.
                    // Burn leaves a failure on the tensors, for their reader to report.
                    drop(device.sync());
                }
                Made { batch, skipped }
            };
            if !is_early {
                return Box::new(make);
            }
            let (sender, made) = mpsc::channel();
            UPLOADERS.spawn(move || drop(sender.send(panic::catch_unwind(AssertUnwindSafe(make)))));
            Box::new(move || {
                let made = made.recv().expect("an uploader answers");
                made.unwrap_or_else(|cause| panic::resume_unwind(cause))
            })
        };
        Self { begin: Box::new(begin), begun: None }
    }

    pub fn begin(&mut self, positions: Vec<usize>, skipped: Skipped, device: &Device) {
        self.begun = Some((self.begin)(positions, skipped, device.clone()));
    }

    pub fn finish(&mut self) -> Made<O> {
        self.begun.take().expect("a batch was begun")()
    }
}
