//! The command line.

use std::path::PathBuf;

use burn_convoy::train::{BlockMomentumConfig, SyncMethod, Topology};
use clap::{Parser, ValueEnum};

use crate::model::Architecture;

/// Trains a classifier on Fashion-MNIST. Built with `--features mpi`, it also runs under `mpirun`.
#[derive(Parser)]
pub struct Options {
    /// A folder with the four IDX files, plain or gzip [default: the bundled sample]
    #[arg(long, value_name = "DIR", hide_default_value = true)]
    #[arg(default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/fashion_mnist/data"))]
    pub data: PathBuf,
    /// The network to train
    #[arg(long, default_value = "cnn")]
    pub model: Architecture,
    /// Worker threads in each process [default: 2, or 1 on each of several MPI ranks]
    #[arg(long, value_name = "N")]
    pub workers: Option<usize>,
    /// Passes over the training data
    #[arg(long, default_value_t = 3)]
    pub epochs: usize,
    /// Decides the first weights and the order of the data
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Images in each worker's batch
    #[arg(long, default_value_t = 64)]
    pub batch_size: usize,
    /// The training data that a process holds at once, and shuffles within
    #[arg(long, value_name = "KIB", default_value_t = 1 << 20)]
    pub window: u32,
    /// The update rule; SGD has no momentum
    #[arg(long, default_value = "adamw")]
    pub optimizer: Optimizer,
    /// The learning rate [default: 0.001 for AdamW, 0.05 for SGD]
    #[arg(long, value_parser = learning_rate)]
    pub lr: Option<f64>,
    /// How the workers' models are brought together
    #[arg(long, default_value = "average")]
    pub sync: Method,
    /// Steps between syncs
    #[arg(long, value_name = "STEPS", default_value_t = 16)]
    pub sync_every: usize,
    /// Parameter servers, in place of --sync
    #[arg(long, conflicts_with_all = ["sync", "sync_every"])]
    pub topology: Option<Preset>,
    /// flex, ndarray, cuda or wgpu; each needs the Cargo feature of its name
    #[arg(long, default_value = DEFAULT_BACKEND)]
    pub backend: String,
    /// Where logs, checkpoints and the model go; a run in it is resumed [default: a new temporary folder]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// Steps between checkpoints [default: each epoch, if there is a --workspace]
    #[arg(long, value_name = "STEPS")]
    pub checkpoint_every: Option<usize>,
    /// End with the results as one line of JSON
    #[arg(long)]
    pub json: bool,
}

fn learning_rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_finite() && *rate >= 0.0)
        .ok_or("give a number of at least 0")
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Optimizer {
    Adamw,
    Sgd,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Method {
    /// The mean of the models, weighted by the samples that each saw
    Average,
    /// The mean change goes through Nesterov momentum
    BlockMomentum,
    /// The same, at a lower rate
    Diloco,
    /// The models and a centre pull on each other
    Elastic,
    /// The gradients are averaged at every step
    AllReduce,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Preset {
    /// All workers step together, through servers on ranks of their own
    Sandblaster,
    /// The same, with a server beside each worker
    AllReduce,
    /// Each worker steps alone, through servers on ranks of their own
    Downpour,
    /// Each worker steps alone, on weights that its process shares and reconciles with the others
    Hogwild,
}

/// A backend that was asked for by its feature comes before the default one.
const DEFAULT_BACKEND: &str = cfg_select! {
    feature = "cuda" => "cuda",
    feature = "wgpu" => "wgpu",
    feature = "flex" => "flex",
    _ => "ndarray",
};

impl Options {
    pub fn sync_method(&self, workers: usize) -> SyncMethod {
        match (self.topology, self.sync, self.optimizer) {
            (Some(Preset::Sandblaster), ..) => SyncMethod::Servers(Topology::sandblaster()),
            (Some(Preset::AllReduce), ..) => SyncMethod::Servers(Topology::all_reduce()),
            (Some(Preset::Downpour), ..) => SyncMethod::Servers(Topology::downpour()),
            (Some(Preset::Hogwild), ..) => SyncMethod::Servers(Topology::hogwild()),
            (_, Method::Average, _) => SyncMethod::Average,
            // Plain SGD bears the paper's momentum, which grows with the number of workers.
            (_, Method::BlockMomentum, Optimizer::Sgd) => {
                let momentum = 1.0 - 1.0 / workers.max(1) as f64;
                SyncMethod::BlockMomentum(BlockMomentumConfig::new().with_momentum(Some(momentum)))
            }
            (_, Method::BlockMomentum, Optimizer::Adamw) => SyncMethod::block_momentum(),
            (_, Method::Diloco, _) => SyncMethod::diloco(),
            (_, Method::Elastic, _) => SyncMethod::elastic(),
            (_, Method::AllReduce, _) => SyncMethod::AllReduce,
        }
    }
}
