//! An ordinary Burn model: nothing here knows about workers.

use burn::{
    data::{dataloader::DataLoader, dataset::DatasetError},
    nn::{
        BatchNorm, BatchNormConfig, Linear, LinearConfig,
        conv::{Conv2d, Conv2dConfig},
        loss::CrossEntropyLossConfig,
        pool::{MaxPool2d, MaxPool2dConfig},
    },
    prelude::*,
    tensor::activation::relu,
    train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep},
};
use burn_convoy::data::{DataError, Sequence, SequenceBatch};

pub const SIDE: usize = 28;
pub const CLASSES: usize = 10;

#[derive(Clone, Debug)]
pub struct Batch {
    pub features: Tensor<2>,
    pub labels: Tensor<1, Int>,
}

impl Batch {
    pub fn new(images: Vec<Sequence>, device: &Device) -> Result<Self, DataError> {
        let batch = SequenceBatch::new(images, device);
        Ok(Self { features: batch.rows("features")? / 255.0, labels: batch.labels("label")? })
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Architecture {
    /// 784-1024-1024-10
    Mlp,
    /// Two convolutions with batch norm, then 800-128-10
    Cnn,
    /// 784-128-10
    Small,
}

impl Architecture {
    pub fn init(self, device: &Device) -> Classifier {
        let (channels, widths): (&[usize], &[usize]) = match self {
            Self::Mlp => (&[], &[SIDE * SIDE, 1024, 1024]),
            Self::Cnn => (&[1, 16, 32], &[32 * 5 * 5, 128]),
            Self::Small => (&[], &[SIDE * SIDE, 128]),
        };
        let block = |&[input, output]: &[usize; 2]| ConvBlock {
            conv: Conv2dConfig::new([input, output], [3, 3]).init(device),
            norm: BatchNormConfig::new(output).init(device),
            pool: MaxPool2dConfig::new([2, 2]).with_strides([2, 2]).init(),
        };
        let linear = |&[input, output]: &[usize; 2]| LinearConfig::new(input, output).init(device);
        Classifier {
            blocks: channels.array_windows().map(block).collect(),
            hidden: widths.array_windows().map(linear).collect(),
            output: linear(&[widths[widths.len() - 1], CLASSES]),
        }
    }
}

#[derive(Module, Debug)]
struct ConvBlock {
    conv: Conv2d,
    norm: BatchNorm,
    pool: MaxPool2d,
}

#[derive(Module, Debug)]
pub struct Classifier {
    blocks: Vec<ConvBlock>,
    hidden: Vec<Linear>,
    output: Linear,
}

impl Classifier {
    /// From rows of pixels to a score for each class.
    pub fn forward(&self, pixels: Tensor<2>) -> Tensor<2> {
        let [images, _] = pixels.dims();
        let mut maps = pixels.reshape([images, 1, SIDE, SIDE]);
        for ConvBlock { conv, norm, pool } in &self.blocks {
            maps = pool.forward(relu(norm.forward(conv.forward(maps))));
        }
        let mut features = maps.flatten(1, 3);
        for layer in &self.hidden {
            features = relu(layer.forward(features));
        }
        self.output.forward(features)
    }

    /// The share of the images that it gets right.
    pub fn accuracy(&self, images: &dyn DataLoader<Batch>) -> Result<f64, DatasetError> {
        let mut correct = 0;
        for batch in images.iter() {
            let Batch { features, labels } = batch?;
            let guesses = self.forward(features).argmax(1).flatten(0, 1);
            correct += guesses.equal(labels).int().sum().into_scalar::<i64>();
        }
        Ok(correct as f64 / images.num_items() as f64)
    }

    fn classify(&self, batch: Batch) -> ClassificationOutput {
        let scores = self.forward(batch.features);
        let loss = CrossEntropyLossConfig::new()
            .init(&scores.device())
            .forward(scores.clone(), batch.labels.clone());
        ClassificationOutput::new(loss, scores, batch.labels)
    }
}

impl TrainStep for Classifier {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = self.classify(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Classifier {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> ClassificationOutput {
        self.classify(batch)
    }
}
