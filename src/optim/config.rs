use burn::config::Config;
use serde::{Deserialize, Serialize};

use super::{
    FusedOptimizer, Rule, Updater, UpdaterError, WeightAverage, WholeModel,
    error::Limit::{NotNegative, Positive},
};
use crate::settings::Defaults;

/// Configuration to create an [`Updater`].
///
/// A step applies, in this order: clipping by norm and by value, `l2`, `decoupled_decay`, the rule,
/// `l1`, and the average.
#[derive(Config, Debug)]
pub struct UpdaterConfig {
    /// The update rule, with its settings.
    pub rule: Rule,
    /// Scales all gradients of the model down to this L2 norm, if theirs is larger.
    pub clip_norm: Option<f64>,
    /// The greatest value of a gradient's element.
    pub clip_value: Option<f64>,
    /// The least value of a gradient's element; minus `clip_value` by default.
    pub clip_below: Option<f64>,
    /// This much of each weight is added to its gradient, as by Burn's `WeightDecayConfig`.
    #[config(default = 0.0)]
    pub l2: f64,
    /// This much of each weight, times the learning rate, is taken off it. It adds to AdamW's own.
    #[config(default = 0.0)]
    pub decoupled_decay: f64,
    /// Each weight moves this far towards zero, times the learning rate, and stops there.
    #[config(default = 0.0)]
    pub l1: f64,
    /// The average of the weights over time that [`Updater::averaged`] returns.
    pub average: Option<WeightAverage>,
    /// What happens to the rows of a [`SparseEmbedding`](super::SparseEmbedding) that a step does not touch.
    #[config(default = "IdleRows::Exact")]
    pub idle_rows: IdleRows,
}

/// What happens to the rows of a sparse table that have no gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum IdleRows {
    /// They are caught up before they are read, so the result is that of dense training.
    Exact,
    /// They keep their weights and state, with no momentum or decay, as in PyTorch's `SparseAdam`.
    Lazy,
}

impl Defaults for UpdaterConfig {
    fn defaults() -> Self {
        Self::new(Rule::adamw())
    }
}

impl UpdaterConfig {
    /// An optimizer for a whole model.
    ///
    /// # Errors
    /// If a setting is out of range.
    pub fn init(&self) -> Result<Updater, UpdaterError> {
        let whole = WholeModel { clip_norm: self.clip_norm, average: self.average };
        Ok(Updater { optimizer: self.checked()?.into(), whole, configs: vec![self.clone()] })
    }

    /// The optimizer for single parameters, as Burn's `ModuleOptimizer::with_group` takes it.
    ///
    /// # Errors
    /// If a setting is out of range, or `clip_norm` or `average` is set.
    pub fn build(&self) -> Result<FusedOptimizer, UpdaterError> {
        WholeModel { clip_norm: self.clip_norm, average: self.average }.check_unused()?;
        self.checked()
    }

    fn checked(&self) -> Result<FusedOptimizer, UpdaterError> {
        self.rule.check()?;
        self.average.map_or(Ok(()), WeightAverage::check)?;
        Positive.check("clip_norm", self.clip_norm.unwrap_or(1.0))?;
        Positive.check("clip_value", self.clip_value.unwrap_or(1.0))?;
        NotNegative.check("minus clip_below", -self.clip_below.unwrap_or(0.0))?;
        NotNegative.check("l2", self.l2)?;
        NotNegative.check("decoupled_decay", self.decoupled_decay)?;
        NotNegative.check("l1", self.l1)?;
        crate::params::retain_freed_memory();
        Ok(FusedOptimizer { config: self.clone(), slots: self.rule.at(1, 0.0).slots() })
    }

    pub(crate) fn with_decay_times(&self, factor: f64) -> Self {
        let mut config = self.clone();
        [&mut config.l1, &mut config.l2, &mut config.decoupled_decay]
            .into_iter()
            .for_each(|decay| *decay *= factor);
        if let Rule::AdamW(rule) = &mut config.rule {
            rule.weight_decay *= factor as f32;
        }
        config
    }

    pub(super) fn total_decoupled_decay(&self) -> f64 {
        self.decoupled_decay
            + if let Rule::AdamW(rule) = &self.rule { rule.weight_decay.into() } else { 0.0 }
    }
}
