use std::sync::Arc;

use burn::{
    data::dataloader::DataLoader,
    module::Module,
    optim::{GradientsParams, lr_scheduler::module_lr_scheduler::ModuleLearningRate},
    tensor::Device,
};

use super::{SyncStatistics, Synced};
use crate::{
    comm::{Comm, Failure, WorkerError},
    data,
    optim::Updater,
};

/// One worker's optimizer in a loop of your own, which keeps its replica in sync with the others.
/// See [`LocalSgdConfig::run`](super::LocalSgdConfig::run).
///
/// Every worker must call [`finish_epoch`](Self::finish_epoch) equally often, however many steps it
/// takes in between. Change or freeze parameters only between epochs, and on all workers alike.
pub struct SyncedOptimizer<'a, M> {
    pub(crate) comm: &'a Comm<'a>,
    pub(crate) synced: Synced<M>,
    pub(crate) device: Device,
}

impl<M: Module> SyncedOptimizer<'_, M> {
    /// This worker's index over all ranks.
    pub fn worker(&self) -> usize {
        self.comm.worker()
    }

    /// The number of workers on all ranks. On a rank that only holds servers, [`worker`](Self::worker)
    /// is beyond it, and shares are empty.
    pub fn workers(&self) -> usize {
        self.synced.trainers
    }

    /// The replica's device. On a host with several GPUs it is not the same for all workers.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// This worker's share of a loader that all workers have, on the replica's device. Every
    /// worker must call it.
    ///
    /// # Errors
    /// If it is a `BlockLoader` that cannot be shared among so many.
    pub fn share<B: 'static>(
        &self,
        loader: &dyn DataLoader<B>,
    ) -> Result<Arc<dyn DataLoader<B>>, Failure> {
        // Burn's loaders seed each slice from the one before, so threads must not race for them.
        let share = self.comm.dealt(|| {
            Ok(data::shares(loader, self.comm.team.local_workers(), self.workers(), &self.device)?)
        })?;
        Ok(share.to_device(&self.device))
    }

    /// Updates the replica, and syncs if that is due. `samples` is what the loss is a mean over,
    /// such as records or tokens.
    ///
    /// # Errors
    /// If a value is not finite, or another worker has failed, left or stalled. Return the error.
    pub fn step(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
        grads: GradientsParams,
        samples: usize,
    ) -> Result<M, WorkerError> {
        self.synced.step(self.comm, lr.into(), model, grads, samples)
    }

    /// Attends the others' syncs until all have finished the epoch. All get the same weights.
    ///
    /// `next_lr` is called for each step that this worker has taken fewer than the busiest. That
    /// keeps a schedule in line, and gives all-reduce the rate of those steps.
    ///
    /// # Errors
    /// As [`step`](Self::step).
    pub fn finish_epoch<R: Into<ModuleLearningRate>>(
        &mut self,
        model: M,
        mut next_lr: impl FnMut() -> R,
    ) -> Result<M, WorkerError> {
        Ok(self.synced.rest(self.comm, model, u64::MAX, true, || next_lr().into())?.0)
    }

    /// The sum of a figure over all workers, for a validation or a decision that all share. Every
    /// worker must call it, between epochs.
    ///
    /// # Errors
    /// If another worker has failed, left or stalled.
    pub fn sum(&self, value: f64) -> Result<f64, WorkerError> {
        Ok(self.comm.all_gather(&[value.to_bits()])?.iter().copied().map(f64::from_bits).sum())
    }

    /// The mean of the workers' [weight averages](Updater::averaged). Every worker must call it,
    /// between epochs.
    ///
    /// # Errors
    /// As [`step`](Self::step).
    pub fn averaged(&self, model: &M) -> Result<Option<M>, WorkerError> {
        self.synced.averaged(self.comm, model, self.statistics().own_samples)
    }

    /// The optimizer inside.
    pub fn inner(&self) -> &Updater {
        self.synced.updater()
    }

    /// The statistics from the start to the last sync.
    pub fn statistics(&self) -> SyncStatistics {
        self.synced.statistics()
    }
}
