//! Burn's streams, for threads that pass GPU tensors to each other.
//!
//! Burn's fusion keeps a line of work for each stream, and CubeCL deals the streams out to a
//! device's queues. It orders two queues only by which one has allocated a buffer, so a thread may
//! miss what another has written in place, or overwrite what another has yet to read. Our streams
//! therefore all go to the queue of the thread that starts the work.

use std::sync::LazyLock;

use burn::backend::StreamId;
use parking_lot::Mutex;

static FREE: Mutex<Vec<Line>> = Mutex::new(Vec::new());

/// One stream on each queue.
#[derive(Clone, Copy)]
struct Line(u64);

impl Line {
    /// Burn numbers the streams of threads from 0.
    const ABOVE_THREADS: u64 = 1 << 32;

    fn new() -> Self {
        Self(Self::ABOVE_THREADS + StreamId::allocate().value)
    }

    /// A stream's queue is its number modulo that of the queues.
    fn on_current_queue(self) -> StreamId {
        let queues = cfg_select! {
            feature = "gpu" => {{
                use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
                u64::from(CubeClRuntimeConfig::get().streaming.max_streams)
            }}
            _ => 1,
        };
        StreamId { value: self.0 * queues + StreamId::current().value % queues }
    }
}

/// A stream for another thread, on the queue of the one that leases it. It goes back for reuse when
/// it is dropped, because fusion keeps a little for each.
pub(crate) struct Stream {
    line: Line,
    id: StreamId,
}

impl Stream {
    pub fn lease() -> Self {
        let line = FREE.lock().pop().unwrap_or_else(Line::new);
        Self { line, id: line.on_current_queue() }
    }

    /// One thread at a time may call it.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        self.id.executes(work)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        FREE.lock().push(self.line);
    }
}

/// Runs `copy`, whose clones of GPU tensors may then go to other threads.
///
/// Burn's fusion counts a tensor's clones, and one that a thread uses up is counted out before its
/// operation is queued. If another thread drops the last clone just then, the operation finds the
/// tensor gone. Clones made on a stream that nobody works on have a count of their own.
pub(crate) fn for_other_threads<T>(copy: impl FnOnce() -> T) -> T {
    static NOBODYS: LazyLock<Line> = LazyLock::new(Line::new);
    NOBODYS.on_current_queue().executes(copy)
}
