//! A resumed run ends on the bits of an unbroken one.

use burn::{
    data::{dataloader::DataLoaderBuilder, dataset::InMemDataset},
    nn::{Dropout, DropoutConfig},
    optim::AdamConfig,
    prelude::*,
    tensor::DType,
    train::{
        InferenceStep, Interrupter, LearnerModel, RegressionOutput, SupervisedTraining,
        TrainOutput, TrainStep, metric::LossMetric,
    },
};
use burn_convoy::{
    data::{BatchSize, BlockRandomizerConfig, Unit},
    optim::SparseEmbedding,
    train::{Period, ProgressRenderer, SyncMethod, Topology},
};
use tempfile::tempdir;

use super::*;
use crate::{
    optim::sparse::{Scorer, skewed},
    sync::all_methods,
    training::*,
    transports::*,
};

/// Resumes from every so many of a run's checkpoints, the last first.
fn assert_resumes(run: &Run, stride: usize) {
    in_shared_folder(|workspace| {
        let unbroken = outcome(&run.launch(workspace).unwrap());
        // Rank 0 is the last to finish writing.
        on_first_rank(|| ());
        let (sparing, saved) = (Run { every: Every::default(), ..run.clone() }, steps(workspace));
        assert!(saved.len() > run.epochs, "some are in mid-epoch: {saved:?}");
        for step in saved.into_iter().rev().step_by(stride).chain([0]) {
            rewind(workspace, step);
            let resumed = sparing.launch(workspace).unwrap();
            assert_eq!(
                (resumed.resumed.step, outcome(&resumed)),
                (step, unbroken),
                "{:?}",
                run.config.method
            );
        }
    });
}

fn synchronous_methods() -> impl Iterator<Item = SyncMethod> {
    all_methods()
        .into_iter()
        .chain([Topology::sandblaster(), Topology::all_reduce()].map(SyncMethod::Servers))
}

#[test]
fn every_synchronous_method_resumes_at_every_step() {
    for method in synchronous_methods() {
        let warm_up = if let SyncMethod::Servers(_) = method { 0 } else { 2 };
        // The last of an epoch's five steps has a record for one worker only.
        assert_resumes(
            &Run::new(local_sgd(3, 2).with_method(method).with_warm_up_steps(warm_up), 49),
            1,
        );
    }
}

#[test]
fn runs_resume_on_every_transport() {
    on_every_transport(4, |threads| {
        for method in [
            SyncMethod::diloco(),
            SyncMethod::AllReduce,
            SyncMethod::Servers(Topology::sandblaster()),
        ] {
            assert_resumes(&Run::new(local_sgd(threads, 3).with_method(method), 65), 4);
        }
    });
}

#[test]
fn workers_whose_rounds_differ_pause_at_one_step() {
    // Worker 0 has three records a step and the others two, so it comes to each sync a step early.
    let uneven = || {
        BlockRandomizerConfig::new(1)
            .init(Ids(70))
            .unwrap()
            .loader(Regression(|_: &[usize]| ()), BatchSize::global(7, Unit::Sequences))
    };
    let config = local_sgd(3, 1).with_period(Period::Samples(8)).with_method(SyncMethod::diloco());
    assert_resumes(&Run { loader: Arc::new(move || uneven().unwrap()), ..Run::new(config, 0) }, 1);
}

#[test]
fn burns_own_loader_and_optimizer_resume() {
    let loader = || {
        DataLoaderBuilder::new(Regression(|_: &[usize]| ()))
            .batch_size(4)
            .shuffle(3)
            .build(InMemDataset::new((0..29).collect()))
    };
    let run = Run {
        loader: Arc::new(loader),
        updater: AdamConfig::new().init().into(),
        ..Run::new(local_sgd(2, 3), 0)
    };
    assert_resumes(&run, 1);
}

#[test]
fn more_epochs_extend_a_finished_run_and_fewer_leave_it_alone() {
    let (whole, parts, run) = (
        tempdir().unwrap(),
        tempdir().unwrap(),
        Run::new(local_sgd(2, 3).with_method(SyncMethod::diloco()), 40),
    );
    let with = |epochs, workspace: &Path| {
        outcome(&Run { epochs, every: Every::epochs(1), ..run.clone() }.launch(workspace).unwrap())
    };
    with(1, parts.path());
    let extended = with(3, parts.path());
    assert_eq!(extended, with(3, whole.path()));
    assert_eq!((with(2, parts.path()).0, steps(parts.path())), (extended.0, vec![5, 10, 15]));
}

#[test]
fn an_interrupt_saves_at_one_step_and_changes_nothing() {
    on_every_transport(2, |threads| {
        for method in [
            SyncMethod::diloco(),
            SyncMethod::AllReduce,
            SyncMethod::Servers(Topology::all_reduce()),
        ] {
            let run = Run {
                every: Every::default(),
                ..Run::new(local_sgd(threads, 4).with_method(method), 96)
            };
            let unbroken = in_shared_folder(|workspace| outcome(&run.launch(workspace).unwrap()));
            in_shared_folder(|workspace| {
                let interrupter = Interrupter::new();
                let button = interrupter.clone();
                // Only the worker that gets this record, and so only one rank, is told.
                let loader = watched_loader(96, 4, move |ids| {
                    if ids.contains(&5) {
                        button.stop(None)
                    }
                });
                let schedule = ScheduleConfig::new(0.02, Curve::Inverse { gamma: 0.1, power: 1.0 })
                    .init()
                    .unwrap();
                let strategy =
                    run.config.init().checkpointing(CheckpointConfig::new(workspace.into()));
                let setup = training(workspace, loader, 2).with_interrupter(interrupter);
                assert!(
                    strategy
                        .launch(setup, (run.model)(), run.updater.clone(), schedule)
                        .unwrap()
                        .samples_seen
                        <= 96
                );
                let resumed = run.launch(workspace).unwrap();
                assert_eq!((resumed.resumed.step > 0, outcome(&resumed)), (true, unbroken));
            });
        }
    });
}

