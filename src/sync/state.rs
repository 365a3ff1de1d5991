//! What a checkpoint takes from a sync method, and gives back to it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    optim::{SavedState, Updater},
    params::Buffer,
};

/// Where one worker is in its epoch and between two syncs. It is part of the checkpoint format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Round {
    pub samples: u64,
    pub steps: u64,
    pub epoch_steps: u64,
    /// Whether the outer state belongs to a round that has begun.
    pub is_open: bool,
    pub outer_steps: usize,
    pub longest_round: f64,
    pub joint_steps: usize,
    pub table_steps: Vec<usize>,
}

/// One worker's part of the state. Optimizers are copied when training next changes them.
#[derive(Default)]
pub(crate) struct Snapshot {
    pub round: Round,
    /// False if its weights are those of worker 0.
    pub has_weights: bool,
    pub optimizers: Vec<(Holder, Updater)>,
    pub outer: Vec<Vec<Buffer>>,
}

/// Whose an optimizer is.
#[derive(Clone, Copy)]
pub(crate) enum Holder {
    Worker(usize),
    Server { group: usize, shard: usize },
}

pub(crate) struct Restored {
    pub round: Round,
    /// The steps of the epoch at which all workers paused.
    pub paused_at: u64,
    pub optimizer: Option<SavedState>,
    /// These two are given to one worker in each process.
    pub outer: Vec<Vec<Buffer>>,
    pub server_groups: BTreeMap<usize, SavedState>,
}
