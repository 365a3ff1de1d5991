//! The worker loop. It knows nothing of metrics or dashboards.

use std::{iter, sync::Arc};

use burn::{
    data::dataloader::DataLoader,
    optim::{
        GradientsAccumulator, GradientsParams,
        lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler},
    },
    train::{LearnerModel, TrainStep},
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Moment,
    checkpoint::{Place, Signals, Writer},
    feed::{Counter, Fed, Feed},
};
use crate::{
    comm::{Comm, Failure, WorkerError},
    params::{Pack, Rows, device},
    sync::{Rest, SyncStatistics, Synced},
};

pub(super) type Loader<M> = Arc<dyn DataLoader<<M as TrainStep>::Input>>;

/// Saves and restores what a model carries from batch to batch outside its parameters.
pub(crate) struct Memory<M> {
    pub save: fn(&M) -> Pack,
    /// It gets what all workers saved.
    pub load: fn(&M, Vec<Pack>),
}

impl<M> Clone for Memory<M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for Memory<M> {}

/// Hears of each batch that a worker has processed.
pub(crate) trait Observer<Output>: Sync {
    fn batch(
        &self,
        output: Output,
        records: usize,
        lr: Option<ModuleLearningRate>,
    ) -> Result<(), Failure>;

    fn interrupted(&self) -> bool;
}

/// What a run does besides training.
pub(crate) trait Agenda<M>: Sync {
    /// Hears that worker 0 has taken a step of the run.
    fn stepped(&self, step: usize, statistics: SyncStatistics) -> Result<(), Failure>;

    /// The first step after `step` at which it needs all workers to pause.
    fn next_pause(&self, _step: usize) -> usize {
        usize::MAX
    }

    /// All workers call it in each pause within an epoch. Says whether the run ends here.
    fn attend(&self, _comm: &Comm, _worker: &Worker<M>, _at: Moment) -> Result<bool, Failure> {
        Ok(false)
    }
}

/// What all workers do alike in an epoch.
pub(super) struct Routine<'a, M: LearnerModel> {
    pub batches_per_step: usize,
    pub counter: Option<&'a Counter<<M as TrainStep>::Input>>,
    /// The epochs before this one.
    pub epochs: usize,
    /// Seeds Burn's generator anew for each step, because its state cannot be saved.
    pub seed: Option<u64>,
    pub writer: Option<&'a Writer>,
    pub signals: Option<&'a Signals>,
}

/// One replica, with an optimizer and a schedule that no other worker shares.
pub(crate) struct Worker<M> {
    pub model: M,
    pub synced: Synced<M>,
    pub(super) schedule: ModuleLrScheduler,
    /// Its own, in the whole run.
    pub samples: u64,
    /// The steps of the run at the last pause, and at the start of the epoch.
    pub(super) step: usize,
    pub(super) first_step: usize,

    /// Where it takes up its share.
    pub(super) place: Place,
    pub(super) memory: Option<Memory<M>>,
}

impl<M: LearnerModel> Worker<M> {
    pub(super) fn new(model: M, synced: Synced<M>, schedule: ModuleLrScheduler) -> Self {
        Self {
            model,
            synced,
            schedule,
            samples: 0,
            step: 0,
            first_step: 0,

            place: Place::default(),
            memory: None,
        }
    }

