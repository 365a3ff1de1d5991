//! Optimizers that update a parameter in one pass over memory, after PaddlePaddle's thread updater.
//!
//! ```
//! use burn_convoy::optim::{AdamWRule, Rule, UpdaterConfig};
//!
//! let with_defaults = UpdaterConfig::new(Rule::adamw()).init()?;
//! let tuned = UpdaterConfig::new(AdamWRule::new().with_weight_decay(0.01).into()).init()?;
//! # Ok::<(), burn_convoy::optim::UpdaterError>(())
//! ```

mod arithmetic;
mod formula;
mod fused;
#[cfg(feature = "flex")]
mod kernel;
mod rule;
mod updater;

pub use fused::{FusedOptimizer, FusedState};
pub use rule::{AdamWRule, Rule, SgdRule, UpdaterError};
pub use updater::{Updater, UpdaterConfig};
