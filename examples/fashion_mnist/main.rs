//! Fashion-MNIST through the four parts of burn-convoy: data, update, sync and batch-norm pass.
//!
//! ```sh
//! cargo run --release --example fashion_mnist -- --help
//! ```

mod model;
mod options;

use std::{env, error::Error, fs, process::ExitCode};

use burn::{
    data::dataloader::DataLoader,
    train::{
        SupervisedTraining,
        metric::{AccuracyMetric, LossMetric},
    },
};
use burn_convoy::{
    Process,
    data::{BlockRandomizerConfig, FileSource, Window},
    norm::BatchNormPassConfig,
    open_device,
    optim::{Rule, UpdaterConfig},
    train::{CheckpointConfig, Every, LocalSgdConfig, Period, ProgressRenderer},
    weights_hash,
};
use clap::Parser;
use model::{Batch, CLASSES, SIDE};
use options::{Optimizer, Options};

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<(), Box<dyn Error>> {
    let device = open_device(&options.backend)?;
    device.seed(options.seed);
    let model = options.model.init(&device.clone().autodiff());

    // 1. Data: each epoch is a new shuffle, which the workers share between them.
    let loader = |split, order: BlockRandomizerConfig| {
        let source = FileSource::mnist(&options.data, split, &[SIDE, SIDE], CLASSES)?;
        order.init(source)?.loader_with(options.batch_size, Batch::new)
    };
    let window = Window::Bytes((options.window as usize) << 10);
    let train = loader("train", BlockRandomizerConfig::new(options.seed).with_window(window))?;
    let test = loader("t10k", BlockRandomizerConfig::unshuffled())?;

    // 2. Update: Burn's formulas, in one pass over memory.
    let (rule, usual_lr) = match options.optimizer {
        Optimizer::Adamw => (Rule::adamw(), 1e-3),
        Optimizer::Sgd => (Rule::sgd(), 0.05),
    };
    let updater = UpdaterConfig::new(rule).init()?;

    // Burn's own training setup. Of several MPI ranks, only the first writes to the workspace.
    let process = Process::current()?;
    let workspace = options
        .workspace
        .clone()
        .unwrap_or_else(|| env::temp_dir().join(format!("fashion-mnist-{:016x}", process.job)));
    if process.rank == 0 {
        fs::create_dir_all(workspace.join("train"))
            .map_err(|error| format!("cannot write to {}: {error}", workspace.display()))?;
    }
    let mut training = SupervisedTraining::new(&workspace, train.clone(), test.clone())
        .metrics((AccuracyMetric::new(), LossMetric::new()))
        .num_epochs(options.epochs);
    if !cfg!(feature = "tui") {
        training = training.renderer(Box::new(ProgressRenderer::new()));
    }

    // 3. Sync: the same call runs on threads, on MPI ranks, or on both.
    let workers = options.workers.unwrap_or(if process.ranks == 1 { 2 } else { 1 });
    let mut strategy = LocalSgdConfig::new()
        .with_workers(workers)
        .with_method(options.sync_method(workers * process.ranks))
        .with_period(Period::Steps(options.sync_every))
        .init();
    if options.workspace.is_some() || options.checkpoint_every.is_some() {
        let every = options.checkpoint_every.map_or(Every::epochs(1), Every::steps);
        strategy = strategy.checkpointing(
            CheckpointConfig::new(workspace.clone()).with_every(every).with_stop_on_signals(true),
        );
    }
    let trained = strategy.launch(training, model, updater, options.lr.unwrap_or(usual_lr))?;
    let (samples_seen, samples_per_second) = (trained.samples_seen, trained.samples_per_second());
    drop(trained.renderer);
    if trained.interrupted.is_some() {
        if process.rank == 0 {
            println!(
                "stopped early; give `--workspace {}` to go on from its checkpoint",
                workspace.display()
            );
        }
        return Ok(());
    }

    // 4. Batch-norm statistics that fit the final weights, from all workers' data.
    let pass = BatchNormPassConfig::new().with_workers(workers);
    let refitted = pass.run(&trained.model, train, |model, batch| model.forward(batch.features))?;
    let file = workspace.join("model.bpk");
    refitted.save(&file).map_err(|error| format!("cannot save {}: {error}", file.display()))?;

    if process.rank == 0 {
        if !refitted.layers.is_empty() {
            println!("{refitted}");
        }
        let model = refitted.model;
        let accuracy = model.accuracy(&*test.to_device(&device))?;
        println!("model saved to {}", file.display());
        println!("test accuracy {:.2} %, {samples_per_second:.0} samples/s", 100.0 * accuracy);
        if options.json {
            let results = serde_json::json!({
                "test_accuracy": accuracy,
                "samples_per_second": samples_per_second,
                "samples_seen": samples_seen,
            "resumed_from_step": trained.resumed.step,
                "weights_hash": format!("{:016x}", weights_hash(&model)),
            });
            println!("{results}");
        }
    }
    Ok(())
}
