use std::{
    fmt,
    time::{Duration, Instant},
};

/// What one worker has seen of the syncs over some stretch of training.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SyncStatistics {
    /// The workers of all ranks.
    pub workers: usize,
    /// The exchanges of weights or gradients.
    pub syncs: u64,
    /// The time spent waiting for the other workers to come to them.
    pub waiting: Duration,
    /// The time spent in them, once all had come.
    pub communicating: Duration,
    /// The time of the whole stretch, with those two.
    pub elapsed: Duration,
    /// The samples of all workers.
    pub samples: u64,
    /// The samples of this worker.
    pub own_samples: u64,
    /// With parameter servers: the most steps by which the slowest worker group was behind in the
    /// weights that this worker got, in the run so far.
    pub max_staleness: u64,
    /// The sum of those lags over its steps.
    pub total_staleness: u64,
}

impl SyncStatistics {
    /// The throughput of all workers together.
    pub fn samples_per_second(&self) -> f64 {
        if self.samples == 0 { 0.0 } else { self.samples as f64 / self.elapsed.as_secs_f64() }
    }

    /// The mean throughput of a worker.
    pub fn samples_per_second_per_worker(&self) -> f64 {
        self.samples_per_second() / self.workers.max(1) as f64
    }

    /// The mean lag of the slowest worker group, in steps.
    pub fn mean_staleness(&self) -> f64 {
        self.total_staleness as f64 / self.syncs.max(1) as f64
    }

    /// The stretch between earlier statistics of the same run and these.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            workers: self.workers,
            syncs: self.syncs.saturating_sub(earlier.syncs),
            waiting: self.waiting.saturating_sub(earlier.waiting),
            communicating: self.communicating.saturating_sub(earlier.communicating),
            elapsed: self.elapsed.saturating_sub(earlier.elapsed),
            samples: self.samples.saturating_sub(earlier.samples),
            own_samples: self.own_samples.saturating_sub(earlier.own_samples),
            max_staleness: self.max_staleness,
            total_staleness: self.total_staleness.saturating_sub(earlier.total_staleness),
        }
    }
}

impl fmt::Display for SyncStatistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { syncs, waiting, communicating, elapsed, samples, own_samples, .. } = self;
        let (overall, each) = (self.samples_per_second(), self.samples_per_second_per_worker());
        write!(
            f,
            "{syncs} syncs in {elapsed:.2?}, {waiting:.2?} waiting, {communicating:.2?} communicating; "
        )?;
        write!(
            f,
            "{samples} samples, {own_samples} on this worker; {overall:.0} samples/s, {each:.0} per worker"
        )?;
        match self.max_staleness {
            0 => Ok(()),
            most => write!(f, "; staleness {:.2}, at most {most}", self.mean_staleness()),
        }
    }
}

/// Keeps the statistics of a run, and logs them.
pub(super) struct Ledger {
    pub total: SyncStatistics,
    at_epoch_start: SyncStatistics,
    at_last_log: SyncStatistics,
    log_every: Option<usize>,
    logs: bool,
    /// The time before this is in `total`, or does not count.
    pub clock: Instant,
}

impl Ledger {
    pub fn new(workers: usize, logs: bool, log_every: Option<usize>) -> Self {
        let total = SyncStatistics { workers, ..SyncStatistics::default() };
        Self {
            total,
            at_epoch_start: total,
            at_last_log: total,
            log_every,
            logs,
            clock: Instant::now(),
        }
    }

    /// Enters a sync that has just ended, which this worker came to at `came` and all had by `began`.
    pub fn enter(&mut self, came: Instant, began: Instant, own_samples: u64, samples: u64) {
        let (now, total) = (Instant::now(), &mut self.total);
        total.syncs += 1;
        total.waiting += began - came;
        total.communicating += now - began;
        total.elapsed += now - std::mem::replace(&mut self.clock, now);
        total.samples += samples;
        total.own_samples += own_samples;

        let number = total.syncs - self.at_epoch_start.syncs;
        if self.logs
            && self
                .log_every
                .is_some_and(|every| number <= 5 || number.is_multiple_of(every as u64))
        {
            tracing::info!("sync {number} of the epoch: {}", total.since(&self.at_last_log));
            self.at_last_log = *total;
        }
    }

    /// Enters a wait that was no sync, and the samples of other workers that it has told of.
    pub fn enter_wait(&mut self, came: Instant, samples: u64) {
        let (now, total) = (Instant::now(), &mut self.total);
        total.waiting += now - came;
        total.elapsed += now - std::mem::replace(&mut self.clock, now);
        total.samples += samples;
    }

    pub fn close_epoch(&mut self) {
        if self.logs {
            tracing::info!("end of the epoch: {}", self.total.since(&self.at_epoch_start));
        }
        (self.at_epoch_start, self.at_last_log) = (self.total, self.total);
    }
}
