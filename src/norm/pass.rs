use std::sync::Arc;

use burn::{config::Config, data::dataloader::DataLoader, module::Module};

use super::{
    layers::{self, Layer, Statistics},
    moments::Moments,
    probe::Probe,
};
use crate::{
    comm::{Comm, Failure, Team, WorkerError},
    data::{Batches, DataError, whole_shares},
    params::{device, replica, training_device},
};

/// Configuration of the pass that recomputes batch-norm statistics.
#[derive(Config, Debug)]
pub struct BatchNormPassConfig {
    /// The worker threads in each process. They share the data with those of the other ranks.
    #[config(default = 1)]
    pub workers: usize,
}

/// Why batch-norm statistics could not be recomputed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BatchNormError {
    /// The loader is empty.
    #[error("there is no data to compute batch-norm statistics from")]
    NoData,
    /// The forward function ran no layer in training mode.
    #[error(
        "the forward function reached no batch-norm layer: call the model and batch that it is given"
    )]
    NotReached,
    /// The data or the weights hold a NaN or an infinity.
    #[error("the statistics of batch-norm layer `{layer}` are not finite")]
    NotFinite {
        /// The path of the layer in the model.
        layer: String,
    },
    /// The loader could not be shared out.
    #[error(transparent)]
    Data(#[from] DataError),
    /// A worker could not start, or failed.
    #[error(transparent)]
    Worker(#[from] WorkerError),
}

impl BatchNormPassConfig {
    /// Returns `model` with the statistics of every `BatchNorm` measured over all of `loader`.
    ///
    /// `forward` runs the model on a batch, with dropout off; its result is ignored. Frozen layers
    /// and all weights stay as they are. `model` is not changed, and a
    /// [`BlockLoader`](crate::data::BlockLoader) does not move on.
    ///
    /// Under `mpirun`, call it on every rank, with the same model. All get the same result.
    ///
    /// # Errors
    /// If there is no data, it cannot be read, a statistic is not finite, or `forward` panics.
    pub fn run<M: Module, B: Clone + 'static, Output>(
        &self,
        model: &M,
        loader: Arc<dyn DataLoader<B>>,
        forward: impl Fn(&M, B) -> Output + Sync,
    ) -> Result<M, BatchNormError> {
        let team = Team::new(self.workers)?;

        let copy = if device(model).is_autodiff() { replica(model) } else { model.valid() };
        let layers = layers::read(model);
        if !layers.iter().any(|layer| layer.training) {
            return Ok(copy);
        }
        team.agree("its model", crate::weights_hash(model))?;
        team.agree("its data, seed, window or batch size", crate::data::fingerprint(&*loader))?;
        if loader.num_items() == 0 {
            return Err(BatchNormError::NoData);
        }

        let shares =
            whole_shares(&*loader, team.local_workers(), team.workers(), &training_device(model))?;
        let inputs: Vec<_> =
            shares.into_iter().map(|share| (Probe::new(model, &layers), share)).collect();
        let mut results = team
            .run(inputs, |comm, (probe, share)| measure(comm, probe, &*share, &layers, &forward))?;
        let statistics = results.swap_remove(0);

        if statistics.iter().all(Option::is_none) {
            return Err(BatchNormError::NotReached);
        }
        for (layer, statistics) in layers.iter().zip(&statistics) {
            let mut values =
                statistics.iter().flat_map(|found| found.mean.iter().chain(&found.variance));
            if !values.all(|value| value.is_finite()) {
                return Err(BatchNormError::NotFinite { layer: layer.path.clone() });
            }
        }
        Ok(layers::write(copy, &statistics))
    }
}

/// Measures one worker's share, and pools it with all the others.
fn measure<M: Module, B: Clone, Output>(
    comm: &Comm,
    mut probe: Probe<M>,
    share: &dyn DataLoader<B>,
    layers: &[Layer],
    forward: impl Fn(&M, B) -> Output,
) -> Result<Vec<Option<Statistics>>, Failure> {
    let channels = |layer: &Layer| layer.statistics.mean.len();
    let mut moments: Vec<_> = layers.iter().map(|layer| Moments::new(channels(layer))).collect();
    for batch in Batches::new(share) {
        comm.check()?;
        let (batch, records) = batch?;
        let measured = probe.measure(|model| drop(forward(model, batch.clone())));
        for (moments, statistics) in moments.iter_mut().zip(measured) {
            if let Some(statistics) = statistics {
                moments.add(records as f64, &statistics);
            }
        }
    }
    let pool = |(layer, mine): (&Layer, Moments)| {
        Ok(Moments::from_words(channels(layer), &comm.all_gather(&mine.to_words())?).finish())
    };
    layers.iter().zip(moments).map(pool).collect()
}
