//! Layers that are split by units, in a model written in Rust.

use std::path::Path;

use burn::{
    data::dataloader::DataLoader,
    nn::{
        Linear, LinearConfig,
        conv::{Conv2d, Conv2dConfig},
    },
    optim::AdamConfig,
    prelude::*,
    train::{InferenceStep, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep},
};
use burn_convoy::{
    nn::ByUnits,
    optim::{Rule, Updater, UpdaterConfig, WeightAverage},
    train::{
        CheckpointConfig, Every, LocalSgdConfig, ProgressRenderer, SyncMethod, TrainError, Trained,
    },
    weights_hash,
};
use tempfile::tempdir;

use crate::{checkpoint::rewind, support::*, training::*, transports::*};

/// By batch, by units twice on two branches, and by batch again. No size divides by 2, 3 or 4.
#[derive(Module, Debug)]
struct Hybrid {
    first: Linear,
    conv: ByUnits<Conv2d>,
    wide: ByUnits<Linear>,
    bypass: ByUnits<Linear>,
    last: Linear,
}

impl Hybrid {
    fn new(device: &Device) -> Self {
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs);
        let model = Self {
            first: linear(INPUTS, 18).init(device),
            conv: Conv2dConfig::new([2, 5], [2, 2]).init(device).into(),
            wide: linear(4, 7).init(device).into(),
            bypass: linear(INPUTS, 35).with_bias(false).init(device).into(),
            last: linear(35, 1).init(device),
        };
        with_weights(model, (0..).map(|index| 0.4 * f64::from(noise(9, index))))
    }

    fn forward(&self, Batch { inputs, targets }: Batch) -> RegressionOutput {
        let maps =
            self.conv.forward(self.first.forward(inputs.clone()).reshape([-1, 2, 3, 3])).tanh();
        let features =
            self.wide.forward(maps.flatten::<3>(2, 3)).flatten(1, 2) + self.bypass.forward(inputs);
        let output = self.last.forward(features.tanh());
        RegressionOutput::new((output.clone() - targets.clone()).square().mean(), output, targets)
    }
}

impl TrainStep for Hybrid {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, batch: Batch) -> TrainOutput<RegressionOutput> {
        let output = self.forward(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Hybrid {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, batch: Batch) -> RegressionOutput {
        self.forward(batch)
    }
}

fn together(threads: usize) -> LocalSgdConfig {
    local_sgd(threads, 1).with_method(SyncMethod::AllReduce)
}

/// The last step of each epoch has a record for only two workers.
fn launch(
    config: LocalSgdConfig,
    device: &Device,
    updater: Updater,
    workspace: &Path,
) -> Result<Trained<Hybrid>, TrainError> {
    let setup = SupervisedTraining::new(workspace, loader(38, 3), loader(5, 3))
        .renderer(Box::new(ProgressRenderer::silent()))
        .with_application_logger(None)
        .num_epochs(2);
    let checkpoints =
        CheckpointConfig::new(workspace.into()).with_every(Every::steps(3)).with_keep(9);
    config.init().checkpointing(checkpoints).launch(setup, Hybrid::new(device), updater, 0.05)
}

fn alone(workers: usize, device: &Device, mut updater: Updater) -> (Hybrid, Updater) {
    let (mut model, whole) = (Hybrid::new(device), loader(38, 3 * workers).to_device(device));
    for batch in (0..2).flat_map(|_| whole.iter()) {
        let grads = TrainStep::step(&model, batch.unwrap()).grads;
        model = updater.step(0.05, model, grads);
    }
    (model, updater)
}

#[test]
fn split_layers_have_the_gradients_of_whole_ones() {
    on_every_transport(4, |threads| {
        for device in devices() {
            // Plain SGD shows the size of every gradient.
            let updater = UpdaterConfig::new(Rule::sgd())
                .with_average(Some(WeightAverage::ema(0.7)))
                .init()
                .unwrap();
            let trained = in_shared_folder(|workspace| {
                launch(together(threads), &device, updater.clone(), workspace).unwrap()
            });
            let (expected, updater) = alone(4, &device, updater);
            assert_close(&weights(&trained.model), &weights(&expected), 1e-5);
            assert_close(
                &weights(&trained.averaged.unwrap()),
                &weights(&updater.averaged(&expected).unwrap()),
                1e-5,
            );
            assert_eq!(trained.samples_seen, 76);
        }
    });
}

#[test]
fn a_worker_holds_its_share_and_a_run_resumes_on_any_number() {
    let device = &devices()[0];
    for optimizer in [updater(Rule::adam()), AdamConfig::new().init().into()] {
        let workspace = tempdir().unwrap();
        let on = |workers| {
            launch(together(workers), device, optimizer.clone(), workspace.path()).unwrap().model
        };
        let unbroken = on(3);
        assert_close(&weights(&unbroken), &weights(&alone(3, device, optimizer.clone()).0), 1e-3);
        let share = burn_pack::Reader::from_file(
            workspace.path().join("checkpoints/step-3/worker-2.model.bpk"),
        )
        .unwrap();
        let shapes: Vec<_> = share
            .into_tensors()
            .unwrap()
            .into_iter()
            .map(|tensor| format!("{} {:?}", tensor.name, &tensor.shape[..]))
            .collect();
        assert!(
            ["conv.weight [2, 2, 2, 2]", "wide.weight [4, 3]", "last.weight [35, 1]"]
                .iter()
                .all(|shape| shapes.contains(&shape.to_string())),
            "{shapes:?}"
        );

        rewind(workspace.path(), 6);
        assert_eq!(weights_hash(&on(3)), weights_hash(&unbroken));
        for (step, workers) in [(3, 1), (6, 2), (9, 4)] {
            rewind(workspace.path(), step);
            assert_close(&weights(&on(workers)), &weights(&unbroken), 1e-3);
        }
    }
}

#[test]
fn what_cannot_be_split_is_refused() {
    let refused = |config, updater, phrases: &[&str]| {
        assert_refused(launch(config, &devices()[0], updater, tempdir().unwrap().path()), phrases)
    };
    refused(local_sgd(2, 4), updater(Rule::sgd()), &["use all-reduce"]);
    refused(together(6), updater(Rule::sgd()), &["\"conv.bias\" has 5 unit(s) for 6 workers"]);
    refused(
        together(2),
        UpdaterConfig::new(Rule::sgd()).with_clip_norm(Some(1.0)).init().unwrap(),
        &["`clip_norm`"],
    );
}
