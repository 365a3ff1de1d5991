//! One shuffled epoch of AdamW at 64 images a worker. Opening the files is not timed.

use std::{path::Path, time::Instant};

use burn::{
    data::{dataloader::DataLoaderBuilder, dataset::InMemDataset},
    optim::AdamWConfig,
    prelude::*,
    train::{
        SupervisedTraining, TrainStep,
        metric::{AccuracyMetric, LossMetric},
    },
};
use burn_convoy::{
    data::{BlockRandomizerConfig, ChunkSource, IdxBatcher, IdxSource},
    optim::{Rule, UpdaterConfig},
    train::{LocalSgdConfig, ProgressRenderer},
};

use crate::{
    Outcome,
    model::{Architecture, Classifier},
};

const BATCH: usize = 64;
const LR: f64 = 1e-3;
const PIXEL_SCALE: f32 = 1.0 / 255.0;

pub fn samples_per_second(architecture: Architecture, contestant: &str, data: &Path) -> Outcome {
    let source = IdxSource::open_split(data, "train")?;
    let device = Device::flex().autodiff();
    // Burn draws weights on first use, which `valid` brings forward to before the clock starts.
    let model = architecture.init(&device).valid().train();
    match contestant {
        "convoy" => convoy(model, source, 2),
        "convoy mpi" | "convoy one thread" => convoy(model, source, 1),
        "burn" => burn(model, &source, device),
        _ => Err(format!("unknown contestant {contestant}").into()),
    }
}

/// The whole of `launch`, with the metrics and logs that a user would have.
fn convoy(model: Classifier, source: IdxSource, workers: usize) -> Outcome {
    let batcher = IdxBatcher::scaled(PIXEL_SCALE);
    let train = BlockRandomizerConfig::new(0).init(source)?.loader(batcher, BATCH)?;
    let no_validation = DataLoaderBuilder::new(batcher).build(InMemDataset::new(Vec::new()));
    let workspace = tempfile::tempdir()?;
    let training = SupervisedTraining::new(&workspace, train, no_validation)
        .metric_train_numeric(AccuracyMetric::new())
        .metric_train_numeric(LossMetric::new())
        .renderer(Box::new(ProgressRenderer::silent()));
    let updater = UpdaterConfig::new(Rule::adamw()).init()?;
    // Starts MPI, where there is one, before the clock.
    burn_convoy::Process::current()?;

    let start = Instant::now();
    let trained =
        LocalSgdConfig::new().with_workers(workers).launch(training, model, updater, LR)?;
    Ok(trained.samples_seen as f64 / start.elapsed().as_secs_f64())
}

/// Stock Burn at its lightest: a bare loop with no metrics, over data in memory, on all cores.
fn burn(mut model: Classifier, source: &IdxSource, device: Device) -> Outcome {
    let records = InMemDataset::new(source.read(0..source.records())?);
    let loader = DataLoaderBuilder::new(IdxBatcher::scaled(PIXEL_SCALE))
        .batch_size(BATCH)
        .shuffle(0)
        .set_device(device)
        .build(records);
    let mut optimizer = AdamWConfig::new().init();

    let start = Instant::now();
    for batch in loader.iter() {
        let grads = model.step(batch?).grads;
        model = optimizer.step(LR, model, grads);
    }
    Ok(loader.num_items() as f64 / start.elapsed().as_secs_f64())
}
