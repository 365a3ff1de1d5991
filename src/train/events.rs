//! Turns the workers' batches into the events that drive Burn's metrics and dashboard.

use burn::{
    data::dataloader::Progress,
    optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate,
    train::{EventProcessorError, Interrupter, LearnerEvent, TrainingItem},
};
use parking_lot::Mutex;

use super::worker::Observer;
use crate::comm::Failure;

type Sink<'a, Output> =
    Box<dyn FnMut(LearnerEvent<Output>) -> Result<(), EventProcessorError> + Send + 'a>;

/// The training or the validation of one epoch, as one stream of events from all local workers.
pub(super) struct Split<'a, Output> {
    epoch: usize,
    interrupter: &'a Interrupter,
    /// The items of all ranks, and of this one. Ranks keep pace, so its progress stands for all.
    total_items: usize,
    local_items: usize,
    stream: Mutex<Stream<'a, Output>>,
}

struct Stream<'a, Output> {
    /// `None` on ranks that keep no metrics, because they would write over rank 0's files.
    sink: Option<Sink<'a, Output>>,
    batches: usize,
    items: usize,
}

impl<'a, Output> Split<'a, Output> {
    pub fn start(
        epoch: usize,
        total_items: usize,
        local_items: usize,
        interrupter: &'a Interrupter,
        sink: Option<
            impl FnMut(LearnerEvent<Output>) -> Result<(), EventProcessorError> + Send + 'a,
        >,
    ) -> Self {
        let stream = Stream { sink: sink.map(|sink| Box::new(sink) as _), batches: 0, items: 0 };
        let split =
            Self { epoch, interrupter, total_items, local_items, stream: Mutex::new(stream) };
        split.announce(LearnerEvent::StartSplit { epoch_number: epoch, total_items });
        split
    }

    pub fn end(self) {
        self.announce(LearnerEvent::EndSplit(self.epoch));
    }

    fn announce(&self, event: LearnerEvent<Output>) {
        if let Some(sink) = &mut self.stream.lock().sink {
            self.interrupter.fail_on_error(sink(event));
        }
    }
}

impl<Output> Observer<Output> for Split<'_, Output> {
    fn batch(
        &self,
        output: Output,
        records: usize,
        lr: Option<ModuleLearningRate>,
    ) -> Result<(), Failure> {
        let Stream { sink: Some(sink), batches, items } = &mut *self.stream.lock() else {
            return Ok(());
        };
        *batches += 1;
        *items += records;
        let done = *items as u128 * self.total_items as u128 / self.local_items.max(1) as u128;
        let progress = Progress::new(
            self.total_items.min(done as usize),
            self.total_items,
            Some("items".into()),
        );
        Ok(sink(LearnerEvent::ProcessedItem(TrainingItem::new(
            output,
            progress,
            Some(*batches),
            lr,
        )))?)
    }

    fn interrupted(&self) -> bool {
        self.interrupter.should_stop()
    }
}
