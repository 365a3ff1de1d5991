use std::sync::Arc;

use burn::{config::Config, optim::momentum::MomentumConfig};
use serde::{Deserialize, Deserializer, de::Error};

use crate::optim::{
    Formula, Idle, UpdaterError, Value,
    error::Limit::*,
    kernel::{Kernel, compile},
};

/// The settings of [`Rule::Sgd`](super::Rule::Sgd).
#[derive(Config, Debug)]
pub struct SgdRule {
    /// Burn's momentum settings; none by default. Their dampening defaults to 0.1, not to 0.
    pub momentum: Option<MomentumConfig>,
}

/// Also reads `momentum = 0.9`, which is undamped unless `dampening` stands beside it.
pub(super) fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SgdRule, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a number, or `momentum`, `dampening` and `nesterov` together")]
    enum Momentum {
        Factor(f64),
        Whole(MomentumConfig),
    }
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Written {
        momentum: Option<Momentum>,
        dampening: f64,
        nesterov: bool,
    }
    let Written { momentum, dampening, nesterov } = Written::deserialize(deserializer)?;
    let momentum = match momentum {
        Some(Momentum::Factor(momentum)) => Some(MomentumConfig { momentum, dampening, nesterov }),
        _ if nesterov || dampening != 0.0 => {
            return Err(D::Error::custom("`nesterov` and `dampening` need `momentum = NUMBER`"));
        }
        Some(Momentum::Whole(config)) => Some(config),
        None => None,
    };
    Ok(SgdRule { momentum })
}

impl SgdRule {
    pub(super) fn check(&self) -> Result<(), UpdaterError> {
        let Some(config) = &self.momentum else { return Ok(()) };
        Fraction.check("momentum", config.momentum)?;
        Share.check("dampening", config.dampening)
    }

    pub(super) fn at(&self, step: usize, rate: f64) -> Arc<dyn Kernel> {
        let Some(MomentumConfig { momentum, dampening, nesterov }) = self.momentum else {
            return compile(Descent { rate });
        };
        // As in Burn and PyTorch, the first velocity is the undamped gradient.
        let intake = if step == 1 { 1.0 } else { 1.0 - dampening };
        compile(Momentum { rate, momentum, intake, nesterov })
    }
}

/// `w ← w − η·g`
#[derive(Clone, Copy)]
struct Descent {
    rate: f64,
}

impl Formula<0> for Descent {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, []: [V; 0]) -> (V, [V; 0]) {
        (weight - grad.times(self.rate), [])
    }

    fn idle(self) -> Idle {
        Idle::Linear(0.0)
    }
}

/// `v ← μ·v + (1 − dampening)·g`, then descent along `v`, or along `g + μ·v` for Nesterov.
#[derive(Clone, Copy)]
struct Momentum {
    rate: f64,
    momentum: f64,
    intake: f64,
    nesterov: bool,
}

impl Formula<1> for Momentum {
    #[inline(always)]
    fn apply<V: Value>(self, weight: V, grad: V, [velocity]: [V; 1]) -> (V, [V; 1]) {
        let velocity = velocity.times(self.momentum) + grad.clone().times(self.intake);
        let direction = if self.nesterov {
            velocity.clone().times(self.momentum) + grad
        } else {
            velocity.clone()
        };
        (weight - direction.times(self.rate), [velocity])
    }

    fn idle(self) -> Idle {
        Idle::Linear(self.momentum)
    }
}
