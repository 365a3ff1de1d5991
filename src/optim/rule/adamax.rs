use std::sync::Arc;

use burn::config::Config;

use crate::optim::{
    Formula, Idle, UpdaterError, Value,
    error::Limit::*,
    kernel::{Kernel, compile},
};

/// The settings of [`Rule::Adamax`](super::Rule::Adamax).
#[derive(Config, Debug)]
pub struct AdamaxRule {
    /// How much of the mean gradient each step keeps.
    #[config(default = 0.9)]
    pub beta_1: f64,
    /// How much of the largest gradient each step keeps.
    #[config(default = 0.999)]
    pub beta_2: f64,
    /// Added to the size of each gradient, to keep the step finite.
    #[config(default = 1e-8)]
    pub epsilon: f64,
}

impl AdamaxRule {
    pub(super) fn check(&self) -> Result<(), UpdaterError> {
        Fraction.check("beta_1", self.beta_1)?;
        Fraction.check("beta_2", self.beta_2)?;
        Positive.check("epsilon", self.epsilon)
    }

    pub(super) fn at(&self, step: usize, rate: f64) -> Arc<dyn Kernel> {
        let Self { beta_1, beta_2, epsilon } = *self;
        compile(Adamax { beta_1, beta_2, epsilon, rate: rate / (1.0 - beta_1.powf(step as f64)) })
    }
}

/// `u ← max(β₂·u, |g| + ε); w ← w − η·m̂ / u`
#[derive(Clone, Copy)]
struct Adamax {
    beta_1: f64,
    beta_2: f64,
    epsilon: f64,
    rate: f64,
}

impl Formula<2> for Adamax {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, [mean, peak]: [V; 2]) -> (V, [V; 2]) {
        let mean = mean.blend(self.beta_1, grad.clone());
        let peak = peak.times(self.beta_2).at_least(grad.magnitude().plus(self.epsilon));
        (weight - mean.clone().times(self.rate) / peak.clone(), [mean, peak])
    }

    /// A `u` that is left to fall below `ε` is raised again before it is used.
    fn idle(self) -> Idle {
        Idle::Fading(self.beta_1 / self.beta_2)
    }
}
