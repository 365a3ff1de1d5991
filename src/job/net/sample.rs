//! Text from a net that has learnt what comes next.

use burn::{module::Module, tensor::activation::softmax};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Net, Phase, pass::Mode};
use crate::{
    comm::Failure,
    data::{SequenceBatch, TextSource},
    optim::Limit,
    params::device,
};

/// What [`Net::generate`] writes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SampleConfig {
    /// What it starts with; a new line by default.
    pub prompt: String,
    /// The bytes to add; 300 by default.
    pub length: u16,
    /// Below 1, likely characters become likelier; 0.7 by default.
    pub temperature: f64,
}

impl Default for SampleConfig {
    fn default() -> Self {
        Self { prompt: "\n".into(), length: 300, temperature: 0.7 }
    }
}

impl Net {
    /// Continues a prompt, with a net that reads the `text` source. Each character is drawn from
    /// the scores that its `softmax-loss` layer gets.
    ///
    /// # Errors
    /// If it is not such a net, or the prompt is empty.
    pub fn generate(&self, config: &SampleConfig, seed: u64) -> Result<String, Failure> {
        Limit::Positive.check("`temperature`", config.temperature)?;
        Limit::Positive.check("the length of `prompt`", config.prompt.len() as f64)?;
        let loss = self
            .graph
            .nodes
            .iter()
            .find(|node| node.kind == "softmax-loss")
            .ok_or("a `sample` needs a softmax-loss layer")?;
        let (net, mode, scorer) = (
            self.valid(),
            Mode { carries: true, ..Mode::default() },
            &self.graph.nodes[loss.sources[0]],
        );
        let (mut text, mut read) = (config.prompt.clone().into_bytes(), 0);
        for window in 0..config.length {
            let mut builder = TextSource::builder();
            TextSource::push(&mut builder, &[&text[read..], &[0]].concat(), 0, window.into())?;
            let batch = SequenceBatch::new(
                builder.finish().iter().flatten().cloned().collect(),
                &device(&net),
            );
            let scores = net
                .run(&batch, Phase::Test, &mode)?
                .features
                .remove(&scorer.name)
                .ok_or("its scores are for training only")?;
            let chances =
                softmax(scores.steps()?.slice([-1]) / config.temperature, 1).cumsum(1).into_data();
            let draw = xxh3_64_with_seed(&window.to_le_bytes(), seed) as f64 / u64::MAX as f64;
            read = text.len();
            text.push(
                chances
                    .iter::<f64>()
                    .position(|below| draw < below)
                    .and_then(|id| id.try_into().ok())
                    .unwrap_or(b' '),
            );
        }
        Ok(String::from_utf8_lossy(&text).into())
    }
}
