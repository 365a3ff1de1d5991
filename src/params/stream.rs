use std::sync::LazyLock;

use burn::backend::StreamId;
use parking_lot::Mutex;

static FREE: Mutex<Vec<StreamId>> = Mutex::new(Vec::new());

/// A line of work on a GPU, which goes back for reuse when it is dropped.
///
/// Burn gives each thread a stream, whose memory no other can use. Work that moves from thread to
/// thread would leave a copy of its footprint behind on each.
pub(crate) struct Stream(StreamId);

impl Stream {
    pub fn lease() -> Self {
        Self(FREE.lock().pop().unwrap_or_else(StreamId::allocate))
    }

    /// One thread at a time may call it.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.executes(work)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        FREE.lock().push(self.0);
    }
}

/// Runs `copy`, whose clones of GPU tensors may then go to other threads.
///
/// Burn's fusion counts a tensor's clones, and one that a thread uses up is counted out before its
/// operation is queued. If another thread drops the last clone just then, the operation finds the
/// tensor gone. Clones made on a stream that nobody works on have a count of their own.
pub(crate) fn for_other_threads<T>(copy: impl FnOnce() -> T) -> T {
    static NOBODYS: LazyLock<StreamId> = LazyLock::new(StreamId::allocate);
    NOBODYS.executes(copy)
}
