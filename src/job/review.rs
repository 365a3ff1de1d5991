//! A job's events: displays, validations and tests, and the step at which it ends.

use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use parking_lot::Mutex;

use super::{
    Data, JobConfig, JobError, JobModel, Length, Scored,
    evaluate::evaluate,
    journal::{Entry, Journal},
    score::Tally,
};
use crate::{
    comm::{Comm, Failure},
    train::{Agenda, Moment, Observer, SyncStatistics, Worker},
};

pub(super) struct Reviews<'a, B> {
    pub config: &'a JobConfig,
    pub data: &'a Data<B>,
    pub journal: Mutex<Journal>,
    pub stretch: Mutex<Stretch>,
}

/// The training of this rank's workers since the last display.
#[derive(Default)]
pub(super) struct Stretch {
    epoch: usize,
    since: usize,
    tally: Tally,
    rate: f64,
    statistics: SyncStatistics,
}

impl Stretch {
    pub fn begin(&mut self, epoch: usize, step: usize) {
        (self.epoch, self.since) = (epoch, step);
    }
}

impl<B> Reviews<'_, B> {
    pub fn display(&self, step: usize, statistics: SyncStatistics) -> Result<(), JobError> {
        let mut stretch = self.stretch.lock();
        let mut metrics = Tally::means([std::mem::take(&mut stretch.tally)]);
        let earlier = std::mem::replace(&mut stretch.statistics, statistics);
        stretch.since = step;
        if metrics.is_empty() {
            return Ok(());
        }
        metrics.insert("rate".into(), stretch.rate);
        if statistics.max_staleness > 0 {
            metrics.insert("staleness".into(), statistics.since(&earlier).mean_staleness());
        }
        self.journal.lock().record(Entry {
            step,
            epoch: stretch.epoch,
            split: "train".into(),
            metrics,
        })
    }

    fn last_step(&self) -> usize {
        if let Length::Steps(steps) = self.config.length { steps } else { usize::MAX }
    }
}

impl<B, Output: Scored> Observer<Output> for Reviews<'_, B> {
    fn batch(
        &self,
        output: Output,
        records: usize,
        lr: Option<ModuleLearningRate>,
    ) -> Result<(), Failure> {
        let (scores, mut stretch) = (output.scores(), self.stretch.lock());
        stretch.tally.add(scores);
        stretch.rate = lr.map_or(0.0, |lr| lr.base());
        if let Length::Epochs(_) = self.config.length {
            self.journal.lock().bar.inc(records as u64);
        }
        Ok(())
    }

    fn interrupted(&self) -> bool {
        false
    }
}

impl<M: JobModel<B>, B: 'static> Agenda<M> for Reviews<'_, B> {
    fn stepped(&self, step: usize, statistics: SyncStatistics) -> Result<(), Failure> {
        if let Length::Steps(_) = self.config.length {
            self.journal.lock().bar.set_position(step as u64);
        }
        let is_due = self.config.display.next(self.stretch.lock().since) <= step;
        if is_due { Ok(self.display(step, statistics)?) } else { Ok(()) }
    }

    fn next_pause(&self, step: usize) -> usize {
        let events =
            [(self.config.validate, &self.data.validation), (self.config.test, &self.data.test)];
        events
            .iter()
            .filter(|(_, data)| data.is_some())
            .map(|(every, _)| every.next(step))
            .fold(self.last_step(), usize::min)
    }

    fn attend(&self, comm: &Comm, worker: &Worker<M>, at: Moment) -> Result<bool, Failure> {
        let events = [
            ("validation", self.config.validate, &self.data.validation),
            ("test", self.config.test, &self.data.test),
        ];
        for (split, every, loader) in events {
            let Some(loader) = loader.as_ref().filter(|_| every.is_due(at)) else { continue };
            let model = if at.ends_epoch {
                worker.synced.whole(comm, &worker.model)?
            } else {
                worker.synced.common(comm, &worker.model)?
            };
            let metrics = evaluate(comm, &model, &**loader)?;
            if comm.leads_process() {
                let epoch = self.stretch.lock().epoch;
                self.journal.lock().record(Entry {
                    step: at.step,
                    epoch,
                    split: split.into(),
                    metrics,
                })?;
            }
        }
        Ok(at.step >= self.last_step())
    }
}
