use std::{
    any::{Any, TypeId},
    ops::Range,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use super::{
    WorkerError,
    watch::{Alarm, Watch},
};

/// A barrier at which each thread hands something in, and gets it back changed.
///
/// Passing ownership lets one thread work on all threads' buffers in place, with no `unsafe`.
pub(super) struct Meeting {
    workers: Range<usize>,
    deadline: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    seats: Vec<Option<Box<dyn Any + Send>>>,
    arrived: usize,
    meetings_held: u64,
    /// The first to come to this meeting, and what for.
    opener: Option<(usize, (TypeId, usize))>,
    /// The first worker to leave for good, so that no further meeting can be complete.
    left: Option<Departure>,
}

#[derive(Clone, Copy)]
pub(super) enum Departure {
    Returned(usize),
    Failed,
}

impl State {
    fn check_open(&self) -> Result<(), WorkerError> {
        match self.left {
            Some(Departure::Returned(worker)) => Err(WorkerError::Left { worker }),
            Some(Departure::Failed) => Err(WorkerError::Abandoned),
            None => Ok(()),
        }
    }
}

impl Meeting {
    pub fn new(workers: Range<usize>, deadline: Duration) -> Self {
        let seats = workers.clone().map(|_| None).collect();
        let state = State { seats, arrived: 0, meetings_held: 0, opener: None, left: None };
        Self { workers, deadline, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Waits for all threads. The last to arrive runs its `combine` on all items, in seat order.
    /// All must bring the same type of item, and the same `len`.
    pub fn attend<T: Send + 'static>(
        &self,
        seat: usize,
        len: usize,
        item: T,
        combine: impl FnOnce(Vec<&mut T>),
    ) -> Result<T, WorkerError> {
        const SAME_CALLS: &str = "the type was checked at the door";
        let mut state = self.state.lock();
        let meeting = state.meetings_held;
        if state.left.is_none() {
            let (worker, business) = (self.workers.start + seat, (TypeId::of::<T>(), len));
            let (other, expected) = *state.opener.get_or_insert((worker, business));
            if business != expected {
                return Err(WorkerError::OutOfStep { worker, other });
            }
            state.seats[seat] = Some(Box::new(item));
            state.arrived += 1;
            if state.arrived == state.seats.len() {
                combine(
                    state
                        .seats
                        .iter_mut()
                        .flatten()
                        .map(|item| item.downcast_mut().expect(SAME_CALLS))
                        .collect(),
                );
                (state.arrived, state.opener) = (0, None);
                state.meetings_held += 1;
                self.changed.notify_all();
            }
        }

        let (is_first, mut watch) = (state.arrived == 1, Watch::new(self.deadline));
        while state.meetings_held == meeting {
            let late = || {
                self.workers
                    .clone()
                    .zip(&state.seats)
                    .filter(|(_, seat)| seat.is_none())
                    .map(|(worker, _)| worker)
                    .collect::<Vec<_>>()
            };
            state.check_open()?;
            match watch.alarm() {
                Some(Alarm::Deadline) => {
                    return Err(WorkerError::Stalled { workers: late(), deadline: self.deadline });
                }
                Some(Alarm::Notice) if is_first => watch.name_late("workers", &late()),
                _ => drop(self.changed.wait_for(&mut state, watch.until_alarm())),
            }
        }
        Ok(*state.seats[seat].take().and_then(|item| item.downcast().ok()).expect(SAME_CALLS))
    }

    pub fn check_open(&self) -> Result<(), WorkerError> {
        self.state.lock().check_open()
    }

    /// Releases those who wait now, and refuses those who come later.
    pub fn close(&self, departure: Departure) {
        self.state.lock().left.get_or_insert(departure);
        self.changed.notify_all();
    }
}
