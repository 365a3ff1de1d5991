use std::sync::Arc;

use burn::{config::Config, data::dataloader::DataLoader, module::Module};
use serde::{Deserialize, Serialize};

use super::{
    BatchNormError, Refitted,
    layers::{self, Layer},
    measure::{Findings, Measurement, Reading, Stop},
    probe::Probe,
};
use crate::{
    comm::{Comm, DEFAULT_DEADLINE, Failure, Team},
    data::{self, Sample},
    params::{device, replica, training_device},
};

/// Configuration of the pass that recomputes batch-norm statistics.
#[derive(Config, Debug)]
pub struct BatchNormPassConfig {
    /// The worker threads in each process. They share the data with those of the other ranks.
    #[config(default = 1)]
    pub workers: usize,
    /// One pass over the records for each layer, by default, or one for all.
    #[config(default = "Passes::LayerByLayer")]
    pub passes: Passes,
    /// The records to use, from across the data; 4,096 by default. Layer by layer, their batches are
    /// held in memory. With `usize::MAX` all are used, and read again for each layer.
    #[config(default = 4096)]
    pub max_samples: usize,
    /// Which variance a layer gets; that of all its inputs by default.
    #[config(default = "Variance::Pooled")]
    pub variance: Variance,
    /// Ends each forward pass after its layer, by unwinding. That poisons a `std` mutex which is held
    /// across it. With `panic = "abort"` passes always run to their end.
    #[config(default = true)]
    pub stop_early: bool,
    /// Shows a progress bar on a terminal.
    #[config(default = true)]
    pub progress: bool,
}

crate::settings::defaults!(BatchNormPassConfig);

/// How the layers are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Passes {
    /// Each layer is measured with those before it at their final statistics, as at inference. The
    /// result does not depend on the batch size.
    LayerByLayer,
    /// All at once, each on inputs that earlier layers normalized batch by batch, as in training.
    Single,
}

/// How batches' variances are combined. Both are biased variances, as Burn stores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Variance {
    /// The variance of all values, with the spread between batches and between workers.
    Pooled,
    /// CNTK's weighted mean of the batches' own variances, which leaves that spread out.
    BatchAverage,
}

/// What is run on which data.
struct Job<'a, M, B> {
    loader: &'a dyn DataLoader<B>,
    forward: &'a dyn Fn(&M, B),
    /// From a batch and its records to its weight.
    weigh: &'a dyn Fn(&B, usize) -> usize,
    /// Lets batches be held in memory.
    copy: Option<fn(&B) -> B>,
    /// Whether `forward` also runs a backward pass.
    has_gradients: bool,
}