    /// Trains until every worker has used up its share, or the run is stopped, and says which.
    /// All replicas end equal.
    pub(super) fn train_epoch(
        mut self,
        comm: &Comm,
        (share, filler): (&Loader<M>, Option<&Loader<M>>),
        routine: &Routine<M>,
        observer: &impl Observer<<M as TrainStep>::Output>,
        agenda: &impl Agenda<M>,
    ) -> Result<(Self, Moment, bool), Failure> {
        let place = std::mem::take(&mut self.place);
        let mut feed = Feed::new(&**share, place, routine.counter, filler.map(|filler| &**filler))?;
        self.synced.restart_clock();
        loop {
            let checkpoint =
                routine.writer.map_or(usize::MAX, |writer| writer.config.every.next(self.step));
            let until = (agenda.next_pause(self.step).min(checkpoint) - self.first_step) as u64;
            self = self.train_until(comm, until, &mut feed, routine, observer, agenda)?;
            let is_spent = feed.is_spent(comm)?;
            let (model, rest) =
                self.synced.rest(comm, self.model, until, is_spent, || self.schedule.step())?;
            self.model = model;
            let (steps, mut stops, ends_epoch) = match rest {
                Rest::GoOn => continue,
                Rest::Paused { steps, stopping } => (steps, stopping, false),
                Rest::EpochOver { steps, stopping } => (steps, stopping, true),
            };
            let (step, epochs) =
                (self.first_step + steps as usize, routine.epochs + usize::from(ends_epoch));
            let at =
                Moment { step, since: std::mem::replace(&mut self.step, step), epochs, ends_epoch };
            if ends_epoch {
                self.first_step = step;
            } else {
                stops |= agenda.attend(comm, &self, at)?;
                if let Some(writer) =
                    routine.writer.filter(|writer| stops || writer.config.every.is_due(at))
                {
                    writer.save(comm, &self, feed.place(), at, false)?;
                }
                if !stops {
                    continue;
                }
                self = self.close(comm)?;
            }
            self.model = Rows::Packed.arrange(self.model);
            return Ok((self, at, stops));
        }
    }

    /// Ends the run from a pause, with equal replicas.
    pub(super) fn close(mut self, comm: &Comm) -> Result<Self, WorkerError> {
        self.model = self.synced.close(comm, self.model, || self.schedule.step())?;
        Ok(self)
    }

    /// Takes steps until it has no more data, or must wait for the others to pause.
    fn train_until(
        mut self,
        comm: &Comm,
        until: u64,
        feed: &mut Feed<<M as TrainStep>::Input>,
        routine: &Routine<M>,
        observer: &impl Observer<<M as TrainStep>::Output>,
        agenda: &impl Agenda<M>,
    ) -> Result<Self, Failure> {
        let (device, mut arranged_at) = (device(&self.model), None);
        while !feed.is_spent(comm)? && !self.synced.must_rest(until) {
            // A sync packs the rows again.
            let syncs = self.synced.statistics().syncs;
            if arranged_at.replace(syncs) != Some(syncs) {
                self.model = Rows::Padded.arrange(self.model);
            }
            let step = self.first_step + self.synced.epoch_steps() as usize + 1;
            if let Some(seed) = routine.seed {
                device.seed(xxh3_64_with_seed(
                    bytemuck::bytes_of(&[comm.worker() as u64, step as u64]),
                    seed,
                ));
            }
            // All are read first, for a schedule that counts them.
            let batches = iter::from_fn(|| feed.next(comm).transpose())
                .take(routine.batches_per_step)
                .collect::<Result<_, _>>()?;
            let Some((grads, lr, samples)) = self.gradients(comm, batches, observer)? else {
                break;
            };
            let is_cut_off = routine.signals.is_some_and(Signals::has_come)
                || routine.writer.is_some_and(Writer::has_failed);
            if is_cut_off || observer.interrupted() {
                self.synced.request_stop();
            }
            self.model = self.synced.step(comm, lr, self.model, grads, samples)?;
            self.samples += samples as u64;

            if comm.worker() == 0 {
                agenda.stepped(step, self.synced.statistics())?;
            }
        }
        Ok(self)
    }

    /// The summed gradients, the rate and the samples of one step, or `None` if it has no batch.
    fn gradients(
        &mut self,
        comm: &Comm,
        batches: Vec<Fed<<M as TrainStep>::Input>>,
        observer: &impl Observer<<M as TrainStep>::Output>,
    ) -> Result<Option<(GradientsParams, ModuleLearningRate, usize)>, Failure> {
        let (mut sum, mut lr, mut total) = (GradientsAccumulator::new(), None, 0);
        for Fed { batch, records, samples, group } in batches {
            comm.check()?;
            total += samples;
            let lr = lr.get_or_insert_with(|| self.schedule.step());
            let step = || TrainStep::step(&self.model, batch);
            let output = match group {
                Some(group) => group.during(step)?,
                None => step(),
            };
            if records > 0 {
                observer.batch(output.item, records, Some(lr.clone()))?;
            }
            sum.accumulate(&self.model, output.grads);
        }
        Ok(lr.map(|lr| (sum.grads(), lr, total)))
    }
}
