use std::sync::Arc;

use burn::config::Config;

use crate::optim::{
    Formula, Idle, UpdaterError, Value,
    error::Limit::*,
    kernel::{Kernel, compile},
};

/// The settings of [`Rule::AdaGrad`](super::Rule::AdaGrad).
#[derive(Config, Debug)]
pub struct AdaGradRule {
    /// The rate of step `t` is divided by `1 + (t − 1)·lr_decay`.
    #[config(default = 0.0)]
    pub lr_decay: f64,
    /// Added to the root of the summed squares, to keep the step finite.
    #[config(default = 1e-5)]
    pub epsilon: f32,
}

impl AdaGradRule {
    pub(super) fn check(&self) -> Result<(), UpdaterError> {
        NotNegative.check("lr_decay", self.lr_decay)?;
        Positive.check("epsilon", self.epsilon)
    }

    pub(super) fn at(&self, step: usize, rate: f64) -> Arc<dyn Kernel> {
        compile(AdaGrad {
            rate: rate / (1.0 + (step - 1) as f64 * self.lr_decay),
            epsilon: self.epsilon.into(),
        })
    }
}

/// `G ← G + g²; w ← w − η·g / (√G + ε)`
#[derive(Clone, Copy)]
struct AdaGrad {
    rate: f64,
    epsilon: f64,
}

impl Formula<1> for AdaGrad {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, [sum]: [V; 1]) -> (V, [V; 1]) {
        let sum = sum + grad.clone().squared();
        (weight - (grad / sum.clone().root().plus(self.epsilon)).times(self.rate), [sum])
    }

    fn idle(self) -> Idle {
        Idle::Coasting(0.0)
    }
}

/// The settings of [`Rule::DecayedAdaGrad`](super::Rule::DecayedAdaGrad).
#[derive(Config, Debug)]
pub struct DecayedAdaGradRule {
    /// How much of the mean squared gradient each step keeps. The first step sets it.
    #[config(default = 0.95)]
    pub rho: f64,
    /// Added to the mean squared gradient, under the root.
    #[config(default = 1e-6)]
    pub epsilon: f64,
    /// How much of the last step each step repeats.
    #[config(default = 0.0)]
    pub momentum: f64,
    /// Like the updater's `l2`, but left out of the mean squared gradient.
    #[config(default = 0.0)]
    pub weight_decay: f64,
}

impl DecayedAdaGradRule {
    pub(super) fn check(&self) -> Result<(), UpdaterError> {
        Fraction.check("rho", self.rho)?;
        Positive.check("epsilon", self.epsilon)?;
        Fraction.check("momentum", self.momentum)?;
        NotNegative.check("weight_decay", self.weight_decay)
    }

    pub(super) fn at(&self, step: usize, rate: f64) -> Arc<dyn Kernel> {
        let Self { rho, epsilon, momentum, weight_decay } = *self;
        let formula = Decayed {
            rate,
            keep: if step == 1 { 0.0 } else { rho },
            epsilon,
            momentum,
            weight_decay,
        };
        if momentum > 0.0 { compile::<_, 2>(formula) } else { compile::<_, 1>(formula) }
    }
}

/// `G ← ρ·G + (1 − ρ)·g²; m ← μ·m + η·(g + λ·w) / √(G + ε); w ← w − m`
#[derive(Clone, Copy)]
struct Decayed {
    rate: f64,
    keep: f64,
    epsilon: f64,
    momentum: f64,
    weight_decay: f64,
}

/// The state is `m`, if there is momentum, and `G`.
impl<const N: usize> Formula<N> for Decayed {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, mut state: [V; N]) -> (V, [V; N]) {
        state[N - 1] = state[N - 1].clone().blend(self.keep, grad.clone().squared());
        let pull = grad + weight.clone().times(self.weight_decay);
        let mut step = pull.times(self.rate) / state[N - 1].clone().plus(self.epsilon).root();
        if N == 2 {
            step = state[0].clone().times(self.momentum) + step;
            state[0] = step.clone();
        }
        (weight - step, state)
    }

    fn idle(self) -> Idle {
        if self.weight_decay > 0.0 { Idle::Unknown } else { Idle::Coasting(self.momentum) }
    }
}
