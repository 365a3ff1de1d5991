//! Programs written as a Burn user would, which adopt the crate one part at a time. The `tagger`
//! example is a third.

use std::sync::Arc;

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    nn::{
        BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Embedding, EmbeddingConfig, Linear,
        LinearConfig, PaddingConfig2d,
        conv::{Conv2d, Conv2dConfig},
        loss::CrossEntropyLossConfig,
    },
    optim::AdamWConfig,
    prelude::*,
    tensor::activation::relu,
    train::{
        ClassificationOutput, InferenceStep, Learner, LearnerModel, SupervisedTraining,
        TrainOutput, TrainStep,
    },
};
use burn_convoy::{
    data::{BlockRandomizerConfig, DatasetSource},
    norm::BatchNormPassConfig,
    optim::{Rule, UpdaterConfig, WeightAverage},
    train::{LocalSgdConfig, ProgressRenderer, SyncMethod},
};
use tempfile::{TempDir, tempdir};

use crate::support::{assert_close, assert_refused, devices, noise, values, weights, with_weights};

macro_rules! classifier {
    ($model:ty, $input:ty) => {
        impl InferenceStep for $model {
            type Input = ($input, Tensor<1, Int>);
            type Output = ClassificationOutput;

            fn step(&self, (input, labels): Self::Input) -> ClassificationOutput {
                let scores = self.forward(input);
                let loss = CrossEntropyLossConfig::new().init(&scores.device());
                ClassificationOutput::new(
                    loss.forward(scores.clone(), labels.clone()),
                    scores,
                    labels,
                )
            }
        }

        impl TrainStep for $model {
            type Input = ($input, Tensor<1, Int>);
            type Output = ClassificationOutput;

            fn step(&self, batch: Self::Input) -> TrainOutput<ClassificationOutput> {
                let output = InferenceStep::step(self, batch);
                TrainOutput::new(self, output.loss.backward(), output)
            }
        }
    };
}

type Loader<M> = Arc<dyn DataLoader<<M as TrainStep>::Input>>;

fn training<M>(folder: &TempDir, loader: Loader<M>) -> SupervisedTraining<M>
where
    M: LearnerModel + InferenceStep<Input = <M as TrainStep>::Input>,
{
    let quiet = Box::new(ProgressRenderer::silent());
    SupervisedTraining::new(folder, loader.clone(), loader.slice(0, 4))
        .renderer(quiet)
        .with_application_logger(None)
}

fn seeded<M: Module>(model: M) -> M {
    with_weights(model, (0..).map(|index| 0.4 * f64::from(noise(5, index))))
}

#[derive(Module, Debug)]
struct ResNet {
    stem: Conv2d,
    blocks: Vec<(Conv2d, BatchNorm)>,
    dropout: Dropout,
    head: Linear,
}

impl ResNet {
    fn new(device: &Device) -> Self {
        let conv = |inputs| {
            seeded(
                Conv2dConfig::new([inputs, 4], [3, 3])
                    .with_padding(PaddingConfig2d::Same)
                    .init(device),
            )
        };
        Self {
            stem: conv(1),
            blocks: (0..2).map(|_| (conv(4), BatchNormConfig::new(4).init(device))).collect(),
            dropout: DropoutConfig::new(0.1).init(),
            head: seeded(LinearConfig::new(4, 2).init(device)),
        }
    }

    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let block = |input: Tensor<4>, (conv, norm): &(Conv2d, BatchNorm)| {
            input.clone() + self.dropout.forward(relu(norm.forward(conv.forward(input))))
        };
        let features = self.blocks.iter().fold(self.stem.forward(images), block);
        self.head.forward(features.mean_dims(&[2, 3]).flatten(1, 3))
    }
}

classifier!(ResNet, Tensor<4>);

/// Noisy stripes, which run down or across.
struct Stripes;

impl Batcher<usize, (Tensor<4>, Tensor<1, Int>)> for Stripes {
    fn batch(&self, ids: Vec<usize>, device: &Device) -> (Tensor<4>, Tensor<1, Int>) {
        let pixel = |id: usize, at: usize| ([at, at / 4][id % 2] % 2) as f32 + 0.2 * noise(id, at);
        let pixels = ids.iter().flat_map(|&id| (0..16).map(move |at| pixel(id, at)));
        let labels: Vec<_> = ids.iter().map(|id| (id % 2) as i32).collect();
        (
            Tensor::from_data(TensorData::new(pixels.collect(), [ids.len(), 1, 4, 4]), device),
            Tensor::from_data(&labels[..], device),
        )
    }
}

