//! Averages of the weights over time, as a chain of up to three buffers.
//!
//! The first follows the weight. For a long mean it is merged into the second now and then, because
//! one step in a million is below the rounding of `f32`. The third holds the window before this one.

use serde::{Deserialize, Serialize};

use super::{UpdaterError, error::Limit};

const STEPS_PER_MERGE: usize = 1 << 10;

/// How weights are averaged over the steps. Training never uses the average.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum WeightAverage {
    /// An exponential moving average. After `n` earlier steps it keeps `min(decay, n / (n + warm_up))`.
    Ema {
        /// How much of the average a step keeps in the long run.
        decay: f64,
        /// The larger, the longer the average favours recent weights. With 0 it starts at `decay`.
        #[serde(default = "usual_warm_up")]
        warm_up: usize,
    },
    /// The plain mean of the weights after each step, as in stochastic weight averaging.
    Mean {
        /// The first steps, which are left out.
        #[serde(default)]
        skip: usize,
    },
    /// PaddlePaddle's sliding window: the mean over the current window and the one before.
    Window {
        /// A window ends when it holds this share of all steps so far, or `max_steps`.
        fraction: f64,
        /// No window ends earlier.
        #[serde(default = "num_traits::one")]
        min_steps: usize,
        /// No window goes on longer.
        #[serde(default = "<usize as num_traits::Bounded>::max_value")]
        max_steps: usize,
    },
}

fn usual_warm_up() -> usize {
    10
}

impl WeightAverage {
    /// [`Self::Ema`] with a warm-up of 10.
    pub fn ema(decay: f64) -> Self {
        Self::Ema { decay, warm_up: usual_warm_up() }
    }

    /// [`Self::Window`] with no limits on its steps.
    pub fn window(fraction: f64) -> Self {
        Self::Window { fraction, min_steps: 1, max_steps: usize::MAX }
    }

    pub(super) fn buffers(self) -> usize {
        match self {
            Self::Ema { .. } => 1,
            Self::Mean { .. } => 2,
            Self::Window { .. } => 3,
        }
    }

    pub(super) fn check(self) -> Result<(), UpdaterError> {
        match self {
            Self::Ema { decay, .. } => Limit::Fraction.check("decay", decay),
            Self::Mean { .. } => Ok(()),
            Self::Window { fraction, min_steps, max_steps } => {
                Limit::Positive.check("fraction", fraction)?;
                Limit::Positive.check("max_steps", max_steps as f64)?;
                Limit::NotNegative
                    .check("max_steps minus min_steps", max_steps as f64 - min_steps as f64)
            }
        }
    }
}

/// How far each buffer moves towards the one before it in a step.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shares {
    pub values: [f64; 3],
    buffers: usize,
}

impl Shares {
    pub fn new(buffers: usize, values: [f64; 3]) -> Self {
        Self { values, buffers }
    }

    pub fn len(&self) -> usize {
        self.buffers
    }

    pub fn iter(&self) -> impl Iterator<Item = f64> {
        self.values.into_iter().take(self.buffers)
    }
}

/// What a parameter has been through.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// The steps in which it had a gradient.
    pub steps: usize,
    /// Those, and with an average all other steps of the model too.
    pub ticks: usize,
    /// The buffers of its average, and the ticks that each stands for.
    pub averages: usize,
    pub held: [usize; 3],
}

impl Tally {
    /// Another kind of average starts afresh.
    pub fn keep(&mut self, average: Option<WeightAverage>) {
        let averages = average.map_or(0, WeightAverage::buffers);
        if std::mem::replace(&mut self.averages, averages) != averages {
            self.held = [0; 3];
        }
    }

    /// Counts a tick, which is a step if it `trains`.
    pub fn advance(&mut self, average: Option<WeightAverage>, trains: bool) -> Shares {
        self.keep(average);
        let earlier = self.ticks;
        self.ticks += 1;
        self.steps += usize::from(trains);
        let window_ends = match average {
            None => return Shares::default(),
            Some(WeightAverage::Ema { decay, warm_up }) => {
                let is_first = std::mem::replace(&mut self.held, [1, 0, 0]) == [0; 3];
                let keep = if is_first {
                    0.0
                } else {
                    decay.min(earlier as f64 / (earlier as f64 + warm_up as f64))
                };
                return Shares::new(self.averages, [1.0 - keep, 0.0, 0.0]);
            }
            Some(WeightAverage::Mean { skip }) => {
                if earlier <= skip {
                    self.held = [0; 3];
                }
                false
            }
            Some(WeightAverage::Window { fraction, min_steps, max_steps }) => {
                self.held[0] + self.held[1] + 1
                    >= ((fraction * self.ticks as f64) as usize).clamp(min_steps, max_steps)
            }
        };
        let [recent, merged, previous] = &mut self.held;
        *recent += 1;
        let mut shares = [1.0 / *recent as f64, 0.0, 0.0];
        if window_ends || *recent == STEPS_PER_MERGE {
            *merged += *recent;
            shares[1] = std::mem::take(recent) as f64 / *merged as f64;
        }
        if window_ends {
            (*previous, shares[2]) = (std::mem::take(merged), 1.0);
        }
        Shares::new(self.averages, shares)
    }

    /// The weight of each buffer in the average, for those that have any.
    pub fn weights(&self) -> impl Iterator<Item = (usize, f64)> {
        let total = self.held.iter().sum::<usize>() as f64;
        self.held
            .into_iter()
            .enumerate()
            .filter(|(_, held)| *held > 0)
            .map(move |(buffer, held)| (buffer, held as f64 / total))
    }
}
