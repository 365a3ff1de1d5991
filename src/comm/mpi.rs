//! The [`World`] of MPI ranks.
//!
//! Each call opens with a roll call, in which the ranks say what they are about to do. It is polled
//! with back-off, so a long wait costs no core, and it exposes a rank that is exiting or out of
//! step. After it all ranks are known to be present, and MPI's blocking collectives move the data.

use std::{
    fmt::Display,
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use mpi::{Threading, environment::Universe, topology::SimpleCommunicator, traits::*};
use parking_lot::Mutex;

use super::{
    sum::{Floats, Summand, tree_sum},
    world::World,
};

static MPI: OnceLock<Mpi> = OnceLock::new();

struct Mpi {
    rank: usize,
    ranks: usize,
    /// Held across every MPI call, as `Threading::Serialized` demands. Dropping it finalizes MPI.
    universe: Mutex<Option<Universe>>,
}

#[derive(Clone, Copy)]
enum Call {
    Exit,
    Gather,
    Sum,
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
    let world = MPI.get_or_init(|| Mpi { rank, ranks, universe: Mutex::new(Some(universe)) });
    // SAFETY: `leave` is a plain function that lives as long as the process, and cannot unwind
    // into C. A static is never dropped, so this is the only way to finalize MPI for the user.
    unsafe { libc::atexit(leave) };
    Ok((ranks > 1).then_some(world))
}

extern "C" fn leave() {
    // If another thread is inside MPI, exiting without finalizing makes the launcher end the job.
    if let Some(world) = MPI.get()
        && let Some(universe) = world.universe.try_lock().and_then(|mut universe| universe.take())
    {
        world.roll_call(&universe.world(), Call::Exit, 0);
    }
}

impl Mpi {
    fn collective<T>(
        &self,
        call: Call,
        bytes: usize,
        run: impl FnOnce(&SimpleCommunicator) -> T,
    ) -> T {
        let _serialized = self.universe.lock();
        let world = SimpleCommunicator::world();
        self.roll_call(&world, call, bytes);
        run(&world)
    }

    fn roll_call(&self, world: &SimpleCommunicator, call: Call, bytes: usize) {
        let mine = [call as u64, bytes as u64];
        let mut answers = vec![0; mine.len() * self.ranks];
        mpi::request::scope(|scope| {
            let mut pending = world.immediate_all_gather_into(scope, &mine[..], &mut answers[..]);
            let start = Instant::now();
            while let Err(request) = pending.test() {
                pending = request;
                back_off(start.elapsed());
            }
        });

        let answers = answers.as_chunks().0;
        let Some(other) = answers.iter().position(|&answer| answer != mine) else { return };
        let exiting = answers.iter().position(|answer| answer[0] == Call::Exit as u64);
        match exiting {
            Some(rank) => {
                self.abort(world, format!("rank {rank} exited while others were still working"))
            }
            None => self.abort(
                world,
                format!("rank {other} is out of step: every rank must run the same job"),
            ),
        }
    }

    fn sum_of<E: Summand + Equivalence>(&self, values: &mut [E]) {
        // Each rank adds one stripe for all. Unlike MPI's own reduction, this fixes the order of
        // addition, so the result is the same on every library and network, and on threads.
        let stripe = values.len().div_ceil(self.ranks);
        let mut padded = Vec::new();
        let whole = if values.len() == stripe * self.ranks {
            &mut *values
        } else {
            padded.extend_from_slice(values);
            padded.resize(stripe * self.ranks, E::zero());
            &mut padded[..]
        };
        self.collective(Call::Sum, size_of_val(whole), |world| {
            let (mut stripes, mut total) = (vec![E::zero(); whole.len()], vec![E::zero(); stripe]);
            world.all_to_all_into(&*whole, &mut stripes[..]);
            let terms: Vec<_> = stripes.chunks(stripe).map(|stripe| (E::one(), stripe)).collect();
            tree_sum(&terms, &mut total);
            world.all_gather_into(&total[..], whole);
        });
        if !padded.is_empty() {
            values.copy_from_slice(&padded[..values.len()]);
        }
    }

    fn abort(&self, world: &SimpleCommunicator, cause: impl Display) -> ! {
        tracing::error!("{cause}");
        eprintln!("error on rank {}: {cause}", self.rank);
        world.abort(1)
    }
}

/// Sleeps for a small part of the time waited so far, which bounds the delay that it adds.
fn back_off(waited: Duration) {
    if waited < Duration::from_millis(5) {
        thread::yield_now();
    } else {
        thread::sleep((waited / 64).min(Duration::from_millis(5)));
    }
}

impl World for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn all_gather(&self, words: &[u64]) -> Vec<u64> {
        let mut gathered = vec![0; words.len() * self.ranks];
        self.collective(Call::Gather, size_of_val(words), |world| {
            world.all_gather_into(words, &mut gathered[..])
        });
        gathered
    }

    fn sum(&self, values: Floats<'_>) {
        match values {
            Floats::F32(values) => self.sum_of(values),
            Floats::F64(values) => self.sum_of(values),
        }
    }

    fn fail(&self, error: &dyn Display) {
        let _serialized = self.universe.lock();
        self.abort(&SimpleCommunicator::world(), error)
    }
}
