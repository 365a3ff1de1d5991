use std::sync::Arc;

use burn::config::Config;

use crate::optim::{
    Formula, Idle, UpdaterError, Value,
    error::Limit::*,
    kernel::{Kernel, compile},
};

/// The settings of [`Rule::AdaDelta`](super::Rule::AdaDelta).
#[derive(Config, Debug)]
pub struct AdaDeltaRule {
    /// How much of the mean squared gradient, and of the mean squared step, each step keeps.
    #[config(default = 0.9)]
    pub rho: f64,
    /// Added to both means, under their roots. It sets the size of the first steps.
    #[config(default = 1e-6)]
    pub epsilon: f64,
}

impl AdaDeltaRule {
    pub(super) fn check(&self) -> Result<(), UpdaterError> {
        Fraction.check("rho", self.rho)?;
        Positive.check("epsilon", self.epsilon)
    }

    pub(super) fn at(&self, _step: usize, rate: f64) -> Arc<dyn Kernel> {
        compile(AdaDelta { rate, rho: self.rho, epsilon: self.epsilon })
    }
}

/// `G ← ρ·G + (1 − ρ)·g²; d = g·√((X + ε) / (G + ε)); X ← ρ·X + (1 − ρ)·d²; w ← w − η·d`
#[derive(Clone, Copy)]
struct AdaDelta {
    rate: f64,
    rho: f64,
    epsilon: f64,
}

impl Formula<2> for AdaDelta {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, [grads, steps]: [V; 2]) -> (V, [V; 2]) {
        let grads = grads.blend(self.rho, grad.clone().squared());
        let step =
            grad * (steps.clone().plus(self.epsilon) / grads.clone().plus(self.epsilon)).root();
        (weight - step.clone().times(self.rate), [grads, steps.blend(self.rho, step.squared())])
    }

    fn idle(self) -> Idle {
        Idle::Coasting(0.0)
    }
}
