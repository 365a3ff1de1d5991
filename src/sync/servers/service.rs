//! The shards of one process, the calls to any shard, and the threads that serve other ranks.

use std::{
    collections::BTreeMap,
    ops::Deref,
    sync::{Arc, OnceLock},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use burn::tensor::{Device, TensorData};
use parking_lot::{Condvar, Mutex};
use rayon::ThreadPool;
use serde::{Deserialize, Serialize};

use super::{
    message::{News, Request},
    placement::{MAX_SHARDS_PER_RANK, Placement},
    shard::{Answer, Shard},
    slices::{Cut, Slice},
    store::Store,
};
use crate::{
    comm::{Alarm, Line, Post, Team, Watch, WorkerError},
    optim::Updater,
    panics::catch_panic,
    params::bytes_mut,
};

/// How often a wait looks for a failure, and the longest that a master keeps a busy copy waiting.
const GLANCE: Duration = Duration::from_millis(20);

/// Ends a wait with an error once it has become pointless.
pub(super) type Check<'a> = &'a dyn Fn() -> Result<(), WorkerError>;

pub(super) struct Servers {
    pub placement: Arc<Placement>,
    pub cut: Cut,
    /// By server group and shard.
    pub hosted: BTreeMap<(usize, usize), Hosted>,
    post: Post,
    pool: Arc<ThreadPool>,
    /// Set when the run is over; with a message if a thread here has failed.
    ended: OnceLock<Option<String>>,
}

pub(super) struct Hosted {
    pub shard: Mutex<Shard>,
    changed: Condvar,
}

/// One shard's part of a call: the bytes of each slice, going and coming.
pub(super) struct Part<'a> {
    pub shard: usize,
    pub sent: Vec<&'a [u8]>,
    pub received: Vec<&'a mut [u8]>,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    caller: usize,
    server_group: usize,
    shards: Vec<usize>,
    request: Request,
}

impl Servers {
    /// Makes a request of several shards of a server group, wherever they are. No two threads of a
    /// rank call at once with the same `caller`.
    pub fn call(
        &self,
        caller: usize,
        server_group: usize,
        request: &Request,
        parts: Vec<Part>,
        check: Check,
    ) -> Result<Vec<News>, WorkerError> {
        let mut by_rank = BTreeMap::<_, Vec<_>>::new();
        for part in parts {
            by_rank.entry(self.placement.host(server_group, part.shard)).or_default().push(part);
        }
        let envelope = |parts: &[Part]| {
            let shards = parts.iter().map(|part| part.shard).collect();
            Envelope { caller, server_group, shards, request: request.clone() }
        };
        let mut here = by_rank.remove(&self.post.rank()).unwrap_or_default();
        let (mut outgoing, mut incoming) = (Vec::new(), Vec::new());
        for (&rank, parts) in &mut by_rank {
            self.post.write(Line::Requests, rank, &envelope(parts));
            for Part { sent, received, .. } in parts {
                outgoing.extend(
                    sent.iter().filter(|_| request.brings_buffers()).map(|&bytes| (rank, bytes)),
                );
                incoming.extend(received.drain(..).map(|bytes| (rank, bytes)));
            }
        }
        self.post.send(Line::FromCaller(caller), &outgoing);

        // Each worker starts with another shard, so that a group shares the work of a step.
        let first = caller % here.len().max(1);
        here.rotate_left(first);
        let fill = |index: usize, blanks: Vec<&mut [u8]>| {
            blanks
                .into_iter()
                .zip(&here[index].sent)
                .for_each(|(blank, sent)| blank.copy_from_slice(sent));
        };
        let mut all_news = Vec::new();
        let answers = self.serve(&envelope(&here), fill, check)?;
        for (Answer { weights, news }, part) in answers.into_iter().zip(here) {
            part.received
                .into_iter()
                .zip(&*weights)
                .for_each(|(into, from)| into.copy_from_slice(from.as_bytes()));
            all_news.push(news);
        }

        self.post.receive(Line::ToCaller(caller), incoming);
        for &rank in by_rank.keys() {
            all_news.extend(self.post.read::<Vec<News>>(Line::ToCaller(caller), rank));
        }
        Ok(all_news)
    }

    /// In a pause: waits until no copy here has anything more to say to its master.
    pub fn drain(&self, check: Check) -> Result<(), WorkerError> {
        self.hosted
            .values()
            .try_for_each(|hosted| self.wait(hosted, check, |shard| shard.is_quiet().then_some(())))
    }

