//! Runs a model over held-out data, on all workers.

use std::path::Path;

use burn::{data::dataloader::DataLoader, train::InferenceStep};

use super::{Data, Job, JobError, JobModel, Metrics, Scored, score::Tally, write_csv};
use crate::{
    comm::{Comm, Failure, Team},
    data::{Batches, whole_shares},
    params::device,
    train::replicas,
};

/// Each record counts once, and all workers get the result. `model` is in inference mode.
pub(super) fn evaluate<M: JobModel<B>, B: 'static>(
    comm: &Comm,
    model: &M,
    loader: &dyn DataLoader<B>,
) -> Result<Metrics, Failure> {
    let (team, device) = (comm.team, device(model));
    let share =
        comm.dealt(|| Ok(whole_shares(loader, team.local_workers(), team.workers(), &device)?))?;
    let mut tally = Tally::default();
    for batch in Batches::new(&*share.to_device(&device)) {
        comm.check()?;
        tally.add(InferenceStep::step(model, batch?.0).scores());
    }
    tally.read();
    Ok(Tally::means(comm.all_gather_values(&tally)?))
}

impl Job {
    /// Gives `model` saved weights, and runs the validation and test data. The metrics have names
    /// like `test_accuracy`.
    ///
    /// `from` is as for [`restore`](Self::restore). Under `mpirun`, call it on every rank.
    ///
    /// # Errors
    /// If the weights are not all of this model's, or there is neither kind of data.
    pub fn test<M: JobModel<B>, B: 'static>(
        &self,
        model: M,
        data: &Data<B>,
        from: Option<&Path>,
    ) -> Result<Metrics, JobError> {
        self.check()?;
        if data.validation.is_none() && data.test.is_none() {
            return Err(self.invalid(
                &["data"],
                "there is nothing to test on: add `test` or `validation` data",
            ));
        }
        let (model, team) = (
            self.restore(model, from)?,
            Team::new(self.config.sync.workers, self.config.sync.deadline)?,
        );
        // This comes first, because its workers turn a model's panic on bad data into an error.
        let metrics = self.judge(&team, &model, data, "")?;
        self.predict(&team, &model, data).map(|()| metrics)
    }

    pub(super) fn judge<M: JobModel<B>, B: 'static>(
        &self,
        team: &Team,
        model: &M,
        data: &Data<B>,
        prefix: &str,
    ) -> Result<Metrics, JobError> {
        let mut all = Metrics::new();
        for (split, loader) in [("validation", &data.validation), ("test", &data.test)] {
            let Some(loader) = loader else { continue };
            let copies = replicas(team, model.valid(), &self.devices()?)?;
            let metrics = team
                .run(copies, |comm, model| evaluate(comm, &model.valid(), &**loader))?
                .swap_remove(0);
            all.extend(
                metrics.into_iter().map(|(name, value)| (format!("{prefix}{split}_{name}"), value)),
            );
        }
        Ok(all)
    }

    pub(super) fn predict<M: JobModel<B>, B: 'static>(
        &self,
        team: &Team,
        model: &M,
        data: &Data<B>,
    ) -> Result<(), JobError> {
        let Some(loader) =
            data.test.as_ref().filter(|_| self.config.predictions && team.rank() == 0)
        else {
            return Ok(());
        };
        let path = self.config.workspace.join("predictions.csv");
        let written = write_csv(path, model, &**loader, |model, batch| {
            InferenceStep::step(model, batch).predictions()
        });
        written.inspect_err(|error| team.fail(error))
    }
}
