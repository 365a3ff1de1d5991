//! Trains replicas of a model side by side, inside Burn's `SupervisedTraining` or a loop of your own.

mod burn_checkpoint;
mod checkpoint;
mod courier;
mod epochs;
mod error;
mod events;
mod every;
mod feed;
mod launch;
mod learner;
mod metric;
mod own_loop;
mod progress;
mod run;
mod validate;
mod worker;

pub(crate) use checkpoint::{Checkpoint, Workspace};
pub use checkpoint::{CheckpointConfig, CheckpointError, Resumed};
pub use error::TrainError;
pub use every::Every;
pub(crate) use every::Moment;
pub(crate) use feed::Counter;
pub use launch::{LocalSgd, Trained};
pub use learner::Managed;
pub use metric::{SyncFigure, SyncMetric};
pub(crate) use own_loop::replicas;
pub use progress::ProgressRenderer;
pub(crate) use run::{Plan, Run, Totals};
pub(crate) use worker::{Agenda, Memory, Observer, Worker};

pub use crate::sync::{
    BlockMomentumConfig, LocalSgdConfig, MomentumForm, Period, SyncMethod, SyncStatistics,
    SyncedOptimizer, Topology,
};
