use std::sync::Arc;

use burn::tensor::Device;
use parking_lot::Mutex;

use super::table::{Patch, Table};

/// A table as of one step, whose patch is applied when it is first read.
///
/// A clone goes its own way. Only a module and the optimizer that made it share one, by [`alias`](Self::alias).
pub(in crate::optim) struct Version(Arc<Mutex<(Table, Option<Patch>)>>);

impl Version {
    pub(super) fn new(table: Table, patch: Option<Patch>) -> Self {
        Self(Arc::new(Mutex::new((table, patch))))
    }

    pub(super) fn alias(&self) -> Self {
        Self(self.0.clone())
    }

    pub(super) fn on(self, device: &Device) -> Self {
        if self.0.lock().0.storage.is_on(device) {
            self
        } else {
            Self::new(self.snapshot().on(device), None)
        }
    }

    /// Work is done on such a copy, so that no lock is held while other threads help with it.
    pub(super) fn snapshot(&self) -> Table {
        self.with(|table| table.clone())
    }

    /// Changes the table in place. The caller is the only one to use this version meanwhile.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Table) -> T) -> T {
        let (table, patch) = &mut *self.0.lock();
        if let Some(patch) = patch.take() {
            table.apply(patch);
        }
        work(table)
    }
}

impl Clone for Version {
    fn clone(&self) -> Self {
        Self::new(self.snapshot(), None)
    }
}
