//! What is said to a shard, and what it says back. Buffers travel beside these.

use serde::{Deserialize, Serialize};

/// How far a worker group has come. One that has finished an epoch is at the start of the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Clock {
    pub epoch: u64,
    pub steps: u64,
}

impl Clock {
    pub const NEVER: Self = Self { epoch: u64::MAX, steps: 0 };

    pub fn next_epoch(self) -> Self {
        Self { epoch: self.epoch + 1, steps: 0 }
    }

    pub fn earlier_by(self, steps: u64) -> Self {
        Self { steps: self.steps.saturating_sub(steps), ..self }
    }
}

/// What is known of a run where some weights are.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct News {
    /// The steps of each worker group that the weights include.
    pub clocks: Vec<Clock>,
    /// Where all workers are to stop. It is proposed so far ahead that the bound on staleness gets
    /// it to each of them in time.
    pub halt: Clock,
}

impl News {
    pub fn slowest(&self) -> Clock {
        self.clocks.iter().copied().min().unwrap_or_default()
    }

    pub fn merge(&mut self, other: &Self) {
        self.clocks
            .iter_mut()
            .zip(&other.clocks)
            .for_each(|(mine, &theirs)| *mine = theirs.max(*mine));
        self.halt = self.halt.min(other.halt);
    }
}

/// Each is answered with weights and [`News`].
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Request {
    /// Brings gradients and running statistics, and waits for weights that are fresh enough.
    Push(Push),
    /// Waits until all groups are at `until` or the halt, with all their updates in all copies.
    Rest {
        /// This worker has no more steps in the epoch.
        leaving: Option<usize>,
        until: Clock,
    },
    /// Asks for the average of the weights over time.
    Average,
    /// From another copy of the shard to its master.
    Reconcile {
        news: News,
        /// Whether it brings that copy's changes.
        has_changes: bool,
        /// The answer waits for the slowest group to get here.
        wanted: Clock,
        /// Whether it may wait long, because the copy's own workers are all waiting too.
        is_patient: bool,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Push {
    pub worker: usize,
    /// With this step.
    pub clock: Clock,
    pub samples: usize,
    /// The learning rate of each buffer of the model that has a gradient.
    pub rates: Vec<Option<f64>>,
    pub halt: Clock,
}

impl Request {
    pub fn brings_buffers(&self) -> bool {
        matches!(self, Self::Push(_) | Self::Reconcile { has_changes: true, .. })
    }
}
