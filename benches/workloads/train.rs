//! One shuffled epoch of AdamW at 64 images a worker. Opening the files is not timed.

use std::{path::Path, time::Instant};

use burn::{
    data::{
        dataloader::{DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    optim::AdamWConfig,
    prelude::*,
    train::{
        SupervisedTraining, TrainStep,
        metric::{AccuracyMetric, LossMetric},
    },
};
use burn_convoy::{
    data::{BlockRandomizerConfig, ChunkSource, FileSource, Sequence},
    optim::{Rule, UpdaterConfig},
    train::{LocalSgdConfig, ProgressRenderer, SyncMethod},
};

use crate::{
    Outcome,
    model::{Architecture, Batch, CLASSES, Classifier, SIDE},
};

const BATCH: usize = 64;
const LR: f64 = 1e-3;

pub struct Images;

impl Batcher<Sequence, Batch> for Images {
    fn batch(&self, images: Vec<Sequence>, device: &Device) -> Batch {
        Batch::new(images, device).expect("the files were checked")
    }
}

pub fn samples_per_second(case: &str, contestant: &str, data: &Path) -> Outcome {
    let source = FileSource::mnist(data, "train", &[SIDE, SIDE], CLASSES)?;
    let architecture = if case == "cnn" { Architecture::Cnn } else { Architecture::Mlp };
    let method = if case == "mlp-all-reduce" { SyncMethod::AllReduce } else { SyncMethod::Average };
    let (device, config) = (Device::flex().autodiff(), LocalSgdConfig::new().with_method(method));
    // Burn draws weights on first use, which `valid` brings forward to before the clock starts.
    let model = architecture.init(&device).valid().train();
    match contestant {
        "convoy" => convoy(model, source, config.with_workers(2)),
        "convoy mpi" | "convoy one thread" => convoy(model, source, config),
        "burn" => burn(model, &source, device),
        _ => Err(format!("unknown contestant {contestant}").into()),
    }
}

/// The whole of `launch`, with the metrics and logs that a user would have.
fn convoy(model: Classifier, source: FileSource, config: LocalSgdConfig) -> Outcome {
    let train = BlockRandomizerConfig::new(0).init(source)?.loader(Images, BATCH)?;
    let no_validation = DataLoaderBuilder::new(Images).build(InMemDataset::new(Vec::new()));
    let workspace = tempfile::tempdir()?;
    let training = SupervisedTraining::new(&workspace, train, no_validation)
        .metric_train_numeric(AccuracyMetric::new())
        .metric_train_numeric(LossMetric::new())
        .renderer(Box::new(ProgressRenderer::silent()));
    let updater = UpdaterConfig::new(Rule::adamw()).init()?;
    // Starts MPI, where there is one, before the clock.
    burn_convoy::Process::current()?;

    let start = Instant::now();
    let trained = config.launch(training, model, updater, LR)?;
    Ok(trained.samples_seen as f64 / start.elapsed().as_secs_f64())
}

/// Stock Burn at its lightest: a bare loop with no metrics, over data in memory, on all cores.
fn burn(mut model: Classifier, source: &FileSource, device: Device) -> Outcome {
    let records = source.read(0..source.extent().records())?;
    let records = InMemDataset::new(records.iter().flatten().cloned().collect());
    let loader = DataLoaderBuilder::new(Images)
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
