use std::sync::{Arc, OnceLock};

use burn::tensor::TensorData;

use super::{
    Team, WorkerError,
    error::Abandoned,
    meeting::Meeting,
    sum::{Contribution, weighted_sum},
};

/// One worker's line to all the others, on this rank and beyond.
///
/// Every worker makes the same collective calls in the same order. A call ends when all have made
/// it, or when one of them has gone.
pub(crate) struct Comm<'a> {
    pub(super) team: &'a Team,
    pub(super) meeting: &'a Meeting,
    pub(super) failure: &'a OnceLock<WorkerError>,
    pub(super) seat: usize,
}

impl Comm<'_> {
    /// This worker's index over all ranks.
    pub fn worker(&self) -> usize {
        self.team.local_workers().start + self.seat
    }

    /// Lets a worker notice a teammate's failure between collectives.
    pub fn check(&self) -> Result<(), Abandoned> {
        if self.failure.get().is_some() { Err(Abandoned) } else { Ok(()) }
    }

    /// Every worker's words, end to end in worker order. All workers give the same number.
    pub fn all_gather(&self, words: &[u64]) -> Result<Arc<[u64]>, Abandoned> {
        self.meeting.attend(self.seat, Arc::from(words), |seats: Vec<&mut Arc<[u64]>>| {
            let local: Vec<_> = seats.iter().flat_map(|words| words.iter().copied()).collect();
            let gathered = Arc::from(self.team.world.all_gather(&local));
            seats.into_iter().for_each(|seat| *seat = Arc::clone(&gathered));
        })
    }

    /// The sum over all workers of `weight` times their `f32` and `f64` buffers, written over
    /// those buffers. All workers give the same shapes and get the same bits.
    pub fn weighted_sum(
        &self,
        weight: f64,
        buffers: Vec<TensorData>,
    ) -> Result<Vec<TensorData>, Abandoned> {
        let Team { world, collective_pool, .. } = self.team;
        let summed =
            self.meeting.attend(self.seat, Contribution { weight, buffers }, |mut workers| {
                collective_pool.install(|| {
                    weighted_sum::<f32>(&mut workers, *world);
                    weighted_sum::<f64>(&mut workers, *world);
                });
            })?;
        Ok(summed.buffers)
    }
}
