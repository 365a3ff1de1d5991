use burn::{config::Config, optim::momentum::MomentumConfig};

/// How an [`Updater`](super::Updater) turns gradients into new weights.
///
/// Settings have the names and defaults of Burn's optimizers, and give the same results.
#[derive(Config, Debug)]
#[non_exhaustive]
pub enum Rule {
    /// Stochastic gradient descent, with or without momentum.
    Sgd(SgdRule),
    /// Adam with decoupled weight decay (Loshchilov and Hutter, 2019).
    AdamW(AdamWRule),
}

/// The settings of [`Rule::Sgd`].
#[derive(Config, Debug)]
pub struct SgdRule {
    /// Burn's momentum settings; none by default. Their dampening defaults to 0.1, not to 0.
    pub momentum: Option<MomentumConfig>,
    /// The L2 penalty: this much of each weight is added to its gradient.
    #[config(default = 0.0)]
    pub weight_decay: f32,
}

/// The settings of [`Rule::AdamW`].
#[derive(Config, Debug)]
pub struct AdamWRule {
    /// How much of the mean gradient each step keeps.
    #[config(default = 0.9)]
    pub beta_1: f32,
    /// How much of the mean squared gradient each step keeps.
    #[config(default = 0.999)]
    pub beta_2: f32,
    /// Added to the root of the mean squared gradient, to keep the step finite.
    #[config(default = 1e-5)]
    pub epsilon: f32,
    /// Each step takes this much of a weight off it, times the learning rate.
    #[config(default = 1e-4)]
    pub weight_decay: f32,
}

/// A setting of a [`Rule`] is out of range.
#[derive(Debug, thiserror::Error)]
#[error("{setting} is {value}, but must be {allowed}")]
#[non_exhaustive]
pub struct UpdaterError {
    /// The name of the field.
    pub setting: &'static str,
    /// The value that it has.
    pub value: f64,
    allowed: &'static str,
}

impl Rule {
    /// Plain SGD, with no momentum and no decay.
    pub fn sgd() -> Self {
        SgdRule::new().into()
    }

    /// SGD with classical momentum, undamped: `v ← momentum·v + g`.
    pub fn sgd_with_momentum(momentum: f64) -> Self {
        let momentum = MomentumConfig::new().with_momentum(momentum).with_dampening(0.0);
        SgdRule::new().with_momentum(Some(momentum)).into()
    }

    /// AdamW with Burn's defaults.
    pub fn adamw() -> Self {
        AdamWRule::new().into()
    }

    pub(super) fn validate(&self) -> Result<(), UpdaterError> {
        type Limit = (&'static str, fn(f64) -> bool);
        const FRACTION: Limit = ("at least 0 and below 1", |value| (0.0..1.0).contains(&value));
        const SHARE: Limit = ("from 0 to 1", |value| (0.0..=1.0).contains(&value));
        const POSITIVE: Limit = ("finite and above 0", |value| value.is_finite() && value > 0.0);
        const PENALTY: Limit = ("finite and at least 0", |value| value.is_finite() && value >= 0.0);
        let check = |setting, value: f64, (allowed, admits): Limit| {
            admits(value).then_some(()).ok_or(UpdaterError { setting, value, allowed })
        };
        match self {
            Self::Sgd(rule) => {
                if let Some(config) = &rule.momentum {
                    check("momentum", config.momentum, FRACTION)?;
                    check("dampening", config.dampening, SHARE)?;
                }
                check("weight_decay", rule.weight_decay.into(), PENALTY)
            }
            Self::AdamW(rule) => {
                check("beta_1", rule.beta_1.into(), FRACTION)?;
                check("beta_2", rule.beta_2.into(), FRACTION)?;
                check("epsilon", rule.epsilon.into(), POSITIVE)?;
                check("weight_decay", rule.weight_decay.into(), PENALTY)
            }
        }
    }
}

impl From<SgdRule> for Rule {
    fn from(rule: SgdRule) -> Self {
        Self::Sgd(rule)
    }
}

impl From<AdamWRule> for Rule {
    fn from(rule: AdamWRule) -> Self {
        Self::AdamW(rule)
    }
}
