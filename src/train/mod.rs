//! Trains replicas of a model side by side, inside Burn's `SupervisedTraining`.

mod epochs;
mod events;
mod learner;
mod local_sgd;
mod progress;
mod resume;
mod worker;

pub use learner::Managed;
pub use local_sgd::{LocalSgdConfig, TrainError, Trained};
pub use progress::ProgressRenderer;
