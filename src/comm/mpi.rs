//! The [`World`] of MPI ranks.
//!
//! Every call is nonblocking and polled with back-off, so that a wait can end and a long one costs
//! no core. A collective opens with a roll call, in which the ranks say what they are about to do.
//! That exposes a rank that has left or is out of step.

use std::{collections::BTreeSet, fmt::Display, sync::OnceLock, time::Duration};

use mpi::{
    Tag, Threading,
    environment::Universe,
    request::{Request, Scope},
    topology::SimpleCommunicator,
    traits::*,
};
use parking_lot::{Mutex, RwLock};

use super::{
    Line,
    watch::{Alarm, Watch},
    world::{Call, World},
};

/// Far below MPI's 32-bit counts.
const MESSAGE_BYTES: usize = 1 << 26;
/// Says that its sender is waiting at the roll call whose number it holds.
const PRESENT: Tag = 0;
/// How long a wait polls without sleeping.
const EAGER: Duration = Duration::from_millis(5);

static MPI: OnceLock<Mpi> = OnceLock::new();

struct Mpi {
    rank: usize,
    ranks: usize,
    /// Held during every MPI call, as `Threading::Serialized` demands, and free between polls.
    session: Mutex<Session>,
    /// Shared by the threads that have requests under way.
    in_use: RwLock<()>,
}

struct Session {
    /// Dropping it finalizes MPI.
    universe: Option<Universe>,
    roll_calls: u64,
}

/// At most 10,245, where MPI promises 32,767.
fn tag(line: Line) -> Tag {
    match line {
        Line::Collective => 1,
        Line::Receipts => 2,
        Line::Requests => 3,
        Line::FromCaller(caller) => 4 + 2 * caller as Tag,
        Line::ToCaller(caller) => 5 + 2 * caller as Tag,
    }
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
    let world = MPI.get_or_init(|| Mpi { rank, ranks, session, in_use: RwLock::new(()) });
    // SAFETY: `leave` is a plain function that lives as long as the process, and cannot unwind
    // into C. A static is never dropped, so this is the only way to finalize MPI for the user.
    unsafe { libc::atexit(leave) };
    Ok((ranks > 1).then_some(world))
}

extern "C" fn leave() {
    // If another thread stays inside MPI, exiting without finalizing makes the launcher end the job.
    if let Some(world) = MPI.get()
        && let Some(_alone) = world.in_use.try_write_for(Duration::from_secs(1))
    {
        // Rank 0 may have any amount of work left after training.
        world.call_roll(Call::Exit, 0, Duration::MAX);
        world.session.lock().universe = None;
    }
}

impl Mpi {
    fn serialized<T>(&self, calls: impl FnOnce(&SimpleCommunicator) -> T) -> T {
        let _session = self.session.lock();
        calls(&SimpleCommunicator::world())
    }

    fn call_roll(&self, call: Call, bytes: usize, deadline: Duration) {
        let number = {
            let mut session = self.session.lock();
            session.roll_calls += 1;
            session.roll_calls
        };
        let mine = [call as u64, bytes as u64];
        let mut answers = vec![0; mine.len() * self.ranks];
        mpi::request::scope(|scope| {
            let answers = &mut answers[..];
            let gather =
                self.serialized(|world| world.immediate_all_gather_into(scope, &mine[..], answers));
            // A collective does not say who is missing. So ranks that have waited long tell all others.
            let (mut watch, mut present) = (Watch::new(deadline), BTreeSet::from([self.rank]));
            let (mut pending, mut told) = (vec![(0, gather)], Vec::new());
            while !self.poll(&mut pending, &watch) {
                self.serialized(|world| {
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
                            world
                                .process_at_rank(rank)
                                .immediate_send_with_tag(scope, &number, PRESENT)
                        }));
                    }
                });
                let speaks = present.first() == Some(&self.rank) && call != Call::Exit;
                self.heed(&mut watch, speaks, || {
                    (0..self.ranks).filter(|rank| !present.contains(rank)).collect()
                });
            }
            self.serialized(|_| told.into_iter().for_each(Request::wait_without_status));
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
        self.serialized(|world| world.abort(1))
    }

    /// Drops the requests that are complete, and says whether that was all. If not, it backs off.
    fn poll<'a, T: ?Sized, S: Scope<'a>>(
        &self,
        pending: &mut Vec<(usize, Request<'a, T, S>)>,
        watch: &Watch,
    ) -> bool {
        *pending = self.serialized(|_| {
            pending
                .drain(..)
                .filter_map(|(rank, request)| Some((rank, request.test().err()?)))
                .collect()
        });
        if !pending.is_empty() {
            watch.back_off(EAGER);
        }
        pending.is_empty()
    }
}