impl BatchNormPassConfig {
    /// Returns a new model, with the statistics of every `BatchNorm` measured on `loader`.
    ///
    /// `forward` runs the model on a batch, with dropout off; its result is ignored. Frozen layers,
    /// weights, momentum and flags stay as they are. `model` is not changed, and a
    /// [`BlockLoader`](crate::data::BlockLoader) does not move on.
    ///
    /// Under `mpirun`, call it on every rank, with the same model. All get the same result.
    ///
    /// # Errors
    /// If there is no data, it cannot be read, a statistic is not finite, a layer cannot be
    /// measured, or `forward` panics.
    pub fn run<M: Module, B: Clone + 'static, Output>(
        &self,
        model: &M,
        loader: Arc<dyn DataLoader<B>>,
        forward: impl Fn(&M, B) -> Output + Sync,
    ) -> Result<Refitted<M>, BatchNormError> {
        self.run_workers(
            model,
            &*loader,
            &|model, batch| drop(forward(model, batch)),
            &|_, records| records,
        )
    }

    /// As [`run`](Self::run), for batches that do not weigh as their records do. For sequences of
    /// several lengths, give the positions that the layers see, padding included.
    ///
    /// # Errors
    /// As [`run`](Self::run).
    pub fn run_weighted<M: Module, B: Clone + 'static, Output>(
        &self,
        model: &M,
        loader: Arc<dyn DataLoader<B>>,
        forward: impl Fn(&M, B) -> Output + Sync,
        weight: impl Fn(&B) -> usize + Sync,
    ) -> Result<Refitted<M>, BatchNormError> {
        self.run_workers(
            model,
            &*loader,
            &|model, batch| drop(forward(model, batch)),
            &|batch, _| weight(batch),
        )
    }

    fn run_workers<M: Module, B: Clone + 'static>(
        &self,
        model: &M,
        loader: &dyn DataLoader<B>,
        forward: &(dyn Fn(&M, B) + Sync),
        weigh: &(dyn Fn(&B, usize) -> usize + Sync),
    ) -> Result<Refitted<M>, BatchNormError> {
        crate::params::retain_freed_memory();
        let team = Team::new(self.workers, DEFAULT_DEADLINE)?;
        let copy = if device(model).is_autodiff() { replica(model) } else { model.valid() };
        let (layers, is_first_rank) = (layers::read(model), team.rank() == 0);
        if !layers.iter().any(|layer| layer.training) {
            return Ok(Refitted { model: copy, layers: Vec::new(), is_first_rank });
        }
        if team.ranks() > 1 {
            team.agree("its model", crate::weights_hash(model))?;
            team.agree("its data, seed, window or batch size", data::fingerprint(loader))?;
            team.agree_on("its settings", &self.clone().with_progress(false))?;
        }
        let mut findings =
            team.run(team.local_workers().map(|_| model.valid()), |comm, model| {
                self.measure(
                    comm,
                    &model,
                    &layers,
                    Job { loader, forward, weigh, copy: Some(B::clone), has_gradients: false },
                )
            })?;
        let (statistics, layers) = findings.swap_remove(0)?;
        Ok(Refitted {
            model: layers::write(copy, |layer| Some(statistics[layer].clone())),
            layers,
            is_first_rank,
        })
    }

    fn measure<M: Module, B: 'static>(
        &self,
        comm: &Comm,
        model: &M,
        layers: &[Layer],
        Job { loader, forward, weigh, copy, has_gradients }: Job<M, B>,
    ) -> Result<Result<Findings, BatchNormError>, Failure> {
        let records = loader.num_items().min(self.max_samples);
        if records == 0 {
            return Ok(Err(BatchNormError::NoData));
        }
        let (workers, own_batches) = (comm.team.workers(), self.passes == Passes::Single);
        let deal = || {
            Sample::deal(
                loader,
                self.max_samples,
                own_batches,
                comm.team.local_workers(),
                workers,
                &training_device(model),
            )
        };
        let sample = comm.dealt(|| Ok(deal()?))?.on(&training_device(model));
        let weighed = |batch: Result<_, _>| {
            batch
                .map(|(batch, records)| (weigh(&batch, records), batch))
                .map(|(weight, batch)| (batch, weight))
        };

        let copy =
            copy.filter(|_| self.passes == Passes::LayerByLayer && self.max_samples < usize::MAX);
        let held: Vec<_> = if copy.is_some() {
            sample.batches().map(weighed).collect::<Result<_, _>>()?
        } else {
            Vec::new()
        };
        let read = |each: &mut dyn FnMut(Reading<B>) -> Result<(), Stop>| match copy {
            Some(copy) => each(&mut held.iter().map(|(batch, weight)| Ok((copy(batch), *weight)))),
            None => each(&mut sample.batches().map(weighed)),
        };
        let probe = Probe::new(model, layers, has_gradients);
        match (Measurement {
            comm,
            config: self,
            layers,
            probe,
            read: &read,
            forward,
            records: records / workers,
        })
        .run()
        {
            Ok(findings) => Ok(Ok(findings)),
            Err(Stop::Verdict(error)) => Ok(Err(error)),
            Err(Stop::Failure(failure)) => Err(failure),
        }
    }
}

/// A worker's side of a single pass over a training step, which is all that a strategy can run on
/// training data. A model whose layers cannot be measured keeps its statistics.
pub(crate) fn refit<M: Module, B: 'static, Output>(
    comm: &Comm,
    model: M,
    loader: &dyn DataLoader<B>,
    step: impl Fn(&M, B) -> Output,
) -> Result<M, Failure> {
    let layers = layers::read(&model);
    if !layers.iter().any(|layer| layer.training) {
        return Ok(model);
    }
    let config = BatchNormPassConfig::new()
        .with_passes(Passes::Single)
        .with_stop_early(false)
        .with_progress(false);
    let forward = &|model: &M, batch| drop(step(model, batch));
    let job =
        Job { loader, forward, weigh: &|_, records| records, copy: None, has_gradients: true };
    Ok(match config.measure(comm, &model, &layers, job)? {
        Ok((statistics, _)) => layers::write(model, |layer| Some(statistics[layer].clone())),
        Err(error) => {
            tracing::warn!("the averaged model keeps its averaged batch-norm statistics: {error}");
            model
        }
    })
}
