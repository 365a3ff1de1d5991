use std::time::Duration;

use burn::{config::Config, optim::momentum::MomentumConfig};
use serde::{Deserialize, Serialize};

use super::Topology;
use crate::{
    comm::DEFAULT_DEADLINE,
    optim::{Limit, Rule, SgdRule, Step, Updater, UpdaterConfig, UpdaterError},
    settings::{defaults, filled, variants_by_name},
};

/// Configuration of local SGD: workers train replicas on their own shares of the data, and bring
/// them together every few steps.
///
/// The workers are threads of this process and, under `mpirun`, of all other ranks too.
#[derive(Config, Debug)]
pub struct LocalSgdConfig {
    /// The worker threads in each process, which divide its cores between them.
    ///
    /// The number changes the result, so it is never taken from the machine.
    #[config(default = 1)]
    pub workers: usize,
    /// How replicas are brought together; by their mean, by default.
    #[config(default = "SyncMethod::Average")]
    pub method: SyncMethod,
    /// The work between two syncs; 16 steps by default. Each epoch also ends with one.
    #[config(default = "Period::Steps(16)")]
    pub period: Period,
    /// The first steps of the run, which are taken as with [`SyncMethod::AllReduce`].
    #[config(default = 0)]
    pub warm_up_steps: usize,
    /// Zeroes the momentum of each worker's [`Updater`] at each sync. Second moments stay.
    #[config(default = false)]
    pub reset_momentum: bool,
    /// How long workers wait for a late one before the run is ended; 30 minutes by default.
    #[config(default = "DEFAULT_DEADLINE")]
    pub deadline: Duration,
    /// Logs statistics at the first five syncs of an epoch, and at every so many. They are always
    /// logged at its end.
    pub log_every: Option<usize>,
}

/// The work that each worker does between two syncs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Period {
    /// Optimizer steps.
    Steps(usize),
    /// At least this many samples. Workers with other batch sizes take other numbers of steps.
    Samples(usize),
}

/// How replicas are brought together. Each weighs a worker by the samples that it has seen.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "kebab-case", deny_unknown_fields)]
#[non_exhaustive]
pub enum SyncMethod {
    /// Every replica becomes the mean.
    Average,
    /// The mean change goes through momentum (Chen and Huo, 2016).
    #[serde(deserialize_with = "filled")]
    BlockMomentum(BlockMomentumConfig),
    /// The mean change goes through Nesterov momentum, at a lower rate (Douillard et al., 2023).
    #[serde(rename = "diloco")]
    DiLoCo {
        /// The outer learning rate.
        #[serde(default = "diloco_rate")]
        rate: f64,
        /// The outer momentum.
        #[serde(default = "diloco_momentum")]
        momentum: f64,
    },
    /// Replicas and a centre pull on each other (Zhang, Choromanska and LeCun, 2015). At the end of
    /// an epoch all become the centre.
    Elastic {
        /// How far the centre moves towards the mean. Each of `N` replicas moves `pull / N` of its way.
        #[serde(default = "elastic_pull")]
        pull: f64,
    },
    /// Gradients are averaged at every step, which is one worker's training on all batches together.
    AllReduce,
    /// Any rule as the outer optimizer. Its gradient is the last common model minus the mean.
    Outer {
        /// A built-in rule, or one made by [`Rule::custom`].
        rule: Rule,
        /// The outer learning rate.
        rate: f64,
    },
    /// Workers send their gradients to parameter servers at every step. The period plays no part.
    Servers(Topology),
}

variants_by_name!(SyncMethod);
defaults!(LocalSgdConfig, BlockMomentumConfig);

fn diloco_rate() -> f64 {
    0.7
}

fn diloco_momentum() -> f64 {
    0.6
}

fn elastic_pull() -> f64 {
    1.0
}

/// The settings of [`SyncMethod::BlockMomentum`].
#[derive(Config, Debug)]
pub struct BlockMomentumConfig {
    /// By default `1 − 1/N` for `N` workers, but at most 0.4, above which AdamW suffers.
    pub momentum: Option<f64>,
    /// The factor on the mean change. CNTK's block learning rate is this over `(1 − momentum)·N`.
    #[config(default = 1.0)]
    pub rate: f64,
    /// Where workers start the next round; true Nesterov by default.
    #[config(default = "MomentumForm::Nesterov")]
    pub form: MomentumForm,
}

/// The forms of block momentum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum MomentumForm {
    /// Workers start from the common model.
    Classical,
    /// They start one step of momentum ahead of it.
    Nesterov,
    /// CNTK's Nesterov option, which never takes that step back. It is the classical form at
    /// `1 + momentum` times the rate.
    Cntk,
}

fn default_momentum(workers: usize) -> f64 {
    (1.0 - 1.0 / workers as f64).min(0.4)
}

