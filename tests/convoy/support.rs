//! A small model and data that do not depend on Burn's global generator, which parallel tests share.

use std::{
    env,
    ops::Range,
    path::Path,
    sync::{Arc, LazyLock},
};

use burn::{
    data::dataloader::{DataLoader, batcher::Batcher},
    module::{ModuleMapper, ModuleVisitor, Param},
    nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig},
    prelude::*,
    train::{InferenceStep, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep},
};
use burn_convoy::{
    data::{BlockLoader, BlockRandomizerConfig, ChunkSource, DataError, Extent, Records},
    open_device,
    train::ProgressRenderer,
};

pub const INPUTS: usize = 3;
/// Wide enough for a replica to pad its rows.
pub const HIDDEN: usize = 128;

/// Such as `cuda` or `wgpu`.
pub fn named_device() -> Option<String> {
    env::var("CONVOY_TEST_DEVICE").ok()
}

/// The devices that tests run on, with autodiff: the named one, or else every CPU backend that is
/// compiled in.
pub fn devices() -> Vec<Device> {
    static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| match named_device() {
        Some(name) => vec![open_device(&name).unwrap()],
        None => ["flex", "ndarray"].into_iter().flat_map(open_device).collect(),
    });
    DEVICES.iter().cloned().map(Device::autodiff).collect()
}

/// A repeatable number in -1..1.
pub fn noise(seed: usize, index: usize) -> f32 {
    let hash = xxhash_rust::xxh3::xxh3_64_with_seed(&(index as u64).to_le_bytes(), seed as u64);
    (hash >> 40) as f32 / (1 << 23) as f32 - 1.0
}

pub fn noisy<const D: usize>(seed: usize, shape: [usize; D], device: &Device) -> Tensor<D> {
    let values: Vec<_> = (0..shape.iter().product()).map(|index| noise(seed, index)).collect();
    Tensor::from_data(TensorData::new(values, shape), device)
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f64> {
    tensor.into_data().iter().collect()
}

/// All floats of a module, with its running statistics.
pub fn weights(model: &impl Module) -> Vec<f64> {
    struct Collect(Vec<f64>);
    impl ModuleVisitor for Collect {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(values(param.val()));
        }
    }
    let mut collect = Collect(Vec::new());
    model.valid().visit(&mut collect);
    collect.0
}

/// The inverse of [`weights`].
pub fn with_weights<M: Module>(model: M, weights: impl Iterator<Item = f64>) -> M {
    struct Fill<I>(I);
    impl<I: Iterator<Item = f64>> ModuleMapper for Fill<I> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|old| {
                let values = self.0.by_ref().take(old.shape().num_elements()).collect();
                Tensor::from_data(TensorData::new(values, old.shape()), &old.device())
                    .require_grad()
            })
        }
    }
    model.map(&mut Fill(weights))
}

#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let bound = tolerance * expected.abs().max(1.0);
        assert!((actual - expected).abs() <= bound, "element {index} is {actual}, not {expected}");
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, impl std::fmt::Display>, phrases: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{phrases:?} not in: {message}");
}

/// Records that are their own index.
pub struct Ids(pub usize);

impl ChunkSource for Ids {
    type Item = usize;

    fn extent(&self) -> Extent {
        Extent::Uniform { records: self.0, record_bytes: size_of::<usize>() }
    }

    fn read(&self, records: Range<usize>) -> Result<Records<usize>, DataError> {
        Ok(records.collect())
    }
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub inputs: Tensor<2>,
    pub targets: Tensor<2>,
}

pub fn input(id: usize) -> [f32; INPUTS] {
    std::array::from_fn(|channel| noise(id, channel) + channel as f32)
}

/// Makes regression batches from ids, and first shows the ids to its function.
pub struct Regression<F>(pub F);

impl<F: Fn(&[usize]) + Send + Sync> Batcher<usize, Batch> for Regression<F> {
    fn batch(&self, ids: Vec<usize>, device: &Device) -> Batch {
        self.0(&ids);
        batch(&ids, device)
    }
}

