use std::sync::Arc;

use burn::config::Config;

use crate::optim::{
    Formula, Idle, UpdaterError, Value,
    error::Limit::*,
    kernel::{Kernel, compile},
};

/// The settings of [`Rule::Adam`](super::Rule::Adam).
#[derive(Config, Debug)]
pub struct AdamRule {
    /// How much of the mean gradient each step keeps.
    #[config(default = 0.9)]
    pub beta_1: f32,
    /// How much of the mean squared gradient each step keeps.
    #[config(default = 0.999)]
    pub beta_2: f32,
    /// Added to the root of the mean squared gradient, to keep the step finite.
    #[config(default = 1e-5)]
    pub epsilon: f32,
    /// Divides by the largest mean square so far (Reddi, Kale and Kumar, 2018).
    #[config(default = false)]
    pub amsgrad: bool,
}

impl AdamRule {
    pub(super) fn check(&self) -> Result<(), UpdaterError> {
        Fraction.check("beta_1", self.beta_1)?;
        Fraction.check("beta_2", self.beta_2)?;
        Positive.check("epsilon", self.epsilon)
    }

    pub(super) fn at(&self, step: usize, rate: f64) -> Arc<dyn Kernel> {
        let (beta_1, beta_2) = (f64::from(self.beta_1), f64::from(self.beta_2));
        let bias_1 = 1.0 - beta_1.powf(step as f64);
        let root_bias_2 = (1.0 - beta_2.powf(step as f64)).sqrt();
        // The corrections go into the rate and epsilon, which leaves one division for each weight.
        let (rate, epsilon) = (rate * root_bias_2 / bias_1, f64::from(self.epsilon) * root_bias_2);
        let formula = Adam { beta_1, beta_2, rate, epsilon };
        if self.amsgrad { compile::<_, 3>(formula) } else { compile::<_, 2>(formula) }
    }
}

/// The settings of [`Rule::AdamW`](super::Rule::AdamW): those of [`AdamRule`], and the decay.
#[derive(Config, Debug)]
pub struct AdamWRule {
    /// As [`AdamRule::beta_1`].
    #[config(default = 0.9)]
    pub beta_1: f32,
    /// As [`AdamRule::beta_2`].
    #[config(default = 0.999)]
    pub beta_2: f32,
    /// As [`AdamRule::epsilon`].
    #[config(default = 1e-5)]
    pub epsilon: f32,
    /// As [`AdamRule::amsgrad`].
    #[config(default = false)]
    pub amsgrad: bool,
    /// Each step takes this much of a weight off it, times the learning rate.
    #[config(default = 1e-4)]
    pub weight_decay: f32,
}

impl AdamWRule {
    pub(super) fn check(&self) -> Result<(), UpdaterError> {
        NotNegative.check("weight_decay", self.weight_decay)?;
        self.adam().check()
    }

    /// Without the decay, which the updater applies as it does for any rule.
    pub(super) fn at(&self, step: usize, rate: f64) -> Arc<dyn Kernel> {
        self.adam().at(step, rate)
    }

    fn adam(&self) -> AdamRule {
        let Self { beta_1, beta_2, epsilon, amsgrad, .. } = *self;
        AdamRule { beta_1, beta_2, epsilon, amsgrad }
    }
}

/// `w ← w − η·m̂ / (√v̂ + ε)`, where `m̂` and `v̂` are the bias-corrected moments.
#[derive(Clone, Copy)]
struct Adam {
    beta_1: f64,
    beta_2: f64,
    rate: f64,
    epsilon: f64,
}

/// The state is `m`, `v`, and for AMSGrad the largest `v`.
impl<const N: usize> Formula<N> for Adam {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, mut state: [V; N]) -> (V, [V; N]) {
        state[0] = state[0].clone().blend(self.beta_1, grad.clone());
        state[1] = state[1].clone().blend(self.beta_2, grad.squared());
        if let [_, square, largest] = &mut state[..] {
            *largest = largest.clone().at_least(square.clone());
        }
        let step =
            state[0].clone().times(self.rate) / state[N - 1].clone().root().plus(self.epsilon);
        (weight - step, state)
    }

    fn idle(self) -> Idle {
        // A maximum is not linear.
        if N == 3 { Idle::Unknown } else { Idle::Fading(self.beta_1 / self.beta_2.sqrt()) }
    }
}
