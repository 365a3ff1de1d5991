//! The worker loop. It knows nothing of Burn's metrics, dashboard or checkpoints.

use burn::{
    data::dataloader::DataLoader,
    optim::{
        GradientsAccumulator, GradientsParams,
        lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler},
    },
    train::{InferenceStep, LearnerModel, TrainStep},
};

use super::courier::{Courier, Parcel};
use crate::{
    comm::{Comm, Failure},
    data::Batches,
    params::{Rows, device},
    sync::{SyncStatistics, Synced},
};

/// The validation batches that a worker sends to rank 0 at a time.
const BATCHES_PER_DELIVERY: usize = 8;

/// Gives the samples of a batch.
pub(super) type Counter<M> = Box<dyn Fn(&<M as TrainStep>::Input) -> usize + Send + Sync>;

/// Hears of each batch that a worker has processed.
pub(super) trait Observer<Output>: Sync {
    fn batch(
        &self,
        output: Output,
        records: usize,
        lr: Option<ModuleLearningRate>,
    ) -> Result<(), Failure>;

    fn interrupted(&self) -> bool;
}

/// What all workers do alike in an epoch.
pub(super) struct Routine<'a, M: LearnerModel> {
    pub batches_per_step: usize,
    pub counter: Option<&'a Counter<M>>,
    /// Gets worker 0's statistics.
    pub publish: &'a (dyn Fn(SyncStatistics) + Sync),
}

/// One replica, with an optimizer and a schedule that no other worker shares.
pub(super) struct Worker<M> {
    pub model: M,
    pub synced: Synced<M>,
    pub schedule: ModuleLrScheduler,
}

impl<M: LearnerModel> Worker<M> {
    /// Trains until every worker has used up its share, or one is interrupted. All replicas end equal.
    pub fn train_epoch(
        mut self,
        comm: &Comm,
        share: &dyn DataLoader<<M as TrainStep>::Input>,
        routine: &Routine<M>,
        observer: &impl Observer<<M as TrainStep>::Output>,
    ) -> Result<Self, Failure> {
        let publish = |statistics| {
            if comm.worker() == 0 {
                (routine.publish)(statistics)
            }
        };
        let (mut batches, mut arranged_at) = (Batches::new(share), None);
        self.synced.restart_clock();
        while !self.synced.stopped {
            // A sync packs the rows again.
            let statistics = self.synced.statistics();
            if arranged_at.replace(statistics.syncs) != Some(statistics.syncs) {
                self.model = Rows::Padded.arrange(self.model);
                publish(statistics);
            }
            let step = batches.by_ref().take(routine.batches_per_step);
            let Some((grads, lr, samples)) = self.gradients(comm, step, routine, observer)? else {
                break;
            };
            self.model = self.synced.step(comm, lr, self.model, grads, samples)?;
            if observer.interrupted() {
                self.synced.request_stop();
                break;
            }
        }
        self.model = Rows::Packed
            .arrange(self.synced.finish_epoch(comm, self.model, || self.schedule.step())?);
        publish(self.synced.statistics());
        Ok(self)
    }

    /// The summed gradients, the rate and the samples of one step, or `None` if it has no batch.
    fn gradients<E: Into<Failure>>(
        &mut self,
        comm: &Comm,
        batches: impl Iterator<Item = Result<(<M as TrainStep>::Input, usize), E>>,
        routine: &Routine<M>,
        observer: &impl Observer<<M as TrainStep>::Output>,
    ) -> Result<Option<(GradientsParams, ModuleLearningRate, usize)>, Failure> {
        let (mut sum, mut lr, mut samples) = (GradientsAccumulator::new(), None, 0);
        // All are read first, for a schedule that counts them.
        for (batch, records) in batches.collect::<Result<Vec<_>, _>>().map_err(Into::into)? {
            comm.check()?;
            samples += routine.counter.map_or(records, |count| count(&batch));
            let lr = lr.get_or_insert_with(|| self.schedule.step());
            let output = TrainStep::step(&self.model, batch);
            sum.accumulate(&self.model, output.grads);
            observer.batch(output.item, records, Some(lr.clone()))?;
        }
        Ok(lr.map(|lr| (sum.grads(), lr, samples)))
    }
}

/// Runs a model that is in inference mode over a share of the validation data. With a `courier`,
/// all ranks take part, and only rank 0's observer hears of the batches.
pub(super) fn validate<M: LearnerModel>(
    comm: &Comm,
    model: &M,
    share: &dyn DataLoader<<M as InferenceStep>::Input>,
    courier: Option<&Courier<<M as InferenceStep>::Output>>,
    observer: &impl Observer<<M as InferenceStep>::Output>,
) -> Result<(), Failure> {
    let mut batches = Batches::new(share).take_while(|_| !observer.interrupted()).fuse();
    loop {
        let (mut outgoing, mut count) = (Vec::new(), 0);
        for batch in batches.by_ref().take(BATCHES_PER_DELIVERY) {
            comm.check()?;
            let (batch, records) = batch?;
            let output = InferenceStep::step(model, batch);
            match courier.filter(|_| comm.team.rank() > 0) {
                Some(courier) => {
                    rmp_serde::encode::write(&mut outgoing, &(records, (courier.pack)(output)))?
                }
                None => observer.batch(output, records, None)?,
            }
            count += 1;
        }
        if let Some(courier) = courier {
            count = comm.all_gather(&[count])?.iter().sum();
            let mut incoming = &comm.send_to_first(outgoing)?[..];
            while !incoming.is_empty() {
                let (records, parcel): (usize, Parcel) = rmp_serde::from_read(&mut incoming)?;
                observer.batch(
                    (courier.unpack)(parcel, &device(model)).ok_or("an output came incomplete")?,
                    records,
                    None,
                )?;
            }
        }
        if count == 0 {
            // Without a meeting, a worker that stalls would have no deadline.
            return Ok(comm.shared(|| ()).map(drop)?);
        }
    }
}
