//! The Burn training strategy: runs the workers epoch by epoch, and Burn's services in between.

use std::sync::Arc;

use burn::{
    data::dataloader::DataLoader,
    optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler,
    train::{
        EventProcessorTraining, Learner, LearnerEvent, LearnerModel, SupervisedLearningStrategy,
        SupervisedTrainingEventProcessor, TrainLoader, TrainingComponents, ValidLoader,
    },
};
use parking_lot::Mutex;

use super::{
    LocalSgd, Resumed, TrainError, burn_checkpoint,
    checkpoint::Workspace,
    courier::Courier,
    events::Split,
    run::{Plan, Run, Totals},
    validate::validate,
    worker::{Agenda, Worker},
};
use crate::{
    comm::{Comm, Failure, Team},
    data::{self, whole_shares},
    optim::{Updater, UpdaterError},
    params::training_device,
    sync::{SyncMethod, SyncStatistics},
};

/// Holds the optimizer and schedule itself, because Burn's `Learner` gives no access to them.
pub(super) struct Strategy<M: LearnerModel> {
    pub settings: LocalSgd<M>,
    pub team: Team,
    pub workspace: Option<Workspace>,
    pub updater: Updater,
    pub schedule: ModuleLrScheduler,
    /// What `fit` has no way to return.
    pub outcome: Mutex<Option<Result<Totals<M>, TrainError>>>,
}

/// Gives the sync metrics worker 0's statistics.
impl<M> Agenda<M> for Mutex<SyncStatistics> {
    fn stepped(&self, _step: usize, statistics: SyncStatistics) -> Result<(), Failure> {
        *self.lock() = statistics;
        Ok(())
    }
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
        let outcome = self.run(&mut components, &learner, train, valid, starting_epoch);
        let model =
            outcome.as_ref().map_or_else(|_| learner.model(), |totals| totals.model.clone());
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
    ) -> Result<Totals<M>, TrainError> {
        let (team, LocalSgd { config, counter, devices, latest, .. }) =
            (&self.team, &self.settings);
        team.agree("its number of epochs", components.num_epochs as u64)?;
        team.agree("its validation data", data::fingerprint(&*valid))?;
        let plan = Plan {
            team,
            config,
            devices,
            workspace: self.workspace.as_ref(),
            loader: train.clone(),
            batches_per_step: components.grad_accumulation.unwrap_or(1),
            counter: counter.as_ref(),
            memory: None,
            description: None,
            epochs_done: starting_epoch - 1,
        };
        let (mut updater, mut schedule) = (self.updater.clone(), self.schedule.clone());
        if components.checkpoint.is_some() {
            let (optimizer_record, schedule_record) =
                burn_checkpoint::records(learner, &components.event_store);
            (updater, schedule) =
                (updater.load_record(optimizer_record), schedule.load_record(schedule_record));
        }
        let mut run = plan.start(learner.model(), &updater, &schedule)?;

        let is_scattered = matches!(config.method, SyncMethod::Servers(_))
            || !run.workers[0].synced.splits().is_empty();
        if components.checkpointer.is_some() && is_scattered {
            let remedy =
                "Burn's has no place for the state of servers or split layers, so use `checkpointing`".into();
            return Err(UpdaterError::Unsuited { setting: "checkpointer", remedy }.into());
        }

        let mut is_over = team.any(team.rank() == 0 && catch_up(components, &run));
        while !is_over && (run.owes_review || run.at.epochs < components.num_epochs) {
            let TrainingComponents { event_processor, interrupter, .. } = components;
            if !run.owes_review {
                let sink =
                    (team.rank() == 0).then_some(|event| event_processor.process_train(event));
                let split = Split::start(
                    run.at.epochs + 1,
                    train.num_items(),
                    items(&run.shares),
                    interrupter,
                    sink,
                );
                run.train_epoch(&split, &**latest)?;
                // Burn's thread reads these for the epoch's line once it hears of the end.
                *latest.lock() = run.workers[0].synced.statistics();
                split.end();
            }
            let stop = if team.any(run.is_stopped || interrupter.should_stop()) {
                Ok(true)
            } else {
                self.review_epoch(components, &mut run, &valid)
            };
            let stop = components.interrupter.error().map_or(stop, |error| Err(error.into()));
            is_over = team.any(stop.inspect_err(|error| team.fail(error))?);
            run.checkpoint(is_over || run.at.epochs == components.num_epochs)?;
        }
        run.finish()
    }

    /// Validates, and serves Burn's checkpointer. Rank 0, whose metrics have seen it all, says whether to stop.
    fn review_epoch(
        &self,
        components: &mut TrainingComponents<M>,
        run: &mut Run<M>,
        valid: &ValidLoader<M>,
    ) -> Result<bool, TrainError> {
        let (epoch, models) = (
            run.at.epochs,
            run.on_workers(|comm, worker| Ok(worker.synced.whole(comm, &worker.model)?))?,
        );
        self.validate(components, models, valid, epoch)?;
        let interrupted = self.team.any(components.interrupter.should_stop());
        run.owes_review = interrupted;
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
            let Worker { model, synced, schedule, .. } = &run.workers[0];
            burn_checkpoint::check_finite(synced.updater())?;
            let learner =
                Learner::new(model.clone(), synced.updater().optimizer.clone(), schedule.clone());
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
        models: Vec<M>,
        valid: &ValidLoader<M>,
        epoch: usize,
    ) -> Result<(), TrainError> {
        let (team, TrainingComponents { event_processor, interrupter, .. }) =
            (&self.team, components);
        let courier = Courier::find().filter(|_| team.ranks() > 1);
        if courier.is_none() && team.rank() != 0 {
            return Ok(());
        }
        let sharing = if courier.is_some() { team.workers() } else { models.len() };
        let shares = whole_shares(
            &**valid,
            team.local_workers(),
            sharing,
            &training_device(&models[0]).inner(),
        )?;
        let sink = (team.rank() == 0).then_some(|event| event_processor.process_valid(event));
        let split = Split::start(epoch, valid.num_items(), valid.num_items(), interrupter, sink);
        let inputs = models.into_iter().zip(shares);
        team.run_here(inputs, |comm: &Comm, (model, share)| {
            validate(
                comm,
                &model,
                &*share.to_device(&training_device(&model).inner()),
                courier,
                &split,
            )
        })?;
        split.end();
        Ok(())
    }
}

/// Tells the user and Burn's services where a resumed run is. Says whether it had stopped early.
fn catch_up<M: LearnerModel>(components: &mut TrainingComponents<M>, run: &Run<M>) -> bool {
    if run.resumed == Resumed::default() {
        return false;
    }
    tracing::info!("{}", run.resumed);
    // Burn sends the log to a file.
    eprintln!("{}", run.resumed);
    let TrainingComponents { event_processor, interrupter, early_stopping, event_store, .. } =
        components;
    interrupter.fail_on_error(event_processor.process_train(LearnerEvent::Start {
        total_epochs: components.num_epochs,
        starting_epoch: run.at.epochs + 1,
        label: components.label.clone(),
    }));
    // The rule learns its best epoch again from Burn's metric logs.
    let mut stops =
        |epoch| early_stopping.as_mut().is_some_and(|rule| rule.should_stop(epoch, event_store));
    let reviewed = run.at.epochs - usize::from(run.owes_review);
    (1..=reviewed).fold(false, |_, epoch| stops(epoch)) && run.at.ends_epoch && !run.owes_review
}

fn items<O>(shares: &[Arc<dyn DataLoader<O>>]) -> usize {
    shares.iter().map(|share| share.num_items()).sum()
}
