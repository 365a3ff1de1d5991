//! Takes a job through its run.

use std::fs;

use burn::train::InferenceStep;
use parking_lot::Mutex;

use super::{
    Data, DataConfig, GroupConfig, Job, JobError, JobModel, Length, Matching, Metrics,
    export::replace,
    journal::{Journal, shown},
    load_matching,
    review::Reviews,
    weights::MODEL,
};
use crate::{
    comm::{Team, WorkerError},
    data::BlockLoader,
    optim::UpdaterError,
    params::{device, save},
    train::{
        Agenda, Checkpoint, Counter, Memory, Plan, Resumed, Run, SyncStatistics, Totals,
        TrainError, Workspace,
    },
};

/// What [`Job::train`] returns, the same on every rank but for `statistics`.
#[non_exhaustive]
pub struct Outcome<M> {
    /// The model, in inference mode.
    pub model: M,
    /// The average of its weights, if the updater keeps one.
    pub averaged: Option<M>,
    /// False if a signal has stopped the run. Then there is a checkpoint, but no final model or metrics.
    pub is_finished: bool,
    /// Those of the final model, such as `test_accuracy`, and of the average, such as `averaged_test_loss`.
    pub metrics: Metrics,
    /// The steps of the whole run.
    pub steps: usize,
    /// The samples of all workers in the whole run.
    pub samples_seen: u64,
    /// Those of each worker of this process, since it started.
    pub statistics: Vec<SyncStatistics>,
    /// What was found in the workspace.
    pub resumed: Resumed,
    /// What came of the `pretrained` files, which only a fresh run reads.
    pub pretrained: Option<Matching>,
}

/// What a net from the file adds to its job.
pub(super) struct Extras<'a, M, B> {
    pub groups: &'a [GroupConfig],
    pub counter: Option<Counter<B>>,
    pub memory: Option<Memory<M>>,
    pub description: Option<serde_json::Value>,
    /// Gets the number of workers, on rank 0 of a run that goes ahead.
    pub draw: Option<&'a dyn Fn(usize) -> Result<(), JobError>>,
}

impl<M, B> Extras<'_, M, B> {
    fn counting(counter: Option<Counter<B>>) -> Self {
        Self { groups: &[], counter, memory: None, description: None, draw: None }
    }
}

