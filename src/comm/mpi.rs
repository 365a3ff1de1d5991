//! The [`World`] of MPI ranks.
//!
//! Every call is nonblocking and polled with back-off, so that a wait can end and a long one costs
//! no core. A collective opens with a roll call, in which the ranks say what they are about to do.
//! That exposes a rank that has left or is out of step.

use std::{collections::BTreeSet, fmt::Display, sync::OnceLock, thread, time::Duration};

use mpi::{
    Tag, Threading,
    environment::Universe,
    request::{Request, Scope},
    topology::SimpleCommunicator,
    traits::*,
};
use parking_lot::Mutex;

use super::{
    watch::{Alarm, Watch},
    world::{Call, World},
};

/// Far below MPI's 32-bit counts.
const MESSAGE_BYTES: usize = 1 << 26;
const DATA: Tag = 0;
/// Says that its sender is waiting at the roll call whose number it holds.
const PRESENT: Tag = 1;

static MPI: OnceLock<Mpi> = OnceLock::new();

struct Mpi {
    rank: usize,
    ranks: usize,
    /// Held across every MPI call, as `Threading::Serialized` demands.
    session: Mutex<Session>,
}

struct Session {
    /// Dropping it finalizes MPI.
    universe: Option<Universe>,
    roll_calls: u64,
}

/// Starts MPI. Gives `None` if this process turns out to be the only rank.
pub(super) fn join() -> Result<Option<&'static dyn World>, String> {
    let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
        .ok_or("MPI is already initialized; leave that to burn-convoy")?;
    if threading < Threading::Serialized {
        return Err(format!(
            "the MPI library offers {threading:?} threading; Serialized is needed"
        ));
    }
    let (rank, ranks) = (universe.world().rank() as usize, universe.world().size() as usize);
    let session = Mutex::new(Session { universe: Some(universe), roll_calls: 0 });
    let world = MPI.get_or_init(|| Mpi { rank, ranks, session });
    // SAFETY: `leave` is a plain function that lives as long as the process, and cannot unwind
    // into C. A static is never dropped, so this is the only way to finalize MPI for the user.
    unsafe { libc::atexit(leave) };
    Ok((ranks > 1).then_some(world))
}

extern "C" fn leave() {
    // If another thread is inside MPI, exiting without finalizing makes the launcher end the job.
    if let Some(world) = MPI.get()
        && let Some(mut session) = world.session.try_lock()
    {
        // Rank 0 may have any amount of work left after training.
        world.call_roll(&mut session, Call::Exit, 0, Duration::MAX);
        session.universe = None;
    }
}

impl Mpi {
    fn call_roll(&self, session: &mut Session, call: Call, bytes: usize, deadline: Duration) {
        session.roll_calls += 1;
        let (world, number) = (SimpleCommunicator::world(), session.roll_calls);
        let mine = [call as u64, bytes as u64];
        let mut answers = vec![0; mine.len() * self.ranks];
        mpi::request::scope(|scope| {
            let mut pending =
                vec![(0, world.immediate_all_gather_into(scope, &mine[..], &mut answers[..]))];
            // A collective does not say who is missing. So ranks that have waited long tell all others.
            let (mut watch, mut present, mut told) =
                (Watch::new(deadline), BTreeSet::from([self.rank]), Vec::new());
            while !poll(&mut pending, &watch) {
                while let Some((message, status)) =
                    world.any_process().immediate_matched_probe_with_tag(PRESENT)
                {
                    present.extend(
                        (message.matched_receive::<u64>().0 == number)
                            .then(|| status.source_rank() as usize),
                    );
                }
                let is_overdue = present.len() > 1 || watch.waited() > watch.interval() / 2;
                if is_overdue && told.is_empty() && call != Call::Exit {
                    let others = (0..world.size()).filter(|&rank| rank as usize != self.rank);
                    told.extend(others.map(|rank| {
                        world.process_at_rank(rank).immediate_send_with_tag(scope, &number, PRESENT)
                    }));
                }
                let speaks = present.first() == Some(&self.rank) && call != Call::Exit;
                self.heed(&mut watch, speaks, || {
                    (0..self.ranks).filter(|rank| !present.contains(rank)).collect()
                });
            }
            told.into_iter().for_each(Request::wait_without_status);
        });

        let answers = answers.as_chunks().0;
        let Some(other) = answers.iter().position(|&answer| answer != mine) else { return };
        let who = |call| answers.iter().position(|answer| answer[0] == call as u64);
        self.abort(match (who(Call::Exit), who(Call::Return)) {
            (Some(rank), _) => format!("rank {rank} exited while others were still working"),
            (_, Some(rank)) => {
                format!("the workers of rank {rank} returned while others were still syncing")
            }
            _ => format!("rank {other} is out of step: every rank must run the same job"),
        })
    }

