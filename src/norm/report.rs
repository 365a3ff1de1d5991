use std::{fmt, path::Path};

use burn::{module::Module, store::RecordError};

use super::layers::Statistics;

/// What the batch-norm pass returns. It displays as a table of its layers.
#[derive(Debug)]
pub struct Refitted<M> {
    /// The model with its new statistics, in the mode that it came in.
    pub model: M,
    /// The layers that are not frozen: those that ran, in the order of the forward pass where that
    /// is known, and then those that were never reached and so were left alone.
    pub layers: Vec<LayerReport>,
    pub(super) is_first_rank: bool,
}

impl<M: Module> Refitted<M> {
    /// Saves the model as an ordinary Burn file, on rank 0. On other ranks it does nothing.
    ///
    /// A file that has these weights already is left alone, and one with others is kept as
    /// `name.earlier-1.bpk` and so on.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), RecordError> {
        if self.is_first_rank { crate::params::save(&self.model, path.as_ref()) } else { Ok(()) }
    }
}

/// How one layer's statistics have changed, in the channel where they changed most.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerReport {
    /// The layer's path in the model.
    pub path: String,
    /// The records, or the weights given for them, that it was measured on.
    pub samples: usize,
    /// How far the mean moved, in new standard deviations.
    pub mean_shift: f64,
    /// The new variance over the old.
    pub variance_ratio: f64,
}

impl LayerReport {
    pub(super) fn new(path: &str, samples: usize, old: &Statistics, new: &Statistics) -> Self {
        // Burn's default epsilon, which keeps a dead channel from standing for the layer.
        let spread = |variance: &f64| variance + 1e-5;
        let shifts = new
            .mean
            .iter()
            .zip(&old.mean)
            .zip(&new.variance)
            .map(|((new, old), variance)| (new - old).abs() / spread(variance).sqrt());
        let ratios =
            new.variance.iter().zip(&old.variance).map(|(new, old)| spread(new) / spread(old));
        let variance_ratio =
            ratios.max_by(|one, other| one.ln().abs().total_cmp(&other.ln().abs())).unwrap_or(1.0);
        Self { path: path.into(), samples, mean_shift: shifts.fold(0.0, f64::max), variance_ratio }
    }
}

impl<M> fmt::Display for Refitted<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>9} {:>11} {:>15}  layer", "samples", "mean shift", "variance ratio")?;
        self.layers.iter().try_for_each(
            |LayerReport { path, samples, mean_shift, variance_ratio }| {
                write!(
                    f,
                    "\n{samples:>9} {mean_shift:>11.3} {variance_ratio:>15.3}  {}",
                    path.escape_debug()
                )
            },
        )
    }
}
