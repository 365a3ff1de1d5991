//! One epoch with one feature through one way in, on a problem that is grown in one direction.

use std::{fs, ops::Range, path::Path, time::Instant};

use burn::{
    data::dataloader::DataLoader,
    nn::{BatchNorm, BatchNormConfig, EmbeddingConfig, Linear, LinearConfig},
    prelude::*,
    train::{InferenceStep, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep},
};
use burn_convoy::{
    Process,
    data::{BlockRandomizerConfig, ChunkSource, DataError, Extent, Records},
    job::{Data, Job},
    optim::SparseEmbedding,
    train::{CheckpointConfig, ProgressRenderer},
};
use xxhash_rust::xxh3::xxh3_64;

use crate::Outcome;

const BATCH: usize = 32;

#[derive(Clone, Copy)]
struct Size {
    records: usize,
    width: usize,
    layers: usize,
    table_rows: usize,
}

fn size(name: &str) -> Result<Size, String> {
    let usual = Size { records: 4096, width: 160, layers: 4, table_rows: 100_000 };
    Ok(match name {
        "small" => Size { records: 128, width: 8, layers: 1, table_rows: 100 },
        "usual" => usual,
        "records" => Size { records: 10 * usual.records, ..usual },
        "weights" => Size { width: 506, ..usual },
        "layers" => Size { layers: 10 * usual.layers, ..usual },
        "table" => Size { table_rows: 10 * usual.table_rows, ..usual },
        _ => return Err(format!("unknown size {name}")),
    })
}

/// The lines that a feature adds to a job file. All ways in take their settings from that.
fn lines(feature: &str) -> Result<String, String> {
    Ok(match feature {
        "plain" | "sparse" => String::new(),
        "clip-ema" => {
            "updater.clip_norm = 1.0\nupdater.average.ema = { decay = 0.99, warm_up = 10 }".into()
        }
        "batch-norm" => "batch_norm = { progress = false, passes = 'single' }".into(),
        "checkpoints" => "checkpoint.steps = 16".into(),
        "diloco" | "elastic" | "all-reduce" => format!("sync.method = '{feature}'"),
        "downpour" | "hogwild" => format!("sync.method.servers.preset = '{feature}'"),
        _ => return Err(format!("unknown feature {feature}")),
    })
}

struct Numbers(usize);

impl ChunkSource for Numbers {
    type Item = u64;

    fn extent(&self) -> Extent {
        Extent::Uniform { records: self.0, record_bytes: size_of::<u64>() }
    }

    fn read(&self, records: Range<usize>) -> Result<Records<u64>, DataError> {
        Ok(records.map(|record| xxh3_64(&record.to_le_bytes())).collect())
    }
}

#[derive(Clone, Debug)]
struct Batch {
    features: Tensor<2>,
    ids: Tensor<2, Int>,
}

#[derive(Module, Debug)]
struct Stack {
    table: Option<SparseEmbedding>,
    layers: Vec<(Linear, Option<BatchNorm>)>,
}

impl InferenceStep for Stack {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, Batch { features, ids }: Batch) -> RegressionOutput {
        let mut hidden = features.clone();
        if let Some(table) = &self.table {
            hidden = hidden + table.forward(ids).sum_dim(2).squeeze_dim(2);
        }
        for (linear, norm) in &self.layers {
            let output = linear.forward(hidden.clone());
            hidden = hidden + norm.iter().fold(output, |output, norm| norm.forward(output)) * 0.1;
        }
        RegressionOutput::new(hidden.clone().square().mean(), hidden, features)
    }
}

impl TrainStep for Stack {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, batch: Batch) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

/// `contestant` is `WAY FEATURE SIZE`. There are two workers in all, except under Burn's `Learner`.
pub fn milliseconds(contestant: &str, workspace: &Path) -> Outcome {
    let [way, feature, name] = contestant.split(' ').collect::<Vec<_>>()[..] else {
        return Err("give WAY FEATURE SIZE".into());
    };
    let (Size { records, width, layers, table_rows }, process) = (size(name)?, Process::current()?);
    let (file, workers) =
        (workspace.join(format!("rank-{}.toml", process.rank)), 2_usize.div_ceil(process.ranks));
    fs::write(
        &file,
        format!(
            "workspace = '.'\nlength.epochs = 1\nsync.workers = {workers}\n{}",
            lines(feature)?
        ),
    )?;
    let (job, device) = (Job::load(file)?, Device::flex().autodiff());
    let layer = |_| {
        let norm = (feature == "batch-norm").then(|| BatchNormConfig::new(width).init(&device));
        (LinearConfig::new(width, width).init(&device), norm)
    };
    let table =
        (feature == "sparse").then(|| EmbeddingConfig::new(table_rows, 16).init(&device).into());
    let model = Stack { table, layers: (0..layers).map(layer).collect() }.valid().train();
    let batch = move |numbers: Vec<u64>, device: &Device| {
        let features = numbers
            .iter()
            .flat_map(|number| (0..width).map(move |at| (number >> (at % 61) & 7) as f32 / 7.0));
        let ids = numbers.iter().map(|number| (number % table_rows as u64) as i32);
        Ok(Batch {
            features: Tensor::from_data(
                TensorData::new(features.collect(), [numbers.len(), width]),
                device,
            ),
            ids: Tensor::from_data(TensorData::new(ids.collect(), [numbers.len(), 1]), device),
        })
    };
    let loader =
        |records| BlockRandomizerConfig::new(0).init(Numbers(records))?.loader_with(BATCH, batch);
    let (train, valid, config) = (loader(records)?, loader(BATCH)?, &job.config);
    let (updater, rate) = (config.updater.init()?, config.schedule.rate);
    let training = || {
        SupervisedTraining::new(workspace, train.clone(), valid.clone())
            .renderer(Box::new(ProgressRenderer::silent()))
    };

    let start = Instant::now();
    let model = match way {
        "loop" => config
            .sync
            .run(model, updater, |mut model, optimizer| {
                for batch in optimizer.share(&*train)?.iter() {
                    let grads = TrainStep::step(&model, batch?).grads;
                    model = optimizer.step(rate, model, grads, BATCH)?;
                }
                Ok(optimizer.finish_epoch(model, || rate)?)
            })?
            .swap_remove(0),
        "learner" => {
            let training =
                SupervisedTraining::new(workspace, train.to_device(&device), valid.clone());
            training
                .renderer(Box::new(ProgressRenderer::silent()))
                .launch(updater.learner(model, rate))
                .model
                .into_inner()
        }
        "launch" if feature == "checkpoints" => {
            let checkpoints = CheckpointConfig::new(workspace.into()).with_every(config.checkpoint);
            config
                .sync
                .init()
                .checkpointing(checkpoints)
                .launch(training(), model, updater, rate)?
                .model
        }
        "launch" => config.sync.launch(training(), model, updater, rate)?.model,
        "job" => {
            job.train(model, &Data { train: train.clone(), validation: None, test: None })?.model
        }
        _ => return Err(format!("unknown way {way}").into()),
    };
    if let Some(pass) = config.batch_norm.clone().filter(|_| way != "job") {
        pass.with_workers(workers).run(&model, train, InferenceStep::step)?;
    }
    Ok(start.elapsed().as_secs_f64() * 1e3)
}