#[test]
fn a_residual_cnn_with_dropout_learns_through_all_four_parts() {
    let (folder, device) = (tempdir().unwrap(), &devices()[0]);
    let source = DatasetSource::new(InMemDataset::new((0..128).collect()), size_of::<usize>());
    let loader = BlockRandomizerConfig::new(0).init(source).unwrap().loader(Stripes, 8).unwrap();
    let updater = UpdaterConfig::new(Rule::adamw())
        .with_average(Some(WeightAverage::ema(0.9)))
        .init()
        .unwrap();
    let setup = training(&folder, loader.clone()).num_epochs(5);
    let trained = LocalSgdConfig::new()
        .with_workers(2)
        .launch(setup, ResNet::new(device), updater, 0.03)
        .unwrap();
    let refitted = BatchNormPassConfig::new()
        .run(&trained.model, loader, |model, batch| model.forward(batch.0))
        .unwrap();

    let (images, labels) = Stripes.batch((1000..1040).collect(), &device.clone().inner());
    for model in [refitted.model, trained.averaged.unwrap()] {
        let scores = model.forward(images.clone());
        assert_eq!(values(scores.clone()), values(model.forward(images.clone())), "dropout is off");
        assert_eq!(values(scores.argmax(1).float()), values(labels.clone().float()));
    }
}

/// Its embedding is also its output layer.
#[derive(Module, Debug)]
struct Predictor {
    tokens: Embedding,
    backbone: Linear,
    adapter: Linear,
}

impl Predictor {
    fn new(device: &Device) -> Self {
        let linear = || LinearConfig::new(6, 6).init(device);
        let model = seeded(Self {
            tokens: EmbeddingConfig::new(9, 6).init(device),
            backbone: linear(),
            adapter: linear(),
        });
        Self { backbone: model.backbone.no_grad(), ..model }
    }

    fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<2> {
        let hidden = self.backbone.forward(self.tokens.forward(tokens).flatten(1, 2)).tanh();
        self.adapter.forward(hidden).matmul(self.tokens.weight.val().transpose())
    }
}

classifier!(Predictor, Tensor<2, Int>);

struct Successors;

impl Batcher<usize, (Tensor<2, Int>, Tensor<1, Int>)> for Successors {
    fn batch(&self, ids: Vec<usize>, device: &Device) -> (Tensor<2, Int>, Tensor<1, Int>) {
        let tokens = |shift| {
            Tensor::<1, Int>::from_data(
                &ids.iter().map(|id| ((id + shift) % 9) as i32).collect::<Vec<_>>()[..],
                device,
            )
        };
        (tokens(0).unsqueeze_dim(1), tokens(1))
    }
}

#[test]
fn tied_weights_a_frozen_backbone_and_accumulation_train_as_under_burn() {
    let (folder, device) = (tempdir().unwrap(), &devices()[0]);
    let ours = |size| {
        let source = DatasetSource::new(InMemDataset::new((0..48).collect()), size_of::<usize>());
        BlockRandomizerConfig::unshuffled().init(source).unwrap().loader(Successors, size).unwrap()
    };
    let burns = DataLoaderBuilder::new(Successors)
        .batch_size(4)
        .build(InMemDataset::new((0..48).collect()));
    let learner = Learner::new(Predictor::new(device), AdamWConfig::new().init(), 0.02);
    let expected =
        training(&folder, burns).num_epochs(2).grads_accumulation(3).launch(learner).model;
    assert_eq!(weights(&expected.backbone), weights(&Predictor::new(device).backbone));

    let updater = || UpdaterConfig::new(Rule::adamw()).init().unwrap();
    let setup = training(&folder, ours(4)).num_epochs(2).grads_accumulation(3);
    let alone = setup.launch(updater().learner(Predictor::new(device), 0.02)).model.into_inner();
    assert_close(&weights(&alone), &weights(&expected), 1e-4);

    let setup = training(&folder, ours(2)).num_epochs(2).grads_accumulation(3);
    let config = LocalSgdConfig::new().with_workers(2).with_method(SyncMethod::AllReduce);
    let together = config.launch(setup, Predictor::new(device), updater(), 0.02).unwrap().model;
    assert_close(&weights(&together), &weights(&expected), 1e-4);
}

#[test]
fn a_weight_that_is_tied_by_a_clone_is_refused() {
    let model = Predictor::new(&devices()[0]);
    let model = Predictor { backbone: model.adapter.clone(), ..model };
    let updater = UpdaterConfig::new(Rule::adamw()).init().unwrap();
    assert_refused(
        LocalSgdConfig::new().run(model, updater, |_, _| Ok(())),
        &["backbone.weight", "adapter.weight", "use it twice"],
    );
}
