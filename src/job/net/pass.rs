//! One pass over a net, as its layers see it, and what comes of it.

use std::collections::BTreeMap;

use burn::{tensor::Tensor, train::ItemLazy};

use super::{Features, Phase, carry::Carry};
use crate::{
    comm::Failure,
    data::SequenceBatch,
    job::{Score, Scored},
};

/// What a layer can read and report, besides its inputs and output.
pub struct Pass<'a> {
    /// The records.
    pub batch: &'a SequenceBatch,
    /// What the pass is for.
    pub phase: Phase,
    /// What a loss is a mean over: the batch's records or, if its labels are sequences, their steps.
    pub samples: usize,
    pub(super) layer: &'a str,
    /// The layer runs in one phase only.
    pub(super) is_limited: bool,
    /// For each of the layer's sources, the stream whose steps it has, if any. An input layer names its own.
    pub(super) streams: Vec<Option<String>>,
    /// The steps that the layer's output has for each of its first source.
    pub(super) steps_per_step: usize,
    /// The scores of layers of one phase are named last, so that others have one name in both phases.
    deferred: Vec<(&'a str, String, Tensor<1>)>,
    pub(super) mode: &'a Mode,
    pub(super) carry: &'a Carry,
    output: NetOutput,
}

/// What the built-in algorithms ask of recurrent layers and machines.
#[derive(Clone, Default)]
pub(super) struct Mode {
    /// The steps that a gradient goes back at most.
    pub unroll: Option<usize>,
    pub carries: bool,
    /// The machine that trains, and its Gibbs steps.
    pub contrast: Option<(String, usize)>,
}

/// What a pass over a [`Net`](super::Net) gives.
#[derive(Default)]
pub struct NetOutput {
    /// The sum of what its layers want minimized, if any do.
    pub objective: Option<Tensor<1>>,
    /// The output of each layer that ran, by its name. A training step leaves them out.
    pub features: BTreeMap<String, Features>,
    pub(super) scores: BTreeMap<String, (Tensor<1>, usize)>,
    pub(super) columns: Vec<(String, Tensor<2>)>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        batch: &'a SequenceBatch,
        phase: Phase,
        samples: usize,
        mode: &'a Mode,
        carry: &'a Carry,
    ) -> Self {
        Self {
            batch,
            phase,
            samples,
            layer: "",
            is_limited: false,
            streams: Vec::new(),
            steps_per_step: 1,
            deferred: Vec::new(),
            mode,
            carry,
            output: NetOutput::default(),
        }
    }

    /// Adds a mean over the [`samples`](Self::samples) to the objective, and to the metric `loss`.
    pub fn loss(&mut self, mean: Tensor<1>) {
        let earlier = self.output.scores.remove("loss").map(|(loss, _)| loss);
        let total = earlier.into_iter().fold(mean.clone().without_autodiff(), Tensor::add);
        self.output.scores.insert("loss".into(), (total, self.samples));
        self.minimize(mean);
    }

    /// Adds to the objective only.
    pub fn minimize(&mut self, term: Tensor<1>) {
        self.output.objective =
            Some(self.output.objective.take().into_iter().fold(term, Tensor::add));
    }

    /// Reports a mean over the [`samples`](Self::samples). If another layer has taken `name`, this
    /// layer's name is put in front.
    pub fn score(&mut self, name: &str, mean: Tensor<1>) {
        if self.is_limited {
            return self.deferred.push((self.layer, name.into(), mean));
        }
        let name = if self.output.scores.contains_key(name) {
            format!("{}_{name}", self.layer)
        } else {
            name.into()
        };
        self.output.scores.insert(name, (mean.without_autodiff(), self.samples));
    }

    /// Whether the batch's sequences differ in length.
    pub(super) fn is_padded(&self, stream: &str) -> bool {
        let mut lengths = self.batch.sequences().iter().map(|record| record.samples(stream).ok());
        lengths.next().is_some_and(|first| lengths.any(|length| length != first))
    }

    /// A source's `rows`, with `filling` in place of its padding.
    pub(super) fn fill_padding(
        &self,
        source: usize,
        rows: Tensor<2>,
        filling: f32,
    ) -> Result<Tensor<2>, Failure> {
        let stream = self.streams.get(source).and_then(Option::as_ref);
        let Some(stream) = stream.filter(|stream| self.is_padded(stream)) else { return Ok(rows) };
        let mask = self.batch.padding_mask(stream)?;
        let ([records, steps], [_, width]) = (mask.dims(), rows.dims());
        let mask = mask.unsqueeze_dim::<3>(2).expand([records, steps, width / steps]);
        Ok(rows.mask_fill(mask.flatten(1, 2), filling))
    }

    pub(super) fn finish(mut self) -> NetOutput {
        for (layer, name, mean) in std::mem::take(&mut self.deferred) {
            (self.layer, self.is_limited) = (layer, false);
            self.score(&name, mean);
        }
        self.output
    }

    /// Adds columns to `predictions.csv`, under this layer's name.
    pub fn write(&mut self, rows: Tensor<2>) {
        self.output.columns.push((self.layer.into(), rows.without_autodiff()));
    }
}

impl Scored for NetOutput {
    fn scores(self) -> Vec<Score> {
        self.scores
            .into_iter()
            .map(|(name, (mean, weight))| Score::new(name, mean, weight))
            .collect()
    }

    fn predictions(self) -> Vec<(String, Tensor<2>)> {
        self.columns
    }
}

impl ItemLazy for NetOutput {
    fn sync(self) -> Result<Self, burn::tensor::ExecutionError> {
        Ok(self)
    }
}
