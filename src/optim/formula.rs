//! The update formulas, each written once for all backends, with the coefficients of one step.

use burn::optim::momentum::MomentumConfig;

use super::{AdamWRule, SgdRule, arithmetic::Value};

/// An element-wise update that keeps `N` values of state, all zero at first, for each weight.
pub(super) trait Formula<const N: usize>: Copy + Send + Sync {
    /// The new weight and state. Must inline, or the CPU kernel is not vectorized.
    fn apply<V: Value>(self, weight: V, grad: V, state: [V; N]) -> (V, [V; N]);
}

/// `w ← w − η·(g + λ·w)`
#[derive(Clone, Copy)]
pub(super) struct Descent {
    rate: f64,
    decay: f64,
}

impl Descent {
    pub fn new(rule: &SgdRule, rate: f64) -> Self {
        Self { rate, decay: rule.weight_decay.into() }
    }

    #[inline(always)]
    fn decayed<V: Value>(self, weight: &V, grad: V) -> V {
        if self.decay == 0.0 { grad } else { weight.clone().times(self.decay) + grad }
    }
}

impl Formula<0> for Descent {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, []: [V; 0]) -> (V, [V; 0]) {
        let grad = self.decayed(&weight, grad);
        (weight - grad.times(self.rate), [])
    }
}

/// `v ← μ·v + (1 − dampening)·g`, then descent along `v`, or along `g + μ·v` for Nesterov.
#[derive(Clone, Copy)]
pub(super) struct Momentum {
    descent: Descent,
    momentum: f64,
    intake: f64,
    nesterov: bool,
}

impl Momentum {
    pub fn new(descent: Descent, config: &MomentumConfig, step: usize) -> Self {
        // As in Burn and PyTorch, the first velocity is the undamped gradient.
        let intake = if step == 1 { 1.0 } else { 1.0 - config.dampening };
        Self { descent, momentum: config.momentum, intake, nesterov: config.nesterov }
    }
}

impl Formula<1> for Momentum {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, [velocity]: [V; 1]) -> (V, [V; 1]) {
        let grad = self.descent.decayed(&weight, grad);
        let velocity = velocity.times(self.momentum) + grad.clone().times(self.intake);
        let direction = if self.nesterov {
            velocity.clone().times(self.momentum) + grad
        } else {
            velocity.clone()
        };
        (weight - direction.times(self.descent.rate), [velocity])
    }
}

/// `w ← (1 − η·λ)·w − η·m̂ / (√v̂ + ε)`, where `m̂` and `v̂` are the bias-corrected moments.
#[derive(Clone, Copy)]
pub(super) struct AdamW {
    beta_1: f64,
    beta_2: f64,
    retained: f64,
    rate: f64,
    epsilon: f64,
}

impl AdamW {
    pub fn new(rule: &AdamWRule, rate: f64, step: usize) -> Self {
        let (beta_1, beta_2) = (f64::from(rule.beta_1), f64::from(rule.beta_2));
        let bias_1 = 1.0 - beta_1.powf(step as f64);
        let root_bias_2 = (1.0 - beta_2.powf(step as f64)).sqrt();
        // The corrections go into the rate and epsilon, which leaves one division for each weight.
        Self {
            beta_1,
            beta_2,
            retained: 1.0 - rate * f64::from(rule.weight_decay),
            rate: rate * root_bias_2 / bias_1,
            epsilon: f64::from(rule.epsilon) * root_bias_2,
        }
    }
}

impl Formula<2> for AdamW {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, [mean, square]: [V; 2]) -> (V, [V; 2]) {
        let mean = mean.times(self.beta_1) + grad.clone().times(1.0 - self.beta_1);
        let square = square.times(self.beta_2) + (grad.clone() * grad).times(1.0 - self.beta_2);
        let step = mean.clone().times(self.rate) / square.clone().root().plus(self.epsilon);
        (weight.times(self.retained) - step, [mean, square])
    }
}
