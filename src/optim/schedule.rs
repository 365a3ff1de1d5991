//! PaddlePaddle's and SINGA's learning-rate schedules, as curves over a clock.

use burn::{
    config::Config,
    optim::{
        LearningRate,
        lr_scheduler::{LrScheduler, LrSchedulerRecord},
    },
};
use serde::{Deserialize, Serialize};

use super::{
    UpdaterError,
    error::Limit::{NotNegative, Positive},
};
use crate::{
    data::{BlockLoader, Odometer},
    settings::{Choice, Defaults, Variants, variants_by_name},
};

/// Configuration to create a [`Schedule`].
#[derive(Config, Debug)]
pub struct ScheduleConfig {
    /// The rate at the start.
    pub rate: LearningRate,
    /// How it changes.
    pub curve: Curve,
    /// What the curve's `x` counts; steps by default.
    #[config(default = "Clock::Steps")]
    pub clock: Clock,
}

/// A rate as a function of the first rate `r` and of a [`Clock`]'s `x`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "kebab-case", deny_unknown_fields)]
#[expect(missing_docs, reason = "the formulas name the fields")]
pub enum Curve {
    /// `r`
    Constant,
    /// `r · (1 + gamma·x)^−power`
    Inverse { gamma: f64, power: f64 },
    /// `r · (1 − x/end)^power`, and 0 from `end` on.
    Polynomial { end: f64, power: f64 },
    /// `r · factor^(x/period)`
    Exponential { factor: f64, period: f64 },
    /// `r · factor^⌊x/period⌋`
    Staircase { factor: f64, period: f64 },
    /// A straight line to `final_rate` at `end`, where it stays.
    Linear { final_rate: f64, end: f64 },
    /// Rising values of `x`, each with the factor on `r` from there on. It is 1 before the first.
    Piecewise(Vec<(usize, f64)>),
    /// One in a job's [`Registry`](crate::job::Registry), such as Burn's `cosine`.
    #[serde(skip)]
    Registered(Choice),
}

/// What a [`Curve`] runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Clock {
    /// The steps before this one.
    Steps,
    /// The records that all workers have seen, with those of this step.
    Samples {
        /// The usual records of a step.
        #[serde(default)]
        per_step: usize,
    },
    /// The epochs before this one.
    Epochs {
        /// The usual steps of an epoch.
        #[serde(default)]
        steps: usize,
    },
}

variants_by_name!(Curve, other: Registered);
variants_by_name!(Clock);

impl Defaults for ScheduleConfig {
    fn defaults() -> Self {
        Self::new(1e-3, Curve::Constant)
    }
}

impl ScheduleConfig {
    /// A Burn scheduler.
    ///
    /// # Errors
    /// If a setting is out of range.
    pub fn init(&self) -> Result<Schedule, UpdaterError> {
        NotNegative.check("rate", self.rate)?;
        match self.clock {
            Clock::Steps => Ok(()),
            Clock::Samples { per_step } => Positive.check("per_step", per_step as f64),
            Clock::Epochs { steps } => Positive.check("steps", steps as f64),
        }?;
        match self.curve {
            Curve::Constant => Ok(()),
            Curve::Registered(ref choice) => {
                Err(UpdaterError::unregistered("curve", choice, Curve::names()))
            }
            Curve::Inverse { gamma, power } => {
                NotNegative.check("gamma", gamma).and(NotNegative.check("power", power))
            }
            Curve::Polynomial { end, power } => {
                Positive.check("end", end).and(Positive.check("power", power))
            }
            Curve::Exponential { factor, period } | Curve::Staircase { factor, period } => {
                Positive.check("factor", factor).and(Positive.check("period", period))
            }
            Curve::Linear { final_rate, end } => {
                NotNegative.check("final_rate", final_rate).and(Positive.check("end", end))
            }
            Curve::Piecewise(ref pieces) => {
                pieces
                    .iter()
                    .try_for_each(|piece| NotNegative.check("a piece's factor", piece.1))?;
                let mut lengths =
                    pieces.array_windows().map(|[piece, next]| next.0 as f64 - piece.0 as f64);
                lengths
                    .try_for_each(|length| Positive.check("the distance to the next piece", length))
            }
        }?;
        Ok(Schedule { config: self.clone(), steps: 0, samples: 0, epochs_begun: 0, odometer: None })
    }

    fn rate_at(&self, x: usize) -> LearningRate {
        let (rate, at) = (self.rate, x as f64);
        match self.curve {
            Curve::Constant | Curve::Registered(_) => rate,
            Curve::Inverse { gamma, power } => rate * (1.0 + gamma * at).powf(-power),
            Curve::Polynomial { end, power } => rate * (1.0 - at / end).max(0.0).powf(power),
            Curve::Exponential { factor, period } => rate * factor.powf(at / period),
            Curve::Staircase { factor, period } => rate * factor.powf((at / period).floor()),
            Curve::Linear { final_rate, end } => {
                final_rate + (rate - final_rate) * (1.0 - at / end).max(0.0)
            }
            Curve::Piecewise(ref pieces) => {
                rate * pieces.iter().rfind(|piece| piece.0 <= x).map_or(1.0, |piece| piece.1)
            }
        }
    }
}

/// A Burn [`LrScheduler`] that follows a [`Curve`].
///
/// Burn tells a scheduler nothing about a step, so by itself it takes each to have the usual size.
#[derive(Clone)]
pub struct Schedule {
    config: ScheduleConfig,
    steps: usize,
    samples: usize,
    epochs_begun: usize,
    odometer: Option<Odometer>,
}

impl Schedule {
    /// Counts the samples and epochs that `loader` delivers from now on, through any share or slice.
    /// That is exact for batches of any size and any number of workers.
    #[must_use]
    pub fn following<O: 'static>(self, loader: &BlockLoader<O>) -> Self {
        Self { odometer: Some(loader.odometer()), ..self }
    }

    /// The rate of the next step, which has the given number of samples.
    pub fn step_with(&mut self, samples: usize) -> LearningRate {
        let delivered = self.odometer.as_ref().map(Odometer::take);
        self.samples =
            self.samples.saturating_add(delivered.map_or(samples, |delivered| delivered.records));
        self.epochs_begun += delivered.unwrap_or_default().epochs_begun;
        let x = match self.config.clock {
            Clock::Steps => self.steps,
            Clock::Samples { .. } => self.samples,
            Clock::Epochs { .. } if delivered.is_some() => self.epochs_begun.saturating_sub(1),
            Clock::Epochs { steps } => self.steps / steps,
        };
        self.steps += 1;
        self.config.rate_at(x)
    }
}

impl LrScheduler for Schedule {
    fn step(&mut self) -> LearningRate {
        self.step_with(if let Clock::Samples { per_step } = self.config.clock {
            per_step
        } else {
            0
        })
    }

    fn to_record(&self) -> LrSchedulerRecord {
        LrSchedulerRecord::new()
            .with_scalar("steps", self.steps)
            .with_scalar("samples", self.samples)
            .with_scalar("epochs", self.epochs_begun)
    }

    fn load_record(&mut self, record: LrSchedulerRecord) {
        [self.steps, self.samples, self.epochs_begun] =
            ["steps", "samples", "epochs"].map(|count| record.scalar(count).unwrap_or(0));
    }
}
