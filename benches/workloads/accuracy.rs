//! One training run of `benches/accuracy`, for settings that the example has no flags for.

use std::{error::Error, path::Path};

use burn::{config::Config, prelude::*};
use burn_convoy::{
    data::{BlockRandomizerConfig, FileSource},
    norm::{BatchNormPassConfig, Passes},
    optim::{Rule, UpdaterConfig, WeightAverage},
    train::*,
};

use crate::model::{Architecture, Batch, CLASSES, Classifier, SIDE};

#[derive(Config, Debug)]
struct Run {
    is_cnn: bool,
    is_adamw: bool,
    method: String,
    /// In place of the preset's.
    momentum: Option<f64>,
    workers: usize,
    period: usize,
    batch_size: usize,
    epochs: usize,
    seed: u64,
}

/// Test accuracies in percent. For the `cnn`: after training, a single pass, and layer by layer,
/// and the same three for the sliding average of the weights.
pub fn percentages(run: &str, data: &Path) -> Result<Vec<f64>, Box<dyn Error>> {
    let run: Run = serde_json::from_str(run)?;
    let method = match (run.method.as_str(), run.momentum) {
        ("average", _) => SyncMethod::Average,
        ("block momentum", momentum) => {
            SyncMethod::BlockMomentum(BlockMomentumConfig::new().with_momentum(momentum))
        }
        ("diloco", None) => SyncMethod::diloco(),
        ("diloco", Some(momentum)) => SyncMethod::DiLoCo { rate: 0.7, momentum },
        ("elastic", pull) => {
            pull.map_or(SyncMethod::elastic(), |pull| SyncMethod::Elastic { pull })
        }
        (other, _) => return Err(format!("unknown method {other}").into()),
    };
    let loader = |split, order: BlockRandomizerConfig, batch_size: usize| {
        order
            .init(FileSource::mnist(data, split, &[SIDE, SIDE], CLASSES)?)?
            .loader_with(batch_size, Batch::new)
    };
    let (train, test) = (
        loader("train", BlockRandomizerConfig::new(run.seed), run.batch_size)?,
        loader("t10k", BlockRandomizerConfig::unshuffled(), 500)?,
    );
    let device = Device::flex().autodiff();
    device.seed(run.seed);
    let model = if run.is_cnn { Architecture::Cnn } else { Architecture::Small }.init(&device);
    let (rule, lr) = if run.is_adamw { (Rule::adamw(), 1e-3) } else { (Rule::sgd(), 0.05) };
    let updater = UpdaterConfig::new(rule)
        .with_average(run.is_cnn.then_some(WeightAverage::window(0.5)))
        .init()?;

    let config = LocalSgdConfig::new()
        .with_workers(run.workers)
        .with_method(method)
        .with_period(Period::Steps(run.period));
    let mut ends = config.run(model, updater, |mut model, optimizer| {
        let share = optimizer.share(&*train)?;
        for _ in 0..run.epochs {
            for batch in share.iter() {
                let batch = batch?;
                let (samples, grads) =
                    (batch.labels.dims()[0], burn::train::TrainStep::step(&model, batch).grads);
                model = optimizer.step(lr, model, grads, samples)?;
            }
            model = optimizer.finish_epoch(model, || lr)?;
        }
        Ok([optimizer.averaged(&model)?, Some(model.valid())])
    })?;

    let mut figures = Vec::new();
    for model in ends.swap_remove(0).into_iter().rev().flatten() {
        figures.push(100.0 * model.accuracy(&*test)?);
        for passes in [Passes::Single, Passes::LayerByLayer].into_iter().filter(|_| run.is_cnn) {
            let refitted = BatchNormPassConfig::new().with_passes(passes).run(
                &model,
                train.clone(),
                |model: &Classifier, batch| model.forward(batch.features),
            )?;
            figures.push(100.0 * refitted.model.accuracy(&*test)?);
        }
    }
    Ok(figures)
}
