//! The batch-norm pass, over the first images of Fashion-MNIST in batches of 64.

use std::{error::Error, hint::black_box, path::Path, sync::Arc, time::Instant};

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderBuilder},
        dataset::InMemDataset,
    },
    nn::{
        BatchNorm, BatchNormConfig, PaddingConfig2d,
        conv::{Conv2d, Conv2dConfig},
    },
    prelude::*,
    tensor::activation::relu,
};
use burn_convoy::{
    data::{BlockRandomizerConfig, ChunkSource, EpochSize, FileSource, Window},
    norm::{BatchNormPassConfig, Passes},
};

use crate::{
    Outcome, median,
    model::{Architecture, Batch, CLASSES, Classifier, SIDE},
    train::Images,
};

const LAYERS: usize = 20;
const CHANNELS: usize = 16;

fn loader(images: usize, data: &Path) -> Result<Arc<dyn DataLoader<Batch>>, Box<dyn Error>> {
    let records = FileSource::mnist(data, "train", &[SIDE, SIDE], CLASSES)?.read(0..images)?;
    Ok(DataLoaderBuilder::new(Images)
        .batch_size(64)
        .build(InMemDataset::new(records.iter().flatten().cloned().collect())))
}

fn median_of_three(work: impl Fn() -> Result<(), Box<dyn Error>>) -> Outcome {
    let time = |_| {
        let start = Instant::now();
        work().map(|()| start.elapsed().as_secs_f64() * 1e3)
    };
    Ok(median((0..3).map(time).collect::<Result<_, _>>()?))
}

/// The `cnn` on 12,800 images. Stock Burn runs its forward pass in training mode, on all
/// cores, and without the graph that it would otherwise pile up.
pub fn single_pass_milliseconds(contestant: &str, data: &Path) -> Outcome {
    let device = Device::flex().autodiff();
    let (model, loader) =
        (Architecture::Cnn.init(&device).valid().train().no_grad(), loader(12_800, data)?);
    let forward = |model: &Classifier, batch: Batch| drop(black_box(model.forward(batch.features)));
    if contestant == "burn" {
        let batches = loader.to_device(&device).iter().collect::<Result<Vec<_>, _>>()?;
        return median_of_three(|| {
            batches.iter().for_each(|batch| forward(&model, batch.clone()));
            Ok(())
        });
    }
    let pass = BatchNormPassConfig::new()
        .with_workers(2)
        .with_passes(Passes::Single)
        .with_max_samples(usize::MAX);
    median_of_three(|| Ok(pass.run(&model, loader.clone(), forward).map(drop)?))
}

fn residual(layers: &[(Conv2d, BatchNorm)], batch: Batch) -> Tensor<4> {
    let mut maps =
        batch.features.reshape([-1, 1, SIDE as i32, SIDE as i32]).repeat_dim(1, CHANNELS);
    for [first, second] in layers.as_chunks().0 {
        let inner = relu(first.1.forward(first.0.forward(maps.clone())));
        maps = relu(maps + second.1.forward(second.0.forward(inner)));
    }
    maps
}

/// A residual net on 512 images, on one worker with all cores, against 20 inference passes.
pub fn layers_milliseconds(contestant: &str, data: &Path) -> Outcome {
    let device = Device::flex();
    let conv = Conv2dConfig::new([CHANNELS; 2], [3, 3]).with_padding(PaddingConfig2d::Same);
    let model = (0..LAYERS)
        .map(|_| (conv.init(&device), BatchNormConfig::new(CHANNELS).init(&device)))
        .collect::<Vec<_>>()
        .valid();
    let loader = loader(512, data)?;
    // It has the allocator settings of the pass, so that only the work differs.
    burn_convoy::optim::UpdaterConfig::new(burn_convoy::optim::Rule::sgd()).init()?;
    let start = Instant::now();
    if contestant == "inference" {
        let batches = loader.iter().collect::<Result<Vec<_>, _>>()?;
        // Inside the pool, as a worker is, where Burn's kernels hand out work faster.
        rayon::scope(move |_| {
            (0..LAYERS)
                .flat_map(|_| &batches)
                .for_each(|batch| drop(black_box(residual(&model, batch.clone()))))
        });
    } else {
        BatchNormPassConfig::new()
            .with_progress(false)
            .run(&model, loader, |model, batch| residual(model, batch))?;
    }
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// The peak of a layer-by-layer pass of the `cnn` over so many images, which are read as they are needed.
pub fn peak_megabytes(contestant: &str, data: &Path) -> Outcome {
    let images = if contestant == "convoy 10x" { 60_000 } else { 6000 };
    let order = BlockRandomizerConfig::new(0)
        .with_window(Window::Bytes(1 << 20))
        .with_epoch_size(EpochSize::Samples(images));
    let loader =
        order.init(FileSource::mnist(data, "train", &[SIDE, SIDE], CLASSES)?)?.loader(Images, 8)?;
    let pass = BatchNormPassConfig::new().with_workers(2).with_max_samples(usize::MAX);
    pass.run(&Architecture::Cnn.init(&Device::flex()), loader, |model, batch| {
        model.forward(batch.features)
    })?;
    crate::peak_megabytes()
}
