//! Recomputes batch-norm statistics after training, after CNTK's pass.
//!
//! Running statistics lag behind the weights, and do not fit weights that were averaged.

mod error;
mod layers;
mod measure;
mod moments;
mod order;
mod pass;
mod probe;
mod report;
mod trace;

pub use error::BatchNormError;
pub(crate) use pass::refit;
pub use pass::{BatchNormPassConfig, Passes, Variance};
pub use report::{LayerReport, Refitted};
