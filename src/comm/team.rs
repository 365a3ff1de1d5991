use std::{
    fmt::{Debug, Display},
    ops::Range,
    sync::{Arc, OnceLock, mpsc},
    time::Duration,
};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{
    Comm, Failure, Post, WorkerError,
    cores::{Seating, seating},
    meeting::{Departure, Meeting},
    world::{Call, Link, world},
};

use crate::{panics::catch_panic, params::Stream};

/// Far above the cores of any host; a larger number is a typing error that would exhaust memory.
const MAX_WORKERS: usize = 1024;
/// A model that runs on the main thread must also run on a worker's.
const STACK_BYTES: usize = 8 << 20;

/// How long a worker that has been given up on gets to return, before the process is ended.
const GRACE: Duration = Duration::from_secs(5);

/// The workers of this process. Every rank creates its team, and calls its methods, in step.
pub(crate) struct Team {
    pub(super) link: Link,
    /// One pool for each worker. Burn's CPU kernels use the pool that they are called from.
    pools: Vec<ThreadPool>,
    streams: Vec<Stream>,
    /// Spans all the workers' cores, and runs only while the workers wait for it.
    pub collective_pool: Arc<ThreadPool>,
    rank_on_host: usize,
}

impl Team {
    pub fn check_size(workers: usize) -> Result<(), WorkerError> {
        (1..=MAX_WORKERS)
            .contains(&workers)
            .then_some(())
            .ok_or(WorkerError::Count { workers, limit: MAX_WORKERS })
    }

    pub fn new(workers: usize, deadline: Duration) -> Result<Self, WorkerError> {
        Self::check_size(workers)?;
        let link = Link { world: world()?, deadline };
        let Seating { threads_per_worker: threads, rank_on_host } = seating(link, workers);
        let pool = |name: String, threads| {
            ThreadPoolBuilder::new()
                .num_threads(threads)
                .stack_size(STACK_BYTES)
                .thread_name(move |_| name.clone())
                .build()
                .map_err(|error| WorkerError::Launch(format!("no thread for a worker: {error}")))
        };
        let first = link.rank() * workers;
        let pools =
            (first..first + workers).map(|worker| pool(format!("worker-{worker}"), threads));
        let team = Self {
            link,
            pools: pools.collect::<Result<_, _>>()?,
            streams: (0..workers).map(|_| Stream::lease()).collect(),
            collective_pool: Arc::new(pool(
                "collective".into(),
                (threads * workers).min(rayon::current_num_threads()),
            )?),
            rank_on_host,
        };
        team.agree("its number of workers", workers as u64)?;
        Ok(team)
    }

    pub fn rank(&self) -> usize {
        self.link.rank()
    }

    pub fn ranks(&self) -> usize {
        self.link.ranks()
    }

    /// The number of workers on all ranks.
    pub fn workers(&self) -> usize {
        self.link.ranks() * self.pools.len()
    }

    /// The indices of this rank's workers.
    pub fn local_workers(&self) -> Range<usize> {
        self.rank() * self.pools.len()..(self.rank() + 1) * self.pools.len()
    }

    /// The indices of this rank's workers among those of its host.
    pub fn workers_on_host(&self) -> Range<usize> {
        self.rank_on_host * self.pools.len()..(self.rank_on_host + 1) * self.pools.len()
    }

    pub fn post(&self) -> Post {
        Post(self.link)
    }

    /// Rank 0's `value`.
    pub fn first(&self, value: u64) -> u64 {
        self.link.all_gather(&[value])[0]
    }

    /// Checks that all ranks have the same `value`. All of them get the same answer.
    pub fn agree(&self, what: &'static str, value: u64) -> Result<(), WorkerError> {
        let values = self.link.all_gather(&[value]);
        match values.iter().position(|&value| value != values[0]) {
            Some(rank) => Err(WorkerError::Disagreement { rank, what }),
            None => Ok(()),
        }
    }

    /// As [`agree`](Self::agree), for settings.
    pub fn agree_on(&self, what: &'static str, settings: &impl Debug) -> Result<(), WorkerError> {
        self.agree(what, xxhash_rust::xxh3::xxh3_64(format!("{settings:?}").as_bytes()))
    }

    /// Whether `flag` is set on any rank.
    pub fn any(&self, flag: bool) -> bool {
        self.link.all_gather(&[flag.into()]).contains(&1)
    }

    /// Ends all ranks with an error that only this one has met. Returns if there are no others.
    pub fn fail(&self, error: &impl Display) {
        self.link.world.fail(error);
    }

    /// Runs `job` on all workers of all ranks at once, each with its own input.
    ///
    /// The first worker to fail or panic stops the others, on every rank.
    pub fn run<I: Send, O: Send>(
        &self,
        inputs: impl IntoIterator<Item = I>,
        job: impl Fn(&Comm, I) -> Result<O, Failure> + Sync,
    ) -> Result<Vec<O>, WorkerError> {
        self.run_here(inputs, job).inspect(|_| self.link.roll_call(Call::Return, 0))
    }

    /// As [`run`](Self::run), for a job that needs no other rank.
    pub fn run_here<I: Send, O: Send>(
        &self,
        inputs: impl IntoIterator<Item = I>,
        job: impl Fn(&Comm, I) -> Result<O, Failure> + Sync,
    ) -> Result<Vec<O>, WorkerError> {
        let (meeting, failure) =
            (Arc::new(Meeting::new(self.local_workers(), self.link.deadline)), OnceLock::new());
        let work = |seat, input| {
            let comm = Comm { team: self, meeting: &meeting, failure: &failure, seat };
            let worker = comm.worker();
            let named = |cause: Failure| {
                cause
                    .downcast()
                    .map_or_else(|cause| WorkerError::Failed { worker, cause }, |error| *error)
            };
            let output = catch_panic(|| job(&comm, input))
                .map_err(|message| WorkerError::Panicked { worker, message })
                .and_then(|result| result.map_err(named))
                .map_err(|error| self.fail(failure.get_or_init(|| error)));
            meeting.close(if output.is_ok() {
                Departure::Returned(worker)
            } else {
                Departure::Failed
            });
            output.ok()
        };

        let mut outputs: Vec<Option<O>> = self.pools.iter().map(|_| None).collect();
        std::thread::scope(|scope| {
            let (sender, returns) = mpsc::channel();
            for (seat, (input, output)) in inputs.into_iter().zip(&mut outputs).enumerate() {
                let (work, sender) = (&work, sender.clone());
                scope.spawn(move || {
                    *output =
                        self.pools[seat].install(|| self.streams[seat].run(|| work(seat, input)));
                    sender.send(())
                });
            }
            drop(sender);
            while failure.get().is_none() && returns.recv().is_ok() {}
            if let Some(error) = failure.get() {
                self.wind_down(error, &returns);
            }
        });
        match failure.into_inner() {
            Some(error) => Err(error),
            None => Ok(outputs.into_iter().flatten().collect()),
        }
    }

    /// Waits for the workers that are left after a failure. A thread cannot be ended from outside,
    /// and it borrows from the caller, so one that never returns takes the process with it.
    fn wind_down(&self, error: &WorkerError, returns: &mpsc::Receiver<()>) {
        let patience = if let WorkerError::Stalled { .. } = error {
            GRACE
        } else {
            self.link.deadline.max(GRACE)
        };
        let waits = |time| loop {
            if let Err(end) = returns.recv_timeout(time) {
                return end == mpsc::RecvTimeoutError::Timeout;
            }
        };
        if waits(GRACE) {
            eprintln!("error: {error}");
            if waits(patience - GRACE) {
                std::process::exit(1);
            }
        }
    }
}
