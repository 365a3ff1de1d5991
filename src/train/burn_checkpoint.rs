//! What the strategy needs around Burn's own checkpoints.

use std::sync::mpsc::{Sender, channel};

use burn::{
    optim::{OptimizerRecord, lr_scheduler::LrSchedulerRecord},
    train::{
        Learner, LearnerModel, LearningCheckpointer,
        checkpoint::{
            AsyncCheckpointer, Checkpoint, Checkpointer, CheckpointerError, KeepLastNCheckpoints,
        },
        metric::store::EventStoreClient,
    },
};

use crate::{comm::WorkerError, optim::Updater};

/// Keeps an optimizer's state from the disk if it has overflowed. The sync has checked the weights.
pub(super) fn check_finite(updater: &Updater) -> Result<(), WorkerError> {
    let pack = updater
        .to_pack()
        .map_err(|cause| WorkerError::Failed { worker: 0, cause: cause.into() })?;
    match pack.first_not_finite() {
        Some(path) => Err(WorkerError::NotFinite {
            worker: 0,
            parameter: format!("optimizer state of {path}"),
        }),
        None => Ok(()),
    }
}

/// Gets the optimizer and schedule out of a `Learner` that Burn has loaded a checkpoint into.
///
/// A `Learner` shows them only to a checkpointer, so this gives it one that saves into a channel.
pub(super) fn records<M: LearnerModel>(
    learner: &Learner<M>,
    store: &EventStoreClient,
) -> (OptimizerRecord, LrSchedulerRecord) {
    let ((models, _model), (optimizers, optimizer), (schedules, schedule)) =
        (channel(), channel(), channel());
    LearningCheckpointer::new(
        AsyncCheckpointer::new(Tap(models)),
        AsyncCheckpointer::new(Tap(optimizers)),
        AsyncCheckpointer::new(Tap(schedules)),
        Box::new(KeepLastNCheckpoints::new(1)),
    )
    .checkpoint(learner, 1, store);
    optimizer.recv().ok().zip(schedule.recv().ok()).expect("a checkpoint saves both records")
}

struct Tap<R>(Sender<R>);

impl<R: Checkpoint> Checkpointer<R> for Tap<R> {
    fn save(&self, _epoch: usize, record: R) -> Result<(), CheckpointerError> {
        self.0.send(record).map_err(|error| CheckpointerError::Unknown(error.to_string()))
    }

    fn delete(&self, _epoch: usize) -> Result<(), CheckpointerError> {
        Ok(())
    }

    fn restore(&self, _epoch: usize) -> Result<R, CheckpointerError> {
        Err(CheckpointerError::Unknown("records are passed on, not kept".into()))
    }
}
