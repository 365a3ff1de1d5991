use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    thread,
};

use parking_lot::{Condvar, Mutex};

use super::DataError;

/// Work that may be done ahead of its use.
pub(super) trait Prefetch: Send + Sync {
    fn prefetch(&self);
}

/// Background threads that do such work, unless it is dropped first. They end with this value.
pub(super) struct Prefetcher(Option<Arc<Queue>>);

struct Queue {
    /// `None` once the threads are to end.
    waiting: Mutex<Option<VecDeque<Weak<dyn Prefetch>>>>,
    changed: Condvar,
}

impl Prefetcher {
    pub fn new(threads: usize) -> Result<Self, DataError> {
        let queue =
            Arc::new(Queue { waiting: Mutex::new(Some(VecDeque::new())), changed: Condvar::new() });
        let prefetcher = Self((threads > 0).then(|| queue.clone()));
        for _ in 0..threads {
            let queue = queue.clone();
            let serve = move || {
                while let Some(work) = queue.next() {
                    work.upgrade().inspect(|work| work.prefetch());
                }
            };
            let started = thread::Builder::new().name("prefetch".into()).spawn(serve);
            started.map_err(|error| {
                DataError::Setting(format!("cannot start {threads} prefetch threads: {error}"))
            })?;
        }
        Ok(prefetcher)
    }

    /// Queues work: behind all other, or ahead of it if it is `urgent`.
    pub fn request(&self, work: impl DoubleEndedIterator<Item = Weak<dyn Prefetch>>, urgent: bool) {
        let Some(queue) = &self.0 else { return };
        if let Some(waiting) = &mut *queue.waiting.lock() {
            if urgent {
                work.rev().for_each(|work| waiting.push_front(work));
            } else {
                waiting.extend(work);
            }
        }
        queue.changed.notify_all();
    }
}

impl Queue {
    fn next(&self) -> Option<Weak<dyn Prefetch>> {
        let mut waiting = self.waiting.lock();
        self.changed
            .wait_while(&mut waiting, |waiting| waiting.as_ref().is_some_and(VecDeque::is_empty));
        waiting.as_mut()?.pop_front()
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        if let Some(queue) = &self.0 {
            *queue.waiting.lock() = None;
            queue.changed.notify_all();
        }
    }
}
