use std::{
    collections::HashMap,
    sync::Arc,
    thread::{self, ThreadId},
};

use parking_lot::Mutex;

/// How far a loader and its shares have got. Workers are at different steps, so each thread reads
/// the mark of the last step that it took.
#[derive(Clone, Default)]
pub(crate) struct Odometer(Arc<Mutex<HashMap<ThreadId, Reading>>>);

#[derive(Clone, Copy)]
pub(crate) struct Reading {
    pub epoch: usize,
    /// Over all epochs and workers, to the end of the step.
    pub records: usize,
}

impl Odometer {
    pub(super) fn mark(&self, reading: Reading) {
        self.0.lock().insert(thread::current().id(), reading);
    }

    pub fn read(&self) -> Option<Reading> {
        self.0.lock().get(&thread::current().id()).copied()
    }
}
