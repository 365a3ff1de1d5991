use serde::{Deserialize, Serialize};

use crate::optim::{Limit, UpdaterError};

/// When something is done in a run. With neither `steps` nor `epochs` it never is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Every {
    /// So many steps apart, counted over all epochs and from `after`.
    pub steps: Option<usize>,
    /// At the end of every so many epochs.
    pub epochs: Option<usize>,
    /// Not before this step.
    pub after: usize,
}

/// A point at which all workers have paused.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moment {
    /// The steps of the run so far, and those at the pause before.
    pub step: usize,
    pub since: usize,
    /// The epochs that are complete.
    pub epochs: usize,
    pub ends_epoch: bool,
}

impl Every {
    /// After each so many steps.
    pub fn steps(steps: usize) -> Self {
        Self { steps: Some(steps), ..Self::default() }
    }

    /// At the end of each so many epochs.
    pub fn epochs(epochs: usize) -> Self {
        Self { epochs: Some(epochs), ..Self::default() }
    }

    /// The same, but not before the given step.
    #[must_use]
    pub fn with_after(self, after: usize) -> Self {
        Self { after, ..self }
    }

    pub(crate) fn check(self) -> Result<(), UpdaterError> {
        Limit::Positive.check("steps", self.steps.unwrap_or(1) as f64)?;
        Limit::Positive.check("epochs", self.epochs.unwrap_or(1) as f64)
    }

    /// The first step after `step` at which it is due by `steps`.
    pub(crate) fn next(self, step: usize) -> usize {
        match (self.steps, step.checked_sub(self.after)) {
            (None, _) => usize::MAX,
            (Some(_), None) => self.after,
            (Some(steps), Some(since)) => step.saturating_add(steps - since % steps),
        }
    }

    pub(crate) fn is_due(self, at: Moment) -> bool {
        let by_epochs =
            self.epochs.is_some_and(|epochs| at.ends_epoch && at.epochs.is_multiple_of(epochs));
        self.next(at.since) <= at.step || (by_epochs && at.step >= self.after)
    }
}
