use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    thread::{self, ThreadId},
};

use parking_lot::Mutex;

/// What a loader, with its shares and slices, has delivered. Workers are at different steps, so
/// each thread has a count of its own.
#[derive(Clone, Default)]
pub(crate) struct Odometer(Arc<Counts>);

type Counts = Mutex<HashMap<ThreadId, Distance>>;

#[derive(Clone, Copy, Default)]
pub(crate) struct Distance {
    pub epochs_begun: usize,
    /// Those of whole steps, over all workers.
    pub records: usize,
}

impl Odometer {
    /// What this thread has been given since it last asked.
    pub fn take(&self) -> Distance {
        self.0.lock().remove(&thread::current().id()).unwrap_or_default()
    }
}

/// The odometers of one loader.
#[derive(Clone, Default)]
pub(super) struct Odometers(Arc<Mutex<Vec<Weak<Counts>>>>);

impl Odometers {
    pub fn add(&self) -> Odometer {
        let odometer = Odometer::default();
        self.0.lock().push(Arc::downgrade(&odometer.0));
        odometer
    }

    pub fn advance(&self, step: Distance) {
        for counts in self.0.lock().iter().filter_map(Weak::upgrade) {
            let mut counts = counts.lock();
            let count = counts.entry(thread::current().id()).or_default();
            count.epochs_begun += step.epochs_begun;
            count.records += step.records;
        }
    }
}
