//! Workers for a training loop of the user's own.

use burn::{module::Module, tensor::Device};

use super::TrainError;
use crate::{
    backend::gpus_led_by,
    comm::{Failure, Team, WorkerError},
    optim::Updater,
    params::{self, replica, training_device},
    sync::{LocalSgdConfig, SyncMethod, Synced, SyncedOptimizer},
};

impl LocalSgdConfig {
    /// Runs `job` on every worker, with a replica of `model` and a synced copy of `optimizer`, which
    /// may be any of Burn's. Gives what the workers of this process returned.
    ///
    /// ```
    /// # use burn::{data::dataloader::DataLoader, module::Module, optim::AdamConfig, train::TrainStep};
    /// # use burn_convoy::train::{LocalSgdConfig, SyncMethod, TrainError};
    /// # fn train<M>(model: M, loader: &dyn DataLoader<Vec<f32>>) -> Result<M, TrainError>
    /// # where M: Module + TrainStep<Input = Vec<f32>> {
    /// let config = LocalSgdConfig::new().with_workers(4).with_method(SyncMethod::diloco());
    /// let mut models = config.run(model, AdamConfig::new().init(), |mut model, optimizer| {
    ///     let share = optimizer.share(loader)?;
    ///     for _epoch in 0..10 {
    ///         for batch in share.iter() {
    ///             let batch = batch?;
    ///             let (samples, grads) = (batch.len(), model.step(batch).grads);
    ///             model = optimizer.step(1e-3, model, grads, samples)?;
    ///         }
    ///         model = optimizer.finish_epoch(model, || 1e-3)?;
    ///     }
    ///     Ok(model)
    /// })?;
    /// # Ok(models.swap_remove(0)) }
    /// ```
    ///
    /// # Errors
    /// As [`LocalSgd::launch`](super::LocalSgd::launch).
    pub fn run<M: Module, T: Send>(
        &self,
        model: M,
        optimizer: impl Into<Updater>,
        job: impl Fn(M, &mut SyncedOptimizer<M>) -> Result<T, Failure> + Sync,
    ) -> Result<Vec<T>, TrainError> {
        let updater = optimizer.into();
        let team = self.team(&updater)?;
        Ok(team.run(replicas(&team, model, &[])?, |comm, model| {
            let device = training_device(&model);
            let (model, synced) = Synced::start(
                comm,
                self,
                model,
                updater.clone(),
                |model, optimizer, lr, grads| optimizer.step(lr, model, grads),
            )?;
            let mut optimizer = SyncedOptimizer { comm, synced, device };
            let output = job(model, &mut optimizer)?;
            optimizer.synced.check_departure(comm)?;
            Ok(output)
        })?)
    }

    pub(crate) fn team(&self, updater: &Updater) -> Result<Team, TrainError> {
        self.check(updater)?;
        params::retain_freed_memory();
        let team = Team::new(self.workers, self.deadline)?;
        let settings =
            (&self.method, self.period, self.warm_up_steps, self.reset_momentum, updater.whole);
        team.agree_on("its sync method, period or whole-model settings", &settings)?;
        if let SyncMethod::Servers(topology) = &self.method {
            topology.check(team.ranks(), self.workers)?;
        }
        Ok(team)
    }
}

/// A replica for each local worker, once it is known that all ranks have such a model. The workers
/// of a host take `devices` in turn, or else its GPUs if the model is all on the first.
pub(crate) fn replicas<M: Module>(
    team: &Team,
    model: M,
    devices: &[Device],
) -> Result<Vec<M>, WorkerError> {
    let model = replica(&model);
    team.agree("its model", params::fingerprint(&model))?;
    let gpus = match &model.devices()[..] {
        [only] if devices.is_empty() && team.workers_on_host().end > 1 => gpus_led_by(only),
        _ => Vec::new(),
    };
    let devices = if gpus.is_empty() { devices } else { &gpus };
    let placed = |worker: usize| match worker.checked_rem(devices.len()) {
        Some(index) => replica(&model)
            .fork(&devices[index].clone().with_autodiff_context_from(&training_device(&model))),
        None => replica(&model),
    };
    Ok(team.workers_on_host().map(placed).collect())
}
