//! What a job learns from a model's outputs.

use std::collections::BTreeMap;

use burn::{
    tensor::{Int, Tensor},
    train::{
        ClassificationOutput, InferenceStep, LearnerModel, MultiLabelClassificationOutput,
        RegressionOutput, SequenceOutput, TrainStep,
    },
};
use serde::{Deserialize, Serialize};

use crate::params::{Buffer, download};

/// Means over some data, by name.
pub type Metrics = BTreeMap<String, f64>;

/// A model that a job can train on batches of type `B`. There is nothing to implement.
pub trait JobModel<B>:
    LearnerModel + TrainStep<Input = B, Output: Scored> + InferenceStep<Input = B, Output: Scored>
{
}

impl<M, B> JobModel<B> for M where
    M: LearnerModel
        + TrainStep<Input = B, Output: Scored>
        + InferenceStep<Input = B, Output: Scored>
{
}

/// The output of a step, as a job reports it. Burn's four output types have it.
pub trait Scored {
    /// The batch's metrics.
    fn scores(self) -> Vec<Score>;

    /// Named columns for `predictions.csv`, with a row for each record.
    fn predictions(self) -> Vec<(String, Tensor<2>)>;
}

/// A mean over one batch.
pub struct Score {
    name: String,
    mean: Tensor<1>,
    weight: usize,
}

impl Score {
    /// `mean` has one element, and `weight` is what it is a mean over.
    pub fn new(name: impl Into<String>, mean: Tensor<1>, weight: usize) -> Self {
        Self { name: name.into(), mean: mean.without_autodiff(), weight }
    }
}

fn column(name: &str, values: Tensor<1, Int>) -> (String, Tensor<2>) {
    (name.into(), values.float().unsqueeze_dim(1))
}

impl Scored for ClassificationOutput {
    fn scores(self) -> Vec<Score> {
        let ([records, classes], output) = (self.output.dims(), self.output.without_autodiff());
        let loss = Score::new("loss", self.loss, records);
        // One column could be a probability or a logit.
        if classes < 2 {
            return vec![loss];
        }
        let hits = output.argmax(1).squeeze_dim::<1>(1).equal(self.targets.without_autodiff());
        vec![loss, Score::new("accuracy", hits.float().mean(), records)]
    }

    fn predictions(self) -> Vec<(String, Tensor<2>)> {
        let guesses = self.output.clone().argmax(1).squeeze_dim(1);
        vec![
            column("label", self.targets),
            column("prediction", guesses),
            ("score".into(), self.output),
        ]
    }
}

impl Scored for MultiLabelClassificationOutput {
    fn scores(self) -> Vec<Score> {
        vec![Score::new("loss", self.loss, self.output.dims()[0])]
    }

    fn predictions(self) -> Vec<(String, Tensor<2>)> {
        vec![("label".into(), self.targets.float()), ("score".into(), self.output)]
    }
}

impl Scored for RegressionOutput {
    fn scores(self) -> Vec<Score> {
        vec![Score::new("loss", self.loss, self.output.dims()[0])]
    }

    fn predictions(self) -> Vec<(String, Tensor<2>)> {
        vec![("target".into(), self.targets), ("prediction".into(), self.output)]
    }
}

/// It has no accuracy, because it does not say which positions are padding.
impl Scored for SequenceOutput {
    fn scores(self) -> Vec<Score> {
        vec![Score::new("loss", self.loss, self.targets.dims()[0])]
    }

    fn predictions(self) -> Vec<(String, Tensor<2>)> {
        let guesses = self.predictions.unwrap_or_else(|| self.logits.argmax(2).squeeze_dim(2));
        let ([records, length], device) = (self.targets.dims(), self.targets.device());
        let positions = Tensor::arange(0..length as i64, &device).repeat_dim(0, records);
        vec![
            column("position", positions),
            column("label", self.targets.flatten(0, 1)),
            column("prediction", guesses.flatten(0, 1)),
        ]
    }
}

/// Adds scores up. They are read in bunches, so that a GPU is not waited for at each step.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tally {
    #[serde(skip)]
    unread: Vec<Score>,
    sums: BTreeMap<String, (f64, usize)>,
}

impl Tally {
    pub fn add(&mut self, scores: Vec<Score>) {
        self.unread.extend(scores);
        if self.unread.len() >= 256 {
            self.read();
        }
    }

    pub fn read(&mut self) {
        let scores = std::mem::take(&mut self.unread);
        let means = download(scores.iter().map(|score| Buffer::of(score.mean.clone())).collect());
        for (Score { name, weight, .. }, mean) in scores.into_iter().zip(means) {
            self.count(name, mean.iter::<f64>().sum::<f64>() * weight as f64, weight);
        }
    }

    pub fn means(tallies: impl IntoIterator<Item = Self>) -> Metrics {
        let mut all = Self::default();
        for mut tally in tallies {
            tally.read();
            tally.sums.into_iter().for_each(|(name, (sum, weight))| all.count(name, sum, weight));
        }
        all.sums.into_iter().map(|(name, (sum, weight))| (name, sum / weight as f64)).collect()
    }

    fn count(&mut self, name: String, sum: f64, weight: usize) {
        if weight > 0 {
            let total = self.sums.entry(name).or_default();
            *total = (total.0 + sum, total.1 + weight);
        }
    }
}
