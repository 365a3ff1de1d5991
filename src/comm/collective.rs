use std::sync::{Arc, OnceLock};

use burn::tensor::Tensor;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Bridge, Failure, Team, WorkerError,
    meeting::Meeting,
    spread::Spread,
    sum::{Contribution, Sum},
    world::Call,
};
use crate::params::Buffer;

/// One worker's line to all the others, on this rank and beyond.
///
/// Every worker makes the same collective calls in the same order. A call ends when all have made
/// it, when one of them has gone, or at the deadline.
pub(crate) struct Comm<'a> {
    pub team: &'a Team,
    pub(super) meeting: &'a Arc<Meeting>,
    pub(super) failure: &'a OnceLock<WorkerError>,
    pub(super) seat: usize,
}

/// For each buffer of a sum, any others of its shape that a process keeps once for all its workers.
pub(crate) type Companions = Mutex<Vec<Vec<Buffer>>>;

impl Comm<'_> {
    /// This worker's index over all ranks.
    pub fn worker(&self) -> usize {
        self.team.local_workers().start + self.seat
    }

    pub fn bridge(&self) -> Bridge {
        Bridge {
            meeting: self.meeting.clone(),
            link: self.team.link,
            local: self.team.local_workers(),
            worker: self.worker(),
        }
    }

    /// Whether this is the first worker of its process.
    pub fn leads_process(&self) -> bool {
        self.seat == 0
    }

    /// Lets a worker notice a teammate's failure between collectives.
    pub fn check(&self) -> Result<(), WorkerError> {
        if self.failure.get().is_some() { Err(WorkerError::Abandoned) } else { Ok(()) }
    }

    /// As [`check`](Self::check), where no teammate may have returned either.
    pub fn check_all_present(&self) -> Result<(), WorkerError> {
        self.meeting.check_open()
    }

    /// Waits for all workers of all ranks.
    pub fn barrier(&self) -> Result<(), WorkerError> {
        self.all_gather(&[0]).map(drop)
    }

    /// Has one worker of this process take the items of all, in order.
    pub fn hand_in<T: Send + 'static>(
        &self,
        item: T,
        take: impl FnOnce(Vec<T>),
    ) -> Result<(), WorkerError> {
        let take =
            |seats: Vec<&mut Option<T>>| take(seats.into_iter().flat_map(Option::take).collect());
        self.meeting.attend(self.seat, 0, Some(item), take).map(drop)
    }

    /// One value for all the workers of this process, made by one of them.
    pub fn shared<T: Send + Sync + 'static>(
        &self,
        make: impl FnOnce() -> T,
    ) -> Result<Arc<T>, WorkerError> {
        let value = self.meeting.attend(self.seat, 0, None, |seats| {
            let value = Arc::new(make());
            seats.into_iter().for_each(|seat| *seat = Some(value.clone()));
        })?;
        Ok(value.expect("every seat was filled"))
    }

    /// A value for each worker of this process, all made by one of them, in order.
    pub fn dealt<T: Send + 'static>(
        &self,
        make: impl FnOnce() -> Result<Vec<T>, Failure>,
    ) -> Result<T, Failure> {
        let value = self.meeting.attend(
            self.seat,
            0,
            Err(WorkerError::Abandoned.into()),
            |mut seats| match make() {
                Ok(values) => {
                    seats.into_iter().zip(values).for_each(|(seat, value)| *seat = Ok(value))
                }
                Err(error) => *seats[0] = Err(error),
            },
        )?;
        // The others give way to the one that has the cause.
        if value.is_err() && self.seat > 0 {
            self.shared(|| ())?;
        }
        value
    }

    /// Every worker's words, end to end in worker order. All workers give the same number.
    pub fn all_gather(&self, words: &[u64]) -> Result<Arc<[u64]>, WorkerError> {
        self.meeting.attend(
            self.seat,
            words.len(),
            Arc::from(words),
            |seats: Vec<&mut Arc<[u64]>>| {
                let local: Vec<_> = seats.iter().flat_map(|words| words.iter().copied()).collect();
                let gathered = Arc::from(self.team.link.all_gather(&local));
                seats.into_iter().for_each(|seat| *seat = Arc::clone(&gathered));
            },
        )
    }

    /// Every worker's small value, in worker order.
    pub fn all_gather_values<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
    ) -> Result<Vec<T>, Failure> {
        let all =
            self.all_gather_padded(bytemuck::pod_collect_to_vec(&rmp_serde::to_vec(value)?))?;
        all.chunks(all.len() / self.team.workers())
            .map(|words| Ok(rmp_serde::from_slice(bytemuck::cast_slice(words))?))
            .collect()
    }

    /// The numbers that any worker has, in rising order. `usize::MAX` is not one.
    pub fn union(&self, numbers: &[usize]) -> Result<Vec<usize>, WorkerError> {
        let all = self.all_gather_padded(numbers.iter().map(|&number| number as u64).collect())?;
        let union = self.shared(|| {
            let numbers = all.iter().filter(|&&word| word != u64::MAX).map(|&word| word as usize);
            let mut numbers: Vec<_> = numbers.collect();
            numbers.sort();
            numbers.dedup();
            numbers
        });
        union.map(Arc::unwrap_or_clone)
    }

    /// Workers that have fewer words than others make up for that with `u64::MAX`.
    fn all_gather_padded(&self, mut words: Vec<u64>) -> Result<Arc<[u64]>, WorkerError> {
        let most = self.all_gather(&[words.len() as u64])?.iter().copied().max().unwrap_or(0);
        words.resize(most as usize, u64::MAX);
        self.all_gather(&words)
    }

    /// Gives worker 0 the bytes of the workers of all other ranks, end to end. Others get none.
    pub fn send_to_first(&self, bytes: Vec<u8>) -> Result<Vec<u8>, WorkerError> {
        self.meeting.attend(self.seat, 0, bytes, |mut seats| {
            let (link, local) = (
                self.team.link,
                seats.iter_mut().map(|bytes| std::mem::take(*bytes)).collect::<Vec<_>>().concat(),
            );
            let lengths = link.all_gather(&[local.len() as u64]);
            if link.rank() > 0 {
                return link.exchange(&[(0, &local)], Vec::new());
            }
            seats[0].resize(lengths[1..].iter().sum::<u64>() as usize, 0);
            let mut rest = &mut seats[0][..];
            let parts =
                lengths[1..].iter().filter_map(|&length| rest.split_off_mut(..length as usize));
            link.exchange(&[], (1..).zip(parts).collect());
        })
    }

    /// Sums `weight` times the `f32` and `f64` buffers over all workers, and has `spread` write the
    /// outcome over them. All workers give the same shapes, and `spread` gets the same bits on all ranks.
    /// The weights add up to 1.
    ///
    /// With the buffers' `names`, a value that is not finite is an error before it goes anywhere.
    pub fn weighted_sum(
        &self,
        weight: f64,
        buffers: Vec<Buffer>,
        names: Option<&[&str]>,
        companions: &Companions,
        spread: &(impl Spread<[f32]> + Spread<[f64]> + Spread<Tensor<1>>),
    ) -> Result<Vec<Buffer>, WorkerError> {
        let Team { link, collective_pool, .. } = self.team;
        let bytes = buffers
            .iter()
            .map(|buffer| buffer.shape().num_elements() * buffer.dtype().size())
            .sum();
        let mine = Contribution { weight, buffers, fault: None };
        let summed = self.meeting.attend(self.seat, bytes, mine, |mut workers| {
            link.roll_call(Call::Sum, bytes);
            let mut sum = Sum {
                workers: &mut workers,
                companions: &mut companions.lock(),
                link: *link,
                checks: names.is_some(),
            };
            let fault = match sum.first_gpu() {
                Some(gpu) => sum.on_gpus(&gpu, spread, collective_pool),
                None => collective_pool.install(|| sum.on_host(spread)),
            }
            .err();
            workers.into_iter().for_each(|worker| worker.fault = fault);
        })?;
        match summed.fault.zip(names) {
            None => Ok(summed.buffers),
            Some((fault, names)) => {
                let worker = self.team.local_workers().start + fault.seat;
                Err(WorkerError::NotFinite { worker, parameter: names[fault.buffer].into() })
            }
        }
    }
}
