//! The checkpoint format. A change to it needs a new [`FORMAT`], and a way to read the old one.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader},
    path::Path,
};

use burn::data::dataloader::DataLoader;
use burn_pack::Scalar;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::Identity;
use crate::{
    data::{BatchSize, BlockLoader, DataError, LoaderState},
    params::Splits,
    sync::{Holder, Round},
};

pub(super) const FORMAT: u32 = 1;
pub(super) const MANIFEST: &str = "manifest.json";
pub(super) const OUTER: &str = "outer.bpk";

pub(super) fn weights_file(worker: usize) -> String {
    format!("worker-{worker}.model.bpk")
}

pub(super) fn memory_file(worker: usize) -> String {
    format!("worker-{worker}.memory.bpk")
}

pub(super) fn optimizer_file(holder: Holder) -> String {
    match holder {
        Holder::Worker(worker) => format!("worker-{worker}.optimizer.bpk"),
        Holder::Server { group, shard } => format!("server-{group}-{shard}.optimizer.bpk"),
    }
}

pub(super) fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

/// The [`checksum`] of a file, which is never all in memory.
pub(super) fn file_checksum(path: &Path) -> io::Result<String> {
    let (mut hasher, mut file) =
        (Xxh3Default::new(), BufReader::with_capacity(1 << 18, File::open(path)?));
    while !file.fill_buf()?.is_empty() {
        hasher.update(file.buffer());
        file.consume(file.buffer().len());
    }
    Ok(format!("{:016x}", hasher.digest()))
}

#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    pub format: u32,
    /// Of the text of `content`.
    pub checksum: String,
    pub content: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub step: usize,
    /// Those that are complete, and the steps of the next.
    pub epochs: usize,
    pub epoch_steps: u64,
    /// The run was stopped before it had validated the epoch that ends here.
    pub owes_review: bool,
    pub header: Header,
    pub workers: Vec<WorkerState>,
    /// The checksum of each file.
    pub files: BTreeMap<String, String>,
}

/// What is the same in all checkpoints of a run, while its workers stay the same.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Header {
    pub identity: Identity,
    /// Settings that may change, which is then reported.
    pub free: Identity,
    /// Those of the workers that train.
    pub trainers: usize,
    /// For a `BlockLoader`: its own batch size, and the cap on a step of all workers.
    pub batch: Option<(BatchSize, usize)>,
    pub block_momentum: Option<f64>,
    /// Of Burn's random generator.
    pub seed: u64,
    /// The parameters of which each worker's files have a share.
    pub splits: Splits,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WorkerState {
    pub round: Round,
    /// In the whole run.
    pub samples: u64,
    pub schedule: BTreeMap<String, Scalar>,
    pub place: Place,
}

/// Where a worker is in its share.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Place {
    /// The batches that it has had in this epoch, and whether that was all.
    pub batches: usize,
    pub is_spent: bool,
    pub loader: Option<LoaderState>,
}

impl Place {
    pub fn in_share<B: 'static>(self, share: &dyn DataLoader<B>) -> Self {
        let ours = BlockLoader::recognise(share).filter(|share| !share.is_empty());
        Self { loader: ours.map(|share| share.state()), ..self }
    }

    /// Moves a share of a `BlockLoader` here. The empty one of a rank of servers has no place.
    pub fn seek<B: 'static>(&self, share: &dyn DataLoader<B>) -> Result<(), DataError> {
        let ours = BlockLoader::recognise(share).filter(|share| !share.is_empty());
        ours.zip(self.loader).map_or(Ok(()), |(share, state)| share.load_state(&state))
    }
}
