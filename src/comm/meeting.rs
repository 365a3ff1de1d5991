use std::any::Any;

use parking_lot::{Condvar, Mutex};

use super::error::Abandoned;

/// A barrier at which each thread hands something in, and gets it back changed.
///
/// Passing ownership lets one thread work on all threads' buffers in place, with no `unsafe`.
pub(super) struct Meeting {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    seats: Vec<Option<Box<dyn Any + Send>>>,
    arrived: usize,
    meetings_held: u64,
    /// A thread has left for good, so no further meeting can be complete.
    closed: bool,
}

impl Meeting {
    pub fn new(threads: usize) -> Self {
        let seats = (0..threads).map(|_| None).collect();
        let state = State { seats, arrived: 0, meetings_held: 0, closed: false };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Waits for all threads. The last to arrive runs its `combine` on all items, in seat order.
    pub fn attend<T: Send + 'static>(
        &self,
        seat: usize,
        item: T,
        combine: impl FnOnce(Vec<&mut T>),
    ) -> Result<T, Abandoned> {
        const SAME_CALLS: &str = "all workers make the same calls in the same order";
        let mut state = self.state.lock();
        state.seats[seat] = Some(Box::new(item));
        state.arrived += 1;
        let meeting = state.meetings_held;

        if state.arrived == state.seats.len() {
            combine(
                state
                    .seats
                    .iter_mut()
                    .flatten()
                    .map(|item| item.downcast_mut().expect(SAME_CALLS))
                    .collect(),
            );
            state.arrived = 0;
            state.meetings_held += 1;
            self.changed.notify_all();
        }
        self.changed
            .wait_while(&mut state, |state| state.meetings_held == meeting && !state.closed);
        if state.meetings_held == meeting {
            return Err(Abandoned);
        }
        Ok(*state.seats[seat].take().and_then(|item| item.downcast().ok()).expect(SAME_CALLS))
    }

    /// Releases those who wait now, and refuses those who come later.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_all();
    }
}
