//! Trains replicas of a model side by side, inside Burn's `SupervisedTraining` or a loop of your own.

mod checkpoint;
mod courier;
mod epochs;
mod error;
mod events;
mod launch;
mod learner;
mod metric;
mod own_loop;
mod progress;
mod worker;

pub use error::TrainError;
pub use launch::{LocalSgd, Trained};
pub use learner::Managed;
pub use metric::{SyncFigure, SyncMetric};
pub use progress::ProgressRenderer;

pub use crate::sync::{
    BlockMomentumConfig, LocalSgdConfig, MomentumForm, Period, SyncMethod, SyncStatistics,
    SyncedOptimizer,
};
