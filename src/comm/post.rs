//! Messages between two ranks, beside the collectives and from any thread.

use std::{fmt::Display, time::Duration};

use serde::{Serialize, de::DeserializeOwned};

use super::{Alarm, Watch, world::Link};

/// Keeps conversations apart. Messages between two ranks on one line arrive in order.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "only MPI tells lines apart"))]
pub(crate) enum Line {
    Collective,
    /// What ranks have written of a checkpoint.
    Receipts,
    /// What opens a call to a rank's servers.
    Requests,
    /// The rest of such a call, by the caller's number on its rank, which is below [`Line::CALLERS`].
    FromCaller(usize),
    ToCaller(usize),
}

impl Line {
    pub const CALLERS: usize = 5120;
}

/// As with all calls between ranks, one that meets the deadline ends the job.
#[derive(Clone, Copy)]
pub(crate) struct Post(pub(super) Link);

impl Post {
    pub fn rank(self) -> usize {
        self.0.rank()
    }

    pub fn ranks(self) -> usize {
        self.0.ranks()
    }

    pub fn deadline(self) -> Duration {
        self.0.deadline
    }

    /// Ends all ranks. Returns if there are no others.
    pub fn fail(self, error: &impl Display) {
        self.0.world.fail(error);
    }

    /// Sends buffers whose lengths the ranks that they are for know.
    pub fn send(self, line: Line, buffers: &[(usize, &[u8])]) {
        self.0.world.exchange(line, buffers, Vec::new(), self.0.deadline);
    }

    pub fn receive(self, line: Line, buffers: Vec<(usize, &mut [u8])>) {
        self.0.world.exchange(line, &[], buffers, self.0.deadline);
    }

    /// Sends a small value.
    pub fn write(self, line: Line, rank: usize, letter: &impl Serialize) {
        self.send(line, &[(rank, &rmp_serde::to_vec(letter).expect("letters are plain data"))]);
    }

    /// Waits for the next value that `rank` writes.
    pub fn read<T: DeserializeOwned>(self, line: Line, rank: usize) -> T {
        let mut watch = Watch::new(self.0.deadline);
        loop {
            if let Some((_, letter)) = self.try_read(line, Some(rank)) {
                return letter;
            }
            match watch.alarm() {
                Some(Alarm::Notice) => watch.name_late("ranks", &[rank]),
                Some(Alarm::Deadline) => self.fail(&format!("rank {rank} has stalled")),
                None => watch.back_off(Duration::from_micros(200)),
            }
        }
    }

    /// A value that has arrived, from the given rank or any, and the rank that wrote it.
    pub fn try_read<T: DeserializeOwned>(
        self,
        line: Line,
        from: Option<usize>,
    ) -> Option<(usize, T)> {
        let (rank, bytes) = self.0.world.try_receive(line, from)?;
        Some((rank, rmp_serde::from_slice(&bytes).expect("all ranks run one program")))
    }
}