#[test]
fn a_run_that_stopped_early_stays_stopped() {
    let workspace = tempdir().unwrap();
    let launch = || {
        let setup = training(&workspace, loader(1, 4), 50)
            .metrics((LossMetric::new(),))
            .early_stopping(stop_when_loss_stalls());
        let strategy =
            local_sgd(1, 1).init().checkpointing(CheckpointConfig::new(workspace.path().into()));
        strategy
            .launch(setup, Net::new(0, &devices()[0]), updater(Rule::sgd()), 0.0)
            .unwrap()
            .samples_seen
    };
    assert_eq!((launch(), launch()), (3, 3));
    rewind(workspace.path(), 2);
    assert_eq!(launch(), 3);
}

/// The weights after two epochs, with a checkpoint at each step.
pub(super) fn fit<M, B>(
    config: &LocalSgdConfig,
    model: M,
    loader: Arc<dyn DataLoader<B>>,
    workspace: &Path,
) -> Vec<f64>
where
    M: LearnerModel + TrainStep<Input = B> + InferenceStep<Input = B>,
    B: 'static,
{
    let setup = SupervisedTraining::new(workspace, loader.clone(), loader.slice(0, 0))
        .renderer(Box::new(ProgressRenderer::silent()))
        .with_application_logger(None)
        .num_epochs(2);
    let checkpoints =
        CheckpointConfig::new(workspace.into()).with_every(Every::steps(1)).with_keep(usize::MAX);
    weights(
        &config
            .init()
            .checkpointing(checkpoints)
            .launch(setup, model, updater(Rule::adamw()), 0.05)
            .unwrap()
            .model,
    )
}

pub(super) fn id_loader() -> Arc<dyn DataLoader<Tensor<2, Int>>> {
    BlockRandomizerConfig::new(1)
        .init(Ids(19))
        .unwrap()
        .loader_with(2, |ids, device| Ok(skewed(&ids, device)))
        .unwrap()
}

#[test]
fn sparse_tables_and_16_bit_weights_resume() {
    let (device, servers) = (&devices()[0], SyncMethod::Servers(Topology::all_reduce()));
    let sparse = |config: &LocalSgdConfig, workspace: &Path| {
        fit(config, Scorer::<SparseEmbedding>::new(DType::F32, device), id_loader(), workspace)
    };
    let half = |config: &LocalSgdConfig, workspace: &Path| {
        fit(config, Scorer::<burn::nn::Embedding>::new(DType::BF16, device), id_loader(), workspace)
    };
    type Fit<'a> = &'a dyn Fn(&LocalSgdConfig, &Path) -> Vec<f64>;
    let runs: [(Fit, _); 4] = [
        (&sparse, SyncMethod::Average),
        (&sparse, SyncMethod::diloco()),
        (&half, SyncMethod::Average),
        (&half, servers),
    ];
    for (run, method) in
        runs.into_iter().take(if device.supports_dtype(DType::BF16) { 4 } else { 2 })
    {
        let (workspace, config) = (tempdir().unwrap(), local_sgd(2, 3).with_method(method));
        let unbroken = run(&config, workspace.path());
        for step in (1..10).rev() {
            rewind(workspace.path(), step);
            assert_eq!(
                run(&config, workspace.path()),
                unbroken,
                "from step {step} of {:?}",
                config.method
            );
        }
    }
}

#[derive(Module, Debug)]
struct Noisy {
    dropout: Dropout,
    net: Net,
}

impl TrainStep for Noisy {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, Batch { inputs, targets }: Batch) -> TrainOutput<RegressionOutput> {
        let output = self.net.forward(Batch { inputs: self.dropout.forward(inputs), targets });
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Noisy {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, batch: Batch) -> RegressionOutput {
        self.net.forward(batch)
    }
}

#[test]
fn dropout_resumes_exactly_with_one_worker_in_a_process() {
    // Other tests would draw from Burn's one generator.
    if argument().is_none() {
        return drop(
            if cfg!(feature = "mpi") { mpirun(2, &[], "") } else { again(&[], "") }.unwrap(),
        );
    }
    in_shared_folder(|workspace| {
        let model = |chance| Noisy {
            dropout: DropoutConfig::new(chance).init(),
            net: Net::new(0, &devices()[0]),
        };
        let run = |chance| fit(&local_sgd(1, 2), model(chance), loader(24, 4), workspace);
        let unbroken = run(0.5);
        rewind(workspace, 2);
        assert_eq!(run(0.5), unbroken);
        rewind(workspace, 2);
        assert_ne!(run(0.0), unbroken);
    });
}
