//! The layers and initializers of SINGA that Burn lacks.

mod bridges;
mod by_units;
mod fan_in;
mod rbm;
mod scaled_tanh;

pub(crate) use bridges::Group;
pub use by_units::{ByUnits, Splittable};
pub use fan_in::FanIn;
pub use rbm::{Contrast, Rbm, RbmConfig, RbmUnits};
pub use scaled_tanh::scaled_tanh;
