//! The Burn training strategy: runs the workers epoch by epoch, and Burn's services in between.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use burn::{
    data::dataloader::DataLoader,
    optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler,
    train::{
        EventProcessorTraining, Learner, LearnerEvent, LearnerModel, SupervisedLearningStrategy,
        SupervisedTrainingEventProcessor, TrainLoader, TrainStep, TrainingComponents, ValidLoader,
    },
};
use parking_lot::Mutex;

use super::{
    LocalSgd, TrainError, checkpoint,
    courier::Courier,
    events::Split,
    own_loop::replicas,
    worker::{Routine, Worker, validate},
};
use crate::{
    comm::{Comm, Team},
    data::{self, BlockLoader, shares, whole_shares},
    norm,
    optim::Updater,
    params::training_device,
    sync::{SyncStatistics, Synced},
};

/// Holds the optimizer and schedule itself, because Burn's `Learner` gives no access to them.
pub(super) struct Strategy<M: LearnerModel> {
    pub settings: LocalSgd<M>,
    pub team: Team,
    pub updater: Updater,
    pub schedule: ModuleLrScheduler,
    /// What `fit` has no way to return.
    pub outcome: Mutex<Option<Result<Totals<M>, TrainError>>>,
}

pub(super) struct Totals<M> {
    pub averaged: Option<M>,
    pub statistics: Vec<SyncStatistics>,
    pub training_time: Duration,
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Strategy<M> {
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
        *self.outcome.lock() = Some(outcome);
        (model, components.event_processor)
    }
}

impl<M: LearnerModel> Strategy<M> {
    fn run(
        &self,
        components: &mut TrainingComponents<M>,
        learner: &Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        starting_epoch: usize,
    ) -> Result<(M, Totals<M>), TrainError> {
        let (team, LocalSgd { counter, latest, .. }) = (&self.team, &self.settings);
        let routine = Routine {
            batches_per_step: components.grad_accumulation.unwrap_or(1),
            counter: counter.as_ref(),
            publish: &|statistics| *latest.lock() = statistics,
        };
        team.agree("its gradient accumulation", routine.batches_per_step as u64)?;
        team.agree("its first epoch", starting_epoch as u64)?;
        team.agree("its number of epochs", components.num_epochs as u64)?;
        team.agree("its data, seed, window or batch size", data::fingerprint(&*train))?;
        team.agree("its validation data", data::fingerprint(&*valid))?;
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
                worker.train_epoch(comm, &**share, &routine, &split)
            })?;
            split.end();
            training_time += start.elapsed();
            let interrupted = team.any(interrupter.should_stop());
            if let Some(loader) = block_loader.as_ref().filter(|_| !interrupted) {
                loader.set_epoch(loader.epoch() + 1);
            }

            let stop = if interrupted {
                Ok(true)
            } else {
                self.review_epoch(components, &workers, &valid, epoch)
            };
            let stop = components.interrupter.error().map_or(stop, |error| Err(error.into()));
            if team.any(stop.inspect_err(|error| team.fail(error))?) {
                break;
            }
        }

        let mut ends = team.run(workers, |comm, Worker { model, synced, .. }| {
            let refit = |averaged| {
                norm::refit(comm, averaged, &*train, |model, batch| TrainStep::step(model, batch))
            };
            Ok((synced.averaged(comm, &model)?.map(refit).transpose()?, synced.statistics(), model))
        })?;
        let statistics = ends.iter().map(|(_, statistics, _)| *statistics).collect();
        let (averaged, _, model) = ends.swap_remove(0);
        Ok((model, Totals { averaged, statistics, training_time }))
    }

    /// This rank's workers, with the weights of rank 0.
    fn start_workers(
        &self,
        components: &TrainingComponents<M>,
        learner: &Learner<M>,
    ) -> Result<Vec<Worker<M>>, TrainError> {
        let (mut updater, mut schedule) = (self.updater.clone(), self.schedule.clone());
        if components.checkpoint.is_some() {
            let (optimizer_record, schedule_record) =
                checkpoint::records(learner, &components.event_store);
            (updater, schedule) =
                (updater.load_record(optimizer_record), schedule.load_record(schedule_record));
        }
        let config = &self.settings.config;
        Ok(self.team.run(replicas(&self.team, learner.model())?, |comm, model| {
            let (model, synced) = Synced::start(comm, config, model, updater.clone(), M::optimize)?;
            Ok(Worker { model, synced, schedule: schedule.clone() })
        })?)
    }

    /// Validates and checkpoints. Rank 0, whose metrics have seen all of that, says whether to stop.
    fn review_epoch(
        &self,
        components: &mut TrainingComponents<M>,
        workers: &[Worker<M>],
        valid: &ValidLoader<M>,
        epoch: usize,
    ) -> Result<bool, TrainError> {
        self.validate(components, workers, valid, epoch)?;
        let interrupted = self.team.any(components.interrupter.should_stop());
        if interrupted || self.team.rank() != 0 {
            return Ok(interrupted);
        }
        let TrainingComponents { event_processor, interrupter, event_store, .. } = components;
        interrupter.fail_on_error(event_processor.process_train(LearnerEvent::EndEpoch(epoch)));
        interrupter.fail_on_error(event_processor.flush());
        if interrupter.should_stop() {
            return Ok(true);
        }
        if let Some(checkpointer) = &mut components.checkpointer {
            let Worker { model, synced, schedule } = &workers[0];
            checkpoint::check_finite(model, &synced.updater)?;
            let learner =
                Learner::new(model.clone(), synced.updater.optimizer.clone(), schedule.clone());
            checkpointer.checkpoint(&learner, epoch, event_store);
        }
        Ok(components
            .early_stopping
            .as_mut()
            .is_some_and(|rule| rule.should_stop(epoch, event_store)))
    }

    /// Shares the data among all workers if their outputs can be sent, and else among rank 0's.
    fn validate(
        &self,
        components: &mut TrainingComponents<M>,
        workers: &[Worker<M>],
        valid: &ValidLoader<M>,
        epoch: usize,
    ) -> Result<(), TrainError> {
        let (team, TrainingComponents { event_processor, interrupter, .. }) =
            (&self.team, components);
        let courier = Courier::find().filter(|_| team.ranks() > 1);
        if courier.is_none() && team.rank() != 0 {
            return Ok(());
        }
        let sharing = if courier.is_some() { team.workers() } else { workers.len() };
        let shares = whole_shares(
            &**valid,
            team.local_workers(),
            sharing,
            &training_device(&workers[0].model).inner(),
        )?;
        let sink = (team.rank() == 0).then_some(|event| event_processor.process_valid(event));
        let split = Split::start(epoch, valid.num_items(), valid.num_items(), interrupter, sink);
        let inputs = workers.iter().map(|worker| worker.model.valid()).zip(shares);
        team.run_here(inputs, |comm: &Comm, (model, share)| {
            validate(comm, &model, &*share, courier, &split)
        })?;
        split.end();
        Ok(())
    }
}

fn items<O>(shares: &[Arc<dyn DataLoader<O>>]) -> usize {
    shares.iter().map(|share| share.num_items()).sum()
}
