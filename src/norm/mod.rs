//! Recomputes batch-norm statistics after training, after CNTK's pass.
//!
//! Running statistics lag behind the weights, and do not fit weights that were averaged.

mod layers;
mod moments;
mod pass;
mod probe;

pub use pass::{BatchNormError, BatchNormPassConfig};