pub fn batch(ids: &[usize], device: &Device) -> Batch {
    let inputs =
        TensorData::new(ids.iter().flat_map(|&id| input(id)).collect(), [ids.len(), INPUTS]);
    let inputs = Tensor::<2>::from_data(inputs, device);
    Batch { targets: inputs.clone().sum_dim(1).sin(), inputs }
}

pub fn loader(records: usize, batch_size: usize) -> Arc<BlockLoader<Batch>> {
    watched_loader(records, batch_size, |_| ())
}

pub fn watched_loader(
    records: usize,
    batch_size: usize,
    watch: impl Fn(&[usize]) + Send + Sync + 'static,
) -> Arc<BlockLoader<Batch>> {
    let randomizer = BlockRandomizerConfig::new(7).init(Ids(records)).unwrap();
    randomizer.loader(Regression(watch), batch_size).unwrap()
}

#[derive(Module, Debug)]
pub struct Net {
    pub norm: Option<BatchNorm>,
    pub hidden: Linear,
    pub output: Linear,
    /// A constant, which Burn's visitors and mappers do not see.
    pub gain: Tensor<2>,
}

impl Net {
    pub fn new(seed: usize, device: &Device) -> Self {
        let (hidden, output) = (LinearConfig::new(INPUTS, HIDDEN), LinearConfig::new(HIDDEN, 1));
        let net = Self {
            norm: None,
            hidden: hidden.init(device),
            output: output.init(device),
            gain: Tensor::full([1, 1], 0.9, device),
        };
        with_weights(net, (0..).map(|index| 0.2 * f64::from(noise(usize::MAX - seed, index))))
    }

    /// With batch norm on the inputs, where its true statistics are easy to know.
    pub fn normalized(seed: usize, device: &Device) -> Self {
        Self { norm: Some(BatchNormConfig::new(INPUTS).init(device)), ..Self::new(seed, device) }
    }

    pub fn forward(&self, Batch { mut inputs, targets }: Batch) -> RegressionOutput {
        if let Some(norm) = &self.norm {
            inputs = norm.forward(inputs);
        }
        let output = self.output.forward(self.hidden.forward(inputs).tanh()) * self.gain.clone();
        RegressionOutput::new((output.clone() - targets.clone()).square().mean(), output, targets)
    }
}

impl TrainStep for Net {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, batch: Batch) -> TrainOutput<RegressionOutput> {
        let output = self.forward(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Net {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, batch: Batch) -> RegressionOutput {
        self.forward(batch)
    }
}

/// Burn's setup, kept quiet, with 21 validation records.
pub fn training(
    folder: impl AsRef<Path>,
    train: Arc<dyn DataLoader<Batch>>,
    epochs: usize,
) -> SupervisedTraining<Net> {
    SupervisedTraining::new(folder, train, loader(21, 4))
        .renderer(Box::new(ProgressRenderer::silent()))
        .with_application_logger(None)
        .num_epochs(epochs)
}

/// The mean and the biased variance of each column, in two passes.
pub fn column_statistics(rows: &[Vec<f64>]) -> (Vec<f64>, Vec<f64>) {
    let average =
        |of: &dyn Fn(&Vec<f64>) -> f64| rows.iter().map(of).sum::<f64>() / rows.len() as f64;
    (0..rows[0].len())
        .map(|column| {
            let mean = average(&|row| row[column]);
            (mean, average(&|row| (row[column] - mean).powi(2)))
        })
        .unzip()
}

pub fn input_statistics(ids: impl IntoIterator<Item = usize>) -> (Vec<f64>, Vec<f64>) {
    column_statistics(
        &ids.into_iter().map(|id| input(id).map(f64::from).into()).collect::<Vec<_>>(),
    )
}

#[track_caller]
pub fn assert_statistics(norm: &BatchNorm, (mean, variance): &(Vec<f64>, Vec<f64>)) {
    let norm = norm.valid();
    assert_close(&values(norm.running_mean.value()), mean, 1e-5);
    assert_close(&values(norm.running_var.value()), variance, 1e-5);
}
