//! Optimizers that update a parameter in one pass over memory, after PaddlePaddle's thread updater.
//!
//! ```
//! use burn_convoy::optim::{AdamWRule, Rule, UpdaterConfig, WeightAverage};
//!
//! let with_defaults = UpdaterConfig::new(Rule::adamw()).init()?;
//! let tuned = UpdaterConfig::new(AdamWRule::new().with_weight_decay(0.01).into())
//!     .with_clip_norm(Some(1.0))
//!     .with_average(Some(WeightAverage::ema(0.999)))
//!     .init()?;
//! # Ok::<(), burn_convoy::optim::UpdaterError>(())
//! ```

mod average;
mod config;
mod dense;
mod error;
mod formula;
mod fused;
#[cfg(feature = "gpu")]
mod gpu;
mod kernel;
mod magnitude;
mod parallel;
mod request;
mod rule;
mod saved;
mod schedule;
mod sparse;
mod statistics;
mod step;
mod updater;
mod value;

pub use average::WeightAverage;
pub use config::{IdleRows, UpdaterConfig};
pub(crate) use error::Limit;
pub use error::UpdaterError;
pub use formula::{Formula, Idle};
pub use fused::{FusedOptimizer, FusedState};
pub(crate) use kernel::Lane;
pub use rule::{
    AdaDeltaRule, AdaGradRule, AdamRule, AdamWRule, AdamaxRule, CustomRule, DecayedAdaGradRule,
    RmsPropRule, Rule, SgdRule,
};
pub(crate) use saved::SavedState;
pub use schedule::{Clock, Curve, Schedule, ScheduleConfig};
pub use sparse::SparseEmbedding;
pub(crate) use sparse::{TableHandle, offered, tables};
pub(crate) use step::{Step, combine, towards};
pub use updater::Updater;
pub(crate) use updater::WholeModel;
pub use value::Value;