    fn heed(&self, watch: &mut Watch, speaks: bool, late: impl FnOnce() -> Vec<usize>) {
        match watch.alarm() {
            Some(Alarm::Notice) if speaks => watch.name_late("ranks", &late()),
            Some(Alarm::Deadline) => self.abort(format!(
                "ranks {:?} have stalled: the others gave up after {:.0?}",
                late(),
                watch.waited()
            )),
            _ => {}
        }
    }

    fn abort(&self, cause: impl Display) -> ! {
        tracing::error!("{cause}");
        // One write, so that the lines of several ranks do not mix.
        let line = format!("error on rank {}: {cause}\n", self.rank);
        eprint!("{line}");
        SimpleCommunicator::world().abort(1)
    }
}

/// Drops the requests that are complete, and says whether that was all. If not, it sleeps for a
/// small part of the time waited so far, which bounds the delay that it adds.
fn poll<'a, T: ?Sized, S: Scope<'a>>(
    pending: &mut Vec<(usize, Request<'a, T, S>)>,
    watch: &Watch,
) -> bool {
    *pending = pending
        .drain(..)
        .filter_map(|(rank, request)| Some((rank, request.test().err()?)))
        .collect();
    match watch.waited() {
        _ if pending.is_empty() => return true,
        waited if waited < Duration::from_millis(5) => thread::yield_now(),
        waited => thread::sleep((waited / 64).min(Duration::from_millis(5))),
    }
    false
}

impl World for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn roll_call(&self, call: Call, bytes: usize, deadline: Duration) {
        self.call_roll(&mut self.session.lock(), call, bytes, deadline);
    }

    fn all_gather(&self, words: &[u64], deadline: Duration) -> Vec<u64> {
        let (mut session, world) = (self.session.lock(), SimpleCommunicator::world());
        self.call_roll(&mut session, Call::Gather, size_of_val(words), deadline);
        let (mut gathered, most) =
            (vec![0; words.len() * self.ranks], MESSAGE_BYTES / size_of::<u64>() / self.ranks);
        for (index, piece) in words.chunks(most).enumerate() {
            let (mut pieces, mut watch) = (vec![0; piece.len() * self.ranks], Watch::new(deadline));
            mpi::request::scope(|scope| {
                let mut pending =
                    vec![(0, world.immediate_all_gather_into(scope, piece, &mut pieces[..]))];
                while !poll(&mut pending, &watch) {
                    self.heed(&mut watch, true, || {
                        (0..self.ranks).filter(|&rank| rank != self.rank).collect()
                    });
                }
            });
            for (whole, piece) in gathered.chunks_mut(words.len()).zip(pieces.chunks(piece.len())) {
                whole[index * most..][..piece.len()].copy_from_slice(piece);
            }
        }
        gathered
    }

    fn exchange(
        &self,
        outgoing: &[(usize, &[u8])],
        incoming: Vec<(usize, &mut [u8])>,
        deadline: Duration,
    ) {
        let (_session, world) = (self.session.lock(), SimpleCommunicator::world());
        let (peer, mut watch) = (|rank| world.process_at_rank(rank as i32), Watch::new(deadline));
        mpi::request::scope(|scope| {
            let mut pending = Vec::new();
            for (rank, bytes) in incoming {
                let receive =
                    |piece| (rank, peer(rank).immediate_receive_into_with_tag(scope, piece, DATA));
                pending.extend(bytes.chunks_mut(MESSAGE_BYTES).map(receive));
            }
            for &(rank, bytes) in outgoing {
                let send = |piece| (rank, peer(rank).immediate_send_with_tag(scope, piece, DATA));
                pending.extend(bytes.chunks(MESSAGE_BYTES).map(send));
            }
            while !poll(&mut pending, &watch) {
                self.heed(&mut watch, true, || {
                    BTreeSet::from_iter(pending.iter().map(|(rank, _)| *rank)).into_iter().collect()
                });
            }
        });
    }

    fn fail(&self, error: &dyn Display) {
        // A teammate that waits inside MPI would hold the lock until its own deadline.
        match self.session.try_lock_for(Duration::from_secs(1)) {
            Some(_serialized) => self.abort(error),
            None => {
                eprintln!("error on rank {}: {error}", self.rank);
                std::process::exit(1)
            }
        }
    }
}