impl World for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn roll_call(&self, call: Call, bytes: usize, deadline: Duration) {
        let _in_use = self.in_use.read();
        self.call_roll(call, bytes, deadline);
    }

    fn all_gather(&self, words: &[u64], deadline: Duration) -> Vec<u64> {
        let _in_use = self.in_use.read();
        self.call_roll(Call::Gather, size_of_val(words), deadline);
        let (mut gathered, most) =
            (vec![0; words.len() * self.ranks], MESSAGE_BYTES / size_of::<u64>() / self.ranks);
        for (index, piece) in words.chunks(most).enumerate() {
            let (mut pieces, mut watch) = (vec![0; piece.len() * self.ranks], Watch::new(deadline));
            mpi::request::scope(|scope| {
                let pieces = &mut pieces[..];
                let mut pending = vec![(
                    0,
                    self.serialized(|world| world.immediate_all_gather_into(scope, piece, pieces)),
                )];
                while !self.poll(&mut pending, &watch) {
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
        line: Line,
        outgoing: &[(usize, &[u8])],
        incoming: Vec<(usize, &mut [u8])>,
        deadline: Duration,
    ) {
        let (_in_use, tag, mut watch) = (self.in_use.read(), tag(line), Watch::new(deadline));
        mpi::request::scope(|scope| {
            let mut pending = Vec::new();
            self.serialized(|world| {
                let peer = |rank| world.process_at_rank(rank as i32);
                for (rank, bytes) in incoming {
                    let receive = |piece| {
                        (rank, peer(rank).immediate_receive_into_with_tag(scope, piece, tag))
                    };
                    pending.extend(bytes.chunks_mut(MESSAGE_BYTES).map(receive));
                }
                for &(rank, bytes) in outgoing {
                    let send =
                        |piece| (rank, peer(rank).immediate_send_with_tag(scope, piece, tag));
                    pending.extend(bytes.chunks(MESSAGE_BYTES).map(send));
                }
            });
            while !self.poll(&mut pending, &watch) {
                self.heed(&mut watch, true, || {
                    BTreeSet::from_iter(pending.iter().map(|(rank, _)| *rank)).into_iter().collect()
                });
            }
        });
    }

    fn try_receive(&self, line: Line, from: Option<usize>) -> Option<(usize, Vec<u8>)> {
        let _in_use = self.in_use.read();
        let (message, status) = self.serialized(|world| match from {
            Some(rank) => {
                world.process_at_rank(rank as i32).immediate_matched_probe_with_tag(tag(line))
            }
            None => world.any_process().immediate_matched_probe_with_tag(tag(line)),
        })?;
        let mut bytes =
            vec![0_u8; self.serialized(|_| status.count(u8::equivalent_datatype())) as usize];
        mpi::request::scope(|scope| {
            let bytes = &mut bytes[..];
            let receive = self.serialized(|_| message.immediate_matched_receive_into(scope, bytes));
            // Its sender has begun, and is polling too.
            let (mut pending, watch) = (vec![(0, receive)], Watch::new(Duration::MAX));
            while !self.poll(&mut pending, &watch) {}
        });
        Some((status.source_rank() as usize, bytes))
    }

    fn fail(&self, error: &dyn Display) {
        self.abort(error)
    }
}
