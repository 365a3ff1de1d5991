use burn::{
    config::Config,
    module::Module,
    optim::{
        GradientsParams, ModuleOptimizer, OptimizerRecord,
        lr_scheduler::module_lr_scheduler::ModuleLearningRate,
    },
};

use super::{FusedOptimizer, Rule, UpdaterError};

/// Configuration to create an [`Updater`].
#[derive(Config, Debug)]
pub struct UpdaterConfig {
    /// The update rule, with its settings.
    pub rule: Rule,
}

impl UpdaterConfig {
    /// An optimizer for a whole model.
    ///
    /// # Errors
    /// If a setting of the rule is out of range.
    pub fn init(&self) -> Result<Updater, UpdaterError> {
        Ok(Updater { optimizer: self.build()?.into() })
    }

    /// The optimizer for single parameters, as `ModuleOptimizer::with_group` takes it.
    ///
    /// # Errors
    /// If a setting of the rule is out of range.
    pub fn build(&self) -> Result<FusedOptimizer, UpdaterError> {
        self.rule.validate()?;
        crate::params::retain_freed_memory();
        Ok(FusedOptimizer { rule: self.rule.clone() })
    }
}

/// Updates a model, one pass over memory for each parameter.
///
/// Call [`step`](Self::step) in a loop of your own, or give `updater.into()` to Burn's `Learner`.
/// A clone has its own state.
#[derive(Clone)]
pub struct Updater {
    optimizer: ModuleOptimizer,
}

impl Updater {
    /// Returns `model` with every parameter that has a gradient updated.
    #[must_use]
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
        grads: GradientsParams,
    ) -> M {
        self.optimizer.step(lr, model, grads)
    }

    /// The state of all parameters, as a Burn record.
    pub fn to_record(&self) -> OptimizerRecord {
        self.optimizer.to_record()
    }

    /// Continues from a state that [`to_record`](Self::to_record) gave.
    #[must_use]
    pub fn load_record(self, record: OptimizerRecord) -> Self {
        Self { optimizer: self.optimizer.load_record(record) }
    }
}

impl From<Updater> for ModuleOptimizer {
    fn from(updater: Updater) -> Self {
        updater.optimizer
    }
}
