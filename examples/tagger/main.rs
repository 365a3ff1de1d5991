//! Tags the words of sentences in CNTK Text Format with a transformer: padded batches counted in
//! tokens, a sparse embedding, DiLoCo, a weight average and checkpoints.
//!
//! ```sh
//! cargo run --release --example tagger -- --help
//! ```

mod corpus;
mod model;

use std::{error::Error, path::PathBuf, process::ExitCode};

use burn::{
    data::dataloader::DataLoader,
    train::{
        SupervisedTraining,
        metric::{AccuracyMetric, LossMetric},
    },
};
use burn_convoy::{
    Process,
    data::{BatchSize, BlockRandomizerConfig, CtfConfig, StreamConfig, Unit},
    open_device,
    optim::{Rule, UpdaterConfig, WeightAverage},
    train::{CheckpointConfig, Every, LocalSgdConfig, ProgressRenderer, SyncMethod},
    weights_hash,
};
use clap::Parser;
use model::{Batch, Tagger};

/// Trains a tagger. Built with `--features mpi`, it also runs under `mpirun`.
#[derive(Parser)]
struct Options {
    /// Sentences with a one-hot word and tag on each line [default: generated travel requests]
    #[arg(long, value_name = "FILE", requires_all = ["test", "words", "tags"])]
    train: Option<PathBuf>,
    /// The sentences to test on
    #[arg(long, value_name = "FILE", requires = "train")]
    test: Option<PathBuf>,
    /// The size of the vocabulary
    #[arg(long, requires = "train")]
    words: Option<usize>,
    /// The number of tags
    #[arg(long, requires = "train")]
    tags: Option<usize>,
    /// The names of the two streams
    #[arg(long, num_args = 2, value_names = ["WORDS", "TAGS"], default_values = ["S0", "S1"])]
    streams: Vec<String>,
    /// The sentences to generate
    #[arg(long, default_value_t = 4000, conflicts_with = "train")]
    sentences: usize,
    /// The passes over the data
    #[arg(long, default_value_t = 3)]
    epochs: usize,
    /// The threads of each process
    #[arg(long, default_value_t = 1)]
    workers: usize,
    /// Where logs and checkpoints go; a run in it is resumed [default: no checkpoints]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

fn main() -> ExitCode {
    run(Options::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(options: Options) -> Result<(), Box<dyn Error>> {
    let (device, scratch) = (open_device("default")?, tempfile::tempdir()?);
    let (words, tags) =
        (options.words.unwrap_or(corpus::WORDS), options.tags.unwrap_or(corpus::TAGS));
    let loader = |file: &Option<PathBuf>, seed, sentences, order: BlockRandomizerConfig| {
        let file =
            file.clone().map_or_else(|| corpus::write(scratch.path(), seed, sentences), Ok)?;
        let [word_stream, tag_stream] = [0, 1].map(|index| options.streams[index].clone());
        let streams = vec![
            StreamConfig::sparse(&word_stream, words),
            StreamConfig::sparse(&tag_stream, tags),
        ];
        let batch = move |sentences, device: &_| {
            Batch::new(sentences, device, [&word_stream, &tag_stream], tags)
        };
        let size = BatchSize::new(Unit::Samples).with_per_worker(Some(200));
        Ok::<_, Box<dyn Error>>(
            order.init(CtfConfig::new(streams).open([file])?)?.loader_with(size, batch)?,
        )
    };
    let train = loader(&options.train, 1, options.sentences, BlockRandomizerConfig::new(0))?;
    let test = loader(
        &options.test,
        2,
        options.sentences.div_ceil(10),
        BlockRandomizerConfig::unshuffled(),
    )?;

    device.seed(0);
    let model = Tagger::new(words, tags, &device.clone().autodiff());
    let updater = UpdaterConfig::new(Rule::adamw())
        .with_clip_norm(Some(1.0))
        .with_average(Some(WeightAverage::ema(0.99)))
        .init()?;
    let folder = options.workspace.as_deref().unwrap_or(scratch.path());
    let training = SupervisedTraining::new(folder, train, test.clone())
        .metrics((AccuracyMetric::new().with_pad_token(tags), LossMetric::new()))
        .renderer(Box::new(ProgressRenderer::new()))
        .num_epochs(options.epochs);

    // The loss is a mean over tokens, so those are what workers weigh by.
    let config =
        LocalSgdConfig::new().with_workers(options.workers).with_method(SyncMethod::diloco());
    let mut strategy = config.init().counting(|batch: &Batch| batch.tokens);
    if let Some(workspace) = options.workspace.clone() {
        strategy =
            strategy.checkpointing(CheckpointConfig::new(workspace).with_every(Every::steps(10)));
    }
    let trained = strategy.launch(training, model, updater, 3e-3)?;

    if Process::current()?.rank == 0 {
        let averaged = trained.averaged.as_ref().unwrap_or(&trained.model);
        let accuracy = 100.0 * averaged.accuracy(&*test.to_device(&device))?;
        println!(
            "{:.0} tokens/s since step {}",
            trained.samples_per_second(),
            trained.resumed.step
        );
        println!(
            "test accuracy {accuracy:.2} % with the averaged weights {:016x}",
            weights_hash(averaged)
        );
    }
    Ok(())
}
