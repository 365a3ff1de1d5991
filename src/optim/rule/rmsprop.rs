use std::sync::Arc;

use burn::config::Config;

use crate::optim::{
    Formula, Idle, UpdaterError, Value,
    error::Limit::*,
    kernel::{Kernel, compile},
};

/// The settings of [`Rule::RmsProp`](super::Rule::RmsProp).
#[derive(Config, Debug)]
pub struct RmsPropRule {
    /// How much of the mean squared gradient each step keeps.
    #[config(default = 0.99)]
    pub alpha: f32,
    /// How much of the last direction each step repeats. The default is Burn's, not PyTorch's 0.
    #[config(default = 0.9)]
    pub momentum: f32,
    /// Added to the root of the mean squared gradient, to keep the step finite.
    #[config(default = 1e-5)]
    pub epsilon: f32,
    /// Divides by the gradient's deviation instead of its root mean square.
    #[config(default = false)]
    pub centered: bool,
}

impl RmsPropRule {
    pub(super) fn check(&self) -> Result<(), UpdaterError> {
        Fraction.check("alpha", self.alpha)?;
        Fraction.check("momentum", self.momentum)?;
        Positive.check("epsilon", self.epsilon)
    }

    pub(super) fn at(&self, _step: usize, rate: f64) -> Arc<dyn Kernel> {
        match (self.centered, self.momentum > 0.0) {
            (false, false) => compile::<_, 1>(self.formula::<false>(rate)),
            (false, true) => compile::<_, 2>(self.formula::<false>(rate)),
            (true, false) => compile::<_, 2>(self.formula::<true>(rate)),
            (true, true) => compile::<_, 3>(self.formula::<true>(rate)),
        }
    }

    fn formula<const CENTERED: bool>(&self, rate: f64) -> RmsProp<CENTERED> {
        RmsProp {
            rate,
            alpha: self.alpha.into(),
            momentum: self.momentum.into(),
            epsilon: self.epsilon.into(),
        }
    }
}

/// `G ← α·G + (1 − α)·g²; F ← α·F + (1 − α)·g; v ← μ·v + g / (√(G − F²) + ε); w ← w − η·v`
#[derive(Clone, Copy)]
struct RmsProp<const CENTERED: bool> {
    rate: f64,
    alpha: f64,
    momentum: f64,
    epsilon: f64,
}

/// The state is `v` if there is momentum, `F` if it is centred, and `G`.
impl<const CENTERED: bool, const N: usize> Formula<N> for RmsProp<CENTERED> {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, mut state: [V; N]) -> (V, [V; N]) {
        let mut spread = state[N - 1].clone().blend(self.alpha, grad.clone().squared());
        state[N - 1] = spread.clone();
        if CENTERED && let [.., mean, _] = &mut state[..] {
            *mean = mean.clone().blend(self.alpha, grad.clone());
            // On a steady gradient, rounding can take the difference below zero.
            spread = (spread - mean.clone().squared()).within(0.0, f64::INFINITY);
        }
        let mut direction = grad / spread.root().plus(self.epsilon);
        if N > 1 + usize::from(CENTERED) {
            direction = state[0].clone().times(self.momentum) + direction;
            state[0] = direction.clone();
        }
        (weight - direction.times(self.rate), state)
    }

    fn idle(self) -> Idle {
        Idle::Coasting(self.momentum)
    }
}