impl Job {
    /// Trains `model`, or goes on from the workspace's newest checkpoint. A run that is finished
    /// stays as it is. Under `mpirun`, call it on every rank.
    ///
    /// # Errors
    /// If the job cannot be run, the workspace is in use or holds another run, or training fails.
    pub fn train<M: JobModel<B>, B: Clone + 'static>(
        &self,
        model: M,
        data: &Data<B>,
    ) -> Result<Outcome<M>, JobError> {
        self.train_with(model, data, Extras::counting(None))
    }

    /// As [`train`](Self::train), where `samples` says how many a batch's loss is a mean over, such
    /// as its tokens. They weigh the workers, and are what periods and statistics count.
    ///
    /// # Errors
    /// As that.
    pub fn train_counting<M: JobModel<B>, B: Clone + 'static>(
        &self,
        model: M,
        data: &Data<B>,
        samples: impl Fn(&B) -> usize + Send + Sync + 'static,
    ) -> Result<Outcome<M>, JobError> {
        self.train_with(model, data, Extras::counting(Some(Box::new(samples))))
    }

    pub(super) fn train_with<M: JobModel<B>, B: Clone + 'static>(
        &self,
        mut model: M,
        data: &Data<B>,
        extras: Extras<M, B>,
    ) -> Result<Outcome<M>, JobError> {
        self.check()?;
        let config = &self.config;
        if data.train.num_items() == 0 {
            return Err(self.invalid(&["data", "train"], "the training data is empty"));
        }
        if config.predictions && data.test.is_none() {
            return Err(
                self.invalid(&["predictions"], "predictions are made of the `test` data: add that")
            );
        }
        let (updater, schedule) =
            self.optimizer(&model, extras.groups, BlockLoader::recognise(&*data.train).as_deref())?;
        let (team, devices) = (config.sync.team(&updater)?, self.devices()?);
        let held_out =
            (data.validation.is_some(), data.test.is_some(), config.batch_norm.is_some());
        team.agree_on(
            "its length or events",
            &(config.length, config.validate, config.test, held_out),
        )?;
        let workspace = Workspace::open(&team, &config.checkpoints())?;

        device(&model).seed(config.seed);
        let mut pretrained = None;
        if !config.pretrained.is_empty() && !Checkpoint::any_in(&config.workspace) {
            let (loaded, matching) =
                load_matching(model, &config.pretrained).inspect_err(|error| team.fail(error))?;
            (model, pretrained) = (loaded, Some(matching));
        }
        let plan = Plan {
            team: &team,
            config: &config.sync,
            devices: &devices,
            workspace: Some(&workspace),
            loader: data.train.clone(),
            batches_per_step: config.accumulate,
            counter: extras.counter.as_ref(),
            memory: extras.memory,
            description: Some(
                serde_json::json!({ "net": extras.description, "groups": config.groups }),
            ),
            epochs_done: 0,
        };
        let run =
            plan.start(model, &updater, &schedule).map_err(|error| self.refused_start(error))?;
        if let Some(draw) = extras.draw.filter(|_| team.rank() == 0) {
            draw(run.workers[0].synced.trainers).inspect_err(|error| team.fail(error))?;
        }
        let journal = Journal::open(&config.workspace, team.rank(), run.at.step)
            .inspect_err(|error| team.fail(error))?;
        let reviews =
            Reviews { config, data, journal: Mutex::new(journal), stretch: Mutex::default() };
        self.conduct(&team, run, &reviews, pretrained).inspect_err(|error| {
            drop(reviews.journal.lock().note(format_args!("error: {error}")));
            team.fail(error);
        })
    }

    /// Gives a line to what only the workers, who know the model, could refuse.
    fn refused_start(&self, error: TrainError) -> JobError {
        let TrainError::Worker(WorkerError::Failed { cause, .. }) = &error else {
            return error.into();
        };
        match cause.downcast_ref::<UpdaterError>() {
            Some(unsuited) if unsuited.setting() == "clip_norm" => {
                self.invalid(&["updater", "clip_norm"], unsuited)
            }
            Some(unsuited) => self.invalid(&["sync", unsuited.setting()], unsuited),
            None => error.into(),
        }
    }

    fn conduct<M: JobModel<B>, B: Clone + 'static>(
        &self,
        team: &Team,
        mut run: Run<M>,
        reviews: &Reviews<B>,
        pretrained: Option<Matching>,
    ) -> Result<Outcome<M>, JobError> {
        let journal = || reviews.journal.lock();
        journal().note(format_args!(
            "rank {} of {}, with the workers {:?}",
            team.rank(),
            team.ranks(),
            team.local_workers()
        ))?;
        journal().say(&run.resumed)?;
        pretrained.iter().try_for_each(|matching| journal().say(matching))?;
        let is_finished = self.train_epochs(team, &mut run, reviews)?;
        journal().bar.finish_and_clear();
        journal().plot()?;

        let steps = run.at.step;
        let Totals { model, averaged, samples_seen, statistics, resumed, .. } = run.finish()?;

        let mut outcome = Outcome {
            model,
            averaged,
            is_finished,
            metrics: Metrics::new(),
            steps,
            samples_seen,
            statistics,
            resumed,
            pretrained,
        };
        if is_finished {
            self.conclude(team, &mut outcome, reviews)?;
            journal().say(format_args!("finished at step {steps}: {}", shown(&outcome.metrics)))?;
        } else {
            journal()
                .say(format_args!("saved and stopped at step {steps}: the same command goes on"))?;
        }
        Ok(outcome)
    }

    /// Says whether the run has reached its length.
    fn train_epochs<M: JobModel<B>, B: 'static>(
        &self,
        team: &Team,
        run: &mut Run<M>,
        reviews: &Reviews<B>,
    ) -> Result<bool, JobError> {
        let items = run.shares.iter().map(|share| share.num_items()).sum::<usize>();
        let progress = |run: &Run<M>| match self.config.length {
            Length::Steps(steps) => (run.at.step, steps, 1),
            Length::Epochs(epochs) => (run.at.epochs, epochs, items),
        };
        let is_finished = |run: &Run<M>| progress(run).0 >= progress(run).1;
        reviews.stretch.lock().begin(run.at.epochs, run.at.step);
        review(run, reviews)?;
        if is_finished(run) {
            return Ok(true);
        }
        if team.rank() == 0 {
            self.save_resolved()?;
        }
        while !is_finished(run) && !run.is_stopped {
            let ((done, length, unit), first_step) = (progress(run), run.at.step);
            let bar = reviews.journal.lock().bar.clone();
            bar.set_length(length.saturating_mul(unit) as u64);
            bar.set_position(done.saturating_mul(unit) as u64);
            reviews.stretch.lock().begin(run.at.epochs + 1, first_step);
            let begins_epoch = run.at.ends_epoch || first_step == 0;
            run.train_epoch(reviews, reviews)?;
            let (at, statistics) = (run.at, run.workers[0].synced.statistics());
            if begins_epoch && at.step == first_step {
                return Err(self.invalid(&["data", "train"], "a whole epoch had no valid record"));
            }
            if self.config.display.is_due(at) || is_finished(run) {
                reviews.display(at.step, statistics)?;
            }
            reviews.journal.lock().note(format_args!("so far: {statistics}"))?;
            review(run, reviews)?;
            run.checkpoint(run.is_stopped || is_finished(run))?;
        }
        Ok(is_finished(run))
    }

    /// Refits, saves and judges the final models.
    fn conclude<M: JobModel<B>, B: Clone + 'static>(
        &self,
        team: &Team,
        outcome: &mut Outcome<M>,
        reviews: &Reviews<B>,
    ) -> Result<(), JobError> {
        let (config, data) = (&self.config, reviews.data);
        let averaged = outcome.averaged.as_mut().map(|model| (model, "averaged.bpk", "averaged_"));
        for (model, file, prefix) in [(&mut outcome.model, MODEL, "")].into_iter().chain(averaged) {
            if let Some(pass) = &config.batch_norm {
                let refitted = pass.clone().with_workers(config.sync.workers).run(
                    model,
                    data.train.clone(),
                    InferenceStep::step,
                )?;
                reviews.journal.lock().note(&refitted)?;
                *model = refitted.model;
            }
            if team.rank() == 0 {
                let path = config.workspace.join(file);
                save(model, &path).map_err(JobError::at(&path))?;
            }
            outcome.metrics.append(&mut self.judge(team, model, data, prefix)?);
        }
        if team.rank() == 0 {
            self.save_results(outcome.steps, &outcome.metrics)?;
        }
        self.predict(team, &outcome.model, data)
    }

    fn save_resolved(&self) -> Result<(), JobError> {
        let mut config = self.config.clone();
        config.data = config.data.as_ref().map(DataConfig::resolved);
        replace(&config.workspace.join("resolved.toml"), |path| {
            Ok(fs::write(path, toml::to_string(&config)?)?)
        })
    }
}

/// Runs the events at the end of an epoch, unless a signal leaves no time for them.
fn review<M: JobModel<B>, B: 'static>(
    run: &mut Run<M>,
    reviews: &Reviews<B>,
) -> Result<(), JobError> {
    if run.owes_review && !run.is_stopped {
        let at = run.at;
        run.on_workers(|comm, worker| reviews.attend(comm, worker, at))?;
        run.owes_review = false;
    }
    Ok(())
}
