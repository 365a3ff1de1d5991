use crate::settings::Choice;

/// Why an optimizer or a schedule could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum UpdaterError {
    /// A setting is out of range.
    #[error("{setting} is {value}, but must be {allowed}")]
    Range {
        /// The name of the field.
        setting: &'static str,
        /// The value that it has.
        value: f64,
        /// The values that it may have.
        allowed: &'static str,
    },
    /// A setting that spans the model was given to an optimizer that sees single parameters.
    #[error(
        "`{0}` needs the whole model: set it on the updater's own config, and use `Updater::step`, \
         `Updater::learner` or a training strategy of this crate"
    )]
    WholeModel(&'static str),
    /// A setting was combined with one of Burn's optimizers, whose state is hidden.
    #[error("`{0}` needs an optimizer made by `UpdaterConfig::init`")]
    NeedsUpdater(&'static str),
    /// A setting does not go with the others, the model or the processes at hand.
    #[error("`{setting}` does not work here: {remedy}")]
    Unsuited {
        /// The name of the field.
        setting: &'static str,
        /// Why not, and what to change.
        remedy: String,
    },
}

impl UpdaterError {
    pub(super) fn unregistered(setting: &'static str, choice: &Choice, names: &[&str]) -> Self {
        let remedy = format!(
            "{:?} is none of {}, and only a job has a registry for others",
            choice.name,
            names.join(", ")
        );
        Self::Unsuited { setting, remedy }
    }

    pub(crate) fn setting(&self) -> &'static str {
        let (Self::Range { setting, .. }
        | Self::Unsuited { setting, .. }
        | Self::WholeModel(setting)
        | Self::NeedsUpdater(setting)) = self;
        setting
    }
}

/// The values that a setting may have.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    Fraction,
    Share,
    Positive,
    NotNegative,
}

impl Limit {
    pub fn check(self, setting: &'static str, value: impl Into<f64>) -> Result<(), UpdaterError> {
        let value = value.into();
        let (admitted, allowed) = match self {
            Self::Fraction => ((0.0..1.0).contains(&value), "at least 0 and below 1"),
            Self::Share => ((0.0..=1.0).contains(&value), "from 0 to 1"),
            Self::Positive => (value.is_finite() && value > 0.0, "finite and above 0"),
            Self::NotNegative => (value.is_finite() && value >= 0.0, "finite and at least 0"),
        };
        admitted.then_some(()).ok_or(UpdaterError::Range { setting, value, allowed })
    }
}