    /// Every shard takes its step before any answer is waited for, because that may wait for other
    /// groups, which may be waiting for this one at another shard.
    fn serve(
        &self,
        Envelope { server_group, shards, request, .. }: &Envelope,
        fill: impl Fn(usize, Vec<&mut [u8]>),
        check: Check,
    ) -> Result<Vec<Answer>, WorkerError> {
        let shards: Vec<_> =
            shards.iter().map(|&shard| &self.hosted[&(*server_group, shard)]).collect();
        for (index, hosted) in shards.iter().enumerate() {
            let mut buffers = Vec::new();
            if request.brings_buffers() {
                buffers = hosted.shard.lock().store.blanks();
                fill(index, buffers.iter_mut().map(bytes_mut).collect());
            }
            hosted.shard.lock().accept(request, buffers);
            hosted.changed.notify_all();
        }
        if let Request::Push(push) = request {
            for hosted in &shards {
                self.wait(hosted, check, |shard| self.on_own_cores(|| shard.settle(push.worker)))?;
            }
        }
        let since = Instant::now();
        let is_overdue = || {
            matches!(request, Request::Reconcile { is_patient: false, .. })
                && since.elapsed() >= GLANCE
        };
        let answer = |shard: &mut Shard| {
            shard.answer(request).or_else(|| is_overdue().then(|| shard.current()))
        };
        shards.iter().map(|hosted| self.wait(hosted, check, answer)).collect()
    }

    /// A worker has a pool already.
    fn on_own_cores<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        if rayon::current_thread_index().is_some() { work() } else { self.pool.install(work) }
    }

    /// Tries `attempt` whenever the shard has changed. The deadline runs while no group takes a step.
    fn wait<T>(
        &self,
        Hosted { shard, changed }: &Hosted,
        check: Check,
        mut attempt: impl FnMut(&mut Shard) -> Option<T>,
    ) -> Result<T, WorkerError> {
        let (mut shard, deadline) = (shard.lock(), self.post.deadline());
        let (mut watch, mut clocks, mut is_first) =
            (Watch::new(deadline), shard.news.clocks.clone(), true);
        loop {
            self.check()?;
            // The lock is still held, so that no other thread finds a step half taken.
            let outcome =
                catch_panic(|| attempt(&mut shard)).map_err(|message| self.fail(message))?;
            if outcome.is_some() || std::mem::take(&mut is_first) {
                changed.notify_all();
            }
            if let Some(outcome) = outcome {
                return Ok(outcome);
            }
            if clocks != shard.news.clocks {
                (watch, clocks) = (Watch::new(deadline), shard.news.clocks.clone());
            }
            match watch.alarm() {
                Some(Alarm::Deadline) => {
                    return Err(WorkerError::Stalled {
                        workers: shard.slowest_workers(),
                        deadline,
                    });
                }
                Some(Alarm::Notice) => watch.name_late("workers", &shard.slowest_workers()),
                None if changed.wait_for(&mut shard, GLANCE).timed_out() => check()?,
                None => {}
            }
        }
    }

    fn check(&self) -> Result<(), WorkerError> {
        match self.ended.get() {
            None => Ok(()),
            Some(None) => Err(WorkerError::Abandoned),
            Some(Some(message)) => Err(WorkerError::Server(message.clone())),
        }
    }

    fn fail(&self, message: String) -> WorkerError {
        let error = WorkerError::Server(message.clone());
        if self.ended.set(Some(message)).is_ok() {
            self.post.fail(&error);
        }
        error
    }

    fn spawn(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<(), WorkerError> + Send + 'static,
    ) -> Result<JoinHandle<()>, WorkerError> {
        let this = self.clone();
        let guarded = move || {
            let outcome = catch_panic(|| work(&this))
                .and_then(|result| result.map_err(|error| error.to_string()));
            drop(outcome.map_err(|message| this.fail(message)));
        };
        let thread = thread::Builder::new().name("server".into()).spawn(guarded);
        thread.map_err(|error| WorkerError::Launch(format!("no thread for a server: {error}")))
    }

    /// Gives each call from another rank a thread, because it may have to wait for other calls.
    fn dispatch(self: &Arc<Self>, has_core: bool) -> Result<(), WorkerError> {
        let mut idle = Watch::new(Duration::MAX);
        while self.ended.get().is_none() {
            let Some((rank, envelope)) = self.post.try_read::<Envelope>(Line::Requests, None)
            else {
                idle.back_off(if has_core { Duration::from_micros(200) } else { Duration::ZERO });
                continue;
            };
            self.spawn(move |this| this.serve_rank(rank, &envelope))?;
            idle = Watch::new(Duration::MAX);
        }
        Ok(())
    }

    fn serve_rank(&self, rank: usize, envelope: &Envelope) -> Result<(), WorkerError> {
        let (from, to) = (Line::FromCaller(envelope.caller), Line::ToCaller(envelope.caller));
        let fill = |_, blanks: Vec<&mut [u8]>| {
            self.post.receive(from, blanks.into_iter().map(|blank| (rank, blank)).collect())
        };
        let answers = self.serve(envelope, fill, &|| Ok(()))?;
        let weights = answers.iter().flat_map(|answer| answer.weights.iter());
        self.post.send(to, &weights.map(|buffer| (rank, buffer.as_bytes())).collect::<Vec<_>>());
        // The snapshots go first, or the caller's next step would have to copy them.
        let news: Vec<_> = answers.into_iter().map(|answer| answer.news).collect();
        self.post.write(to, rank, &news);
        Ok(())
    }

    /// Keeps a copy of a shard in line with its master.
    fn reconcile(&self, caller: usize, hosted: &Hosted, shard: usize) -> Result<(), WorkerError> {
        loop {
            let mut state = hosted.shard.lock();
            let (request, changes) = loop {
                self.check()?;
                match state.begin_reconciling() {
                    Some(due) => break due,
                    None => hosted.changed.wait(&mut state),
                }
            };
            drop(state);
            let mut masters: Vec<_> = self.cut.0[shard].iter().map(Slice::zeros).collect();
            let sent = changes.iter().map(TensorData::as_bytes).collect();
            let part = Part { shard, sent, received: masters.iter_mut().map(bytes_mut).collect() };
            let news =
                self.call(caller, self.placement.master(shard), &request, vec![part], &|| Ok(()))?;
            hosted.shard.lock().end_reconciling(masters, &news[0]);
            hosted.changed.notify_all();
        }
    }
}