impl BlockMomentumConfig {
    /// Sets the momentum as CNTK does, by the samples after which it has fallen to `1/e`, given
    /// the samples of all workers in one period.
    #[must_use]
    pub fn with_time_constant(self, samples: f64, block_samples: usize) -> Self {
        self.with_momentum(Some((-(block_samples as f64) / samples).exp()))
    }
}

/// What a method does with the mean.
#[derive(Clone, Debug)]
pub(super) enum Mechanism {
    Mean,
    Outer { config: UpdaterConfig, rate: f64 },
    Elastic { pull: f64 },
}

impl Mechanism {
    /// The buffers of state that the outer rule has.
    pub fn slots(&self) -> usize {
        let Self::Outer { config, rate } = self else { return 0 };
        Step::new(config, 1, *rate, Default::default()).slots()
    }
}

impl SyncMethod {
    /// [`Self::BlockMomentum`] with its defaults.
    pub fn block_momentum() -> Self {
        Self::BlockMomentum(BlockMomentumConfig::new())
    }

    /// [`Self::DiLoCo`] with the paper's rate of 0.7, and a momentum of 0.6 that also suits short periods.
    pub fn diloco() -> Self {
        Self::DiLoCo { rate: diloco_rate(), momentum: diloco_momentum() }
    }

    /// [`Self::Elastic`] with a pull of 1. The paper's 0.9 lags where an epoch has few rounds.
    pub fn elastic() -> Self {
        Self::Elastic { pull: elastic_pull() }
    }

    /// Its kind, whatever its settings.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Average => "average",
            Self::BlockMomentum(_) => "block-momentum",
            Self::DiLoCo { .. } => "diloco",
            Self::Elastic { .. } => "elastic",
            Self::AllReduce => "all-reduce",
            Self::Outer { .. } => "outer",
            Self::Servers(_) => "servers",
        }
    }

    pub(crate) fn block_momentum_for(&self, workers: usize) -> Option<f64> {
        let Self::BlockMomentum(config) = self else { return None };
        Some(config.momentum.unwrap_or(default_momentum(workers)))
    }

    pub(super) fn mechanism(&self, workers: usize) -> Result<Mechanism, UpdaterError> {
        let sgd = |momentum, nesterov| {
            Rule::from(SgdRule::new().with_momentum(Some(MomentumConfig {
                momentum,
                dampening: 0.0,
                nesterov,
            })))
        };
        let (rule, rate) =
            match *self {
                Self::Average | Self::AllReduce | Self::Servers(_) => return Ok(Mechanism::Mean),
                Self::Elastic { pull } => {
                    return Limit::Positive
                        .check("pull", pull)
                        .and(Limit::Share.check("pull", pull))
                        .map(|()| {
                            if workers > 1 { Mechanism::Elastic { pull } } else { Mechanism::Mean }
                        });
                }
                Self::BlockMomentum(BlockMomentumConfig { momentum, rate, form }) => {
                    let momentum = momentum.unwrap_or(default_momentum(workers));
                    if rate >= 2.0 {
                        tracing::warn!("block momentum overshoots at a rate of {rate}");
                    }
                    (
                        sgd(momentum, form == MomentumForm::Nesterov),
                        if form == MomentumForm::Cntk { rate * (1.0 + momentum) } else { rate },
                    )
                }
                Self::DiLoCo { rate, momentum } => (sgd(momentum, true), rate),
                Self::Outer { ref rule, rate } => (rule.clone(), rate),
            };
        Limit::Positive.check("the outer rate", rate)?;
        let config = UpdaterConfig::new(rule);
        config.build().map(|_| Mechanism::Outer { config, rate })
    }
}

impl LocalSgdConfig {
    pub(crate) fn check(&self, updater: &Updater) -> Result<(), UpdaterError> {
        let (Period::Steps(period) | Period::Samples(period)) = self.period;
        Limit::Positive.check("period", period as f64)?;
        Limit::Positive.check("deadline", self.deadline.as_secs_f64())?;
        Limit::Positive.check("log_every", self.log_every.unwrap_or(1) as f64)?;
        if self.reset_momentum && !updater.is_fused() {
            return Err(UpdaterError::NeedsUpdater("reset_momentum"));
        }
        if let SyncMethod::Servers(_) = self.method {
            if !updater.is_fused() {
                return Err(UpdaterError::NeedsUpdater("servers"));
            }
            let local = [
                ("warm_up_steps", self.warm_up_steps > 0),
                ("reset_momentum", self.reset_momentum),
            ];
            if let Some((setting, _)) = local.into_iter().find(|(_, is_set)| *is_set) {
                return Err(UpdaterError::Unsuited {
                    setting,
                    remedy: "servers take no local steps, so leave it out".into(),
                });
            }
        }
        self.method.mechanism(1).map(drop)
    }
}
