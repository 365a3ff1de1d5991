//! The Burn training strategy: runs the workers epoch by epoch, and Burn's services in between.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use burn::{
    data::dataloader::DataLoader,
    optim::{ModuleOptimizer, lr_scheduler::module_lr_scheduler::ModuleLrScheduler},
    train::{
        EventProcessorTraining, Learner, LearnerEvent, LearnerModel, SupervisedLearningStrategy,
        SupervisedTrainingEventProcessor, TrainLoader, TrainingComponents, ValidLoader,
    },
};
use parking_lot::Mutex;

use super::{
    TrainError,
    events::Split,
    resume,
    worker::{Rhythm, Worker, validate},
};
use crate::{
    comm::Team,
    data::{self, BlockLoader, shares, whole_shares},
    params::{self, replica, training_device},
    sync::Averaging,
};

/// Holds the optimizer and schedule itself, because Burn's `Learner` gives no access to them.
pub(super) struct Strategy {
    pub team: Team,
    pub optimizer: ModuleOptimizer,
    pub schedule: ModuleLrScheduler,
    pub steps_per_sync: u64,
    /// What `fit` has no way to return.
    pub outcome: Mutex<Result<Totals, TrainError>>,
}

#[derive(Default)]
pub(super) struct Totals {
    pub samples_seen: u64,
    pub training_time: Duration,
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Strategy {
    fn fit(
        &self,
        mut components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        starting_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let (model, outcome) =
            match self.run(&mut components, &learner, train, valid, starting_epoch) {
                Ok((model, totals)) => (model, Ok(totals)),
                Err(error) => (learner.model(), Err(error)),
            };
        *self.outcome.lock() = outcome;
        (model, components.event_processor)
    }
}

impl Strategy {
    fn run<M: LearnerModel>(
        &self,
        components: &mut TrainingComponents<M>,
        learner: &Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        starting_epoch: usize,
    ) -> Result<(M, Totals), TrainError> {
        let team = &self.team;
        let rhythm = Rhythm {
            batches_per_step: components.grad_accumulation.unwrap_or(1),
            steps_per_sync: self.steps_per_sync,
        };
        team.agree("its sync period", rhythm.steps_per_sync)?;
        team.agree("its gradient accumulation", rhythm.batches_per_step as u64)?;
        team.agree("its first epoch", starting_epoch as u64)?;
        team.agree("its number of epochs", components.num_epochs as u64)?;
        team.agree("its data, seed, window or batch size", data::fingerprint(&*train))?;
        let mut workers = self.start_workers(components, learner)?;

        let block_loader = BlockLoader::recognise(&*train);
        if let Some(loader) =
            block_loader.as_ref().filter(|loader| loader.epoch() + 1 < starting_epoch)
        {
            loader.set_epoch(starting_epoch - 1);
        }
        let shares = shares(
            &*train,
            team.local_workers(),
            team.workers(),
            &training_device(&workers[0].model),
        )?;
        let mut training_time = Duration::ZERO;

        for epoch in starting_epoch..=components.num_epochs {
            let start = Instant::now();
            let TrainingComponents { event_processor, interrupter, .. } = components;
            let sink = (team.rank() == 0).then_some(|event| event_processor.process_train(event));
            let split = Split::start(epoch, train.num_items(), items(&shares), interrupter, sink);
            workers = team.run(workers.into_iter().zip(&shares), |comm, (worker, share)| {
                worker.train_epoch(comm, &**share, &rhythm, &split)
            })?;
            split.end();
            training_time += start.elapsed();
            if let Some(loader) = &block_loader {
                loader.set_epoch(loader.epoch() + 1);
            }

            let interrupted = team.any(interrupter.should_stop());
            let stop = if interrupted || team.rank() != 0 {
                Ok(interrupted)
            } else {
                self.review_epoch(components, &workers, &valid, epoch)
            };
            let stop = components.interrupter.error().map_or(stop, |error| Err(error.into()));
            if team.any(stop.inspect_err(|error| team.fail(error))?) {
                break;
            }
        }
        let Worker { model, samples_seen, .. } = workers.swap_remove(0);
        Ok((model, Totals { samples_seen, training_time }))
    }

    /// This rank's workers, with the weights of rank 0.
    fn start_workers<M: LearnerModel>(
        &self,
        components: &TrainingComponents<M>,
        learner: &Learner<M>,
    ) -> Result<Vec<Worker<M>>, TrainError> {
        let (mut optimizer, mut schedule) = (self.optimizer.clone(), self.schedule.clone());
        if components.checkpoint.is_some() {
            let (optimizer_record, schedule_record) =
                resume::records(learner, &components.event_store);
            (optimizer, schedule) =
                (optimizer.load_record(optimizer_record), schedule.load_record(schedule_record));
        }
        let model = replica(&learner.model());
        self.team.agree("its model", params::fingerprint(&model))?;
        let averaging = Averaging::new(&model);

        let replicas: Vec<_> = self.team.local_workers().map(|_| replica(&model)).collect();
        Ok(self.team.run(replicas, |comm, model| {
            Ok(Worker {
                model: averaging.broadcast(comm, model)?,
                optimizer: optimizer.clone(),
                schedule: schedule.clone(),
                averaging: averaging.clone(),
                samples_seen: 0,
            })
        })?)
    }

    /// Validates and checkpoints, and says whether to stop. Only rank 0 does so: Burn's metrics
    /// cannot be merged across processes, and early stopping must see all the validation data.
    fn review_epoch<M: LearnerModel>(
        &self,
        components: &mut TrainingComponents<M>,
        workers: &[Worker<M>],
        valid: &ValidLoader<M>,
        epoch: usize,
    ) -> Result<bool, TrainError> {
        let TrainingComponents { event_processor, interrupter, event_store, .. } = components;
        let Worker { model, optimizer, schedule, .. } = &workers[0];

        let shares = whole_shares(
            &**valid,
            0..workers.len(),
            workers.len(),
            &training_device(model).inner(),
        )?;
        let sink = Some(|event| event_processor.process_valid(event));
        let split = Split::start(epoch, valid.num_items(), items(&shares), interrupter, sink);
        let models = workers.iter().map(|worker| worker.model.valid());
        self.team.run(models.zip(shares), |comm, (model, share)| {
            validate(comm, &model, &*share, &split)
        })?;
        split.end();

        interrupter.fail_on_error(event_processor.process_train(LearnerEvent::EndEpoch(epoch)));
        interrupter.fail_on_error(event_processor.flush());
        if interrupter.should_stop() {
            return Ok(true);
        }
        if let Some(checkpointer) = &mut components.checkpointer {
            let learner = Learner::new(model.clone(), optimizer.clone(), schedule.clone());
            checkpointer.checkpoint(&learner, epoch, event_store);
        }
        Ok(components
            .early_stopping
            .as_mut()
            .is_some_and(|rule| rule.should_stop(epoch, event_store)))
    }
}

fn items<O>(shares: &[Arc<dyn DataLoader<O>>]) -> usize {
    shares.iter().map(|share| share.num_items()).sum()
}