/// Keeps the threads of [`Servers`] running. All workers of a process share it.
pub(super) struct Service {
    servers: Arc<Servers>,
    dispatcher: Option<JoinHandle<()>>,
}

impl Service {
    pub fn start(
        team: &Team,
        placement: Placement,
        cut: Cut,
        updater: &Updater,
        device: &Device,
    ) -> Result<Self, WorkerError> {
        let placement = Arc::new(placement);
        let hosted = placement.hosted(team.rank()).map(|(group, shard)| {
            let store = Store::new(cut.0[shard].clone(), updater.clone(), device.clone());
            let copy = Shard::new(placement.clone(), group, shard, store);
            ((group, shard), Hosted { shard: Mutex::new(copy), changed: Condvar::new() })
        });
        let (hosted, post, pool) = (hosted.collect(), team.post(), team.collective_pool.clone());
        let servers =
            Arc::new(Servers { placement, cut, hosted, post, pool, ended: OnceLock::new() });
        let mut service = Self { servers: servers.clone(), dispatcher: None };

        let followers = servers
            .hosted
            .keys()
            .filter(|&&(group, shard)| servers.placement.master(shard) != group);
        for (caller, &key) in (Line::CALLERS - MAX_SHARDS_PER_RANK..).zip(followers) {
            servers.spawn(move |this| this.reconcile(caller, &this.hosted[&key], key.1))?;
        }
        if team.ranks() > 1 && !servers.hosted.is_empty() {
            let has_core = team.local_workers().start >= servers.placement.trainers;
            service.dispatcher = Some(servers.spawn(move |this| this.dispatch(has_core))?);
        }
        Ok(service)
    }
}

impl Deref for Service {
    type Target = Servers;

    fn deref(&self) -> &Servers {
        &self.servers
    }
}

impl Drop for Service {
    /// Only the dispatcher is waited for, lest it take a call of the next run. After a failure the
    /// others may be stuck with a rank that is about to be ended.
    fn drop(&mut self) {
        self.ended.get_or_init(|| None);
        for hosted in self.hosted.values() {
            let _not_about_to_wait = hosted.shard.lock();
            hosted.changed.notify_all();
        }
        self.dispatcher.take().map(JoinHandle::join);
    }
}
