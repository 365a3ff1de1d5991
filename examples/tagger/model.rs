//! An ordinary Burn model, but for the type of its word embedding.

use burn::{
    data::{dataloader::DataLoader, dataset::DatasetError},
    nn::{
        EmbeddingConfig, Linear, LinearConfig, PositionalEncoding, PositionalEncodingConfig,
        transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
    tensor::activation::log_softmax,
    train::{InferenceStep, SequenceOutput, TrainOutput, TrainStep},
};
use burn_convoy::{
    data::{DataError, Sequence, SequenceBatch},
    optim::SparseEmbedding,
};

const WIDTH: usize = 32;

#[derive(Clone, Debug)]
pub struct Batch {
    words: Tensor<2, Int>,
    /// The padding has a tag that no word has.
    tags: Tensor<2, Int>,
    padding: Tensor<2, Bool>,
    pub tokens: usize,
}

impl Batch {
    pub fn new(
        sentences: Vec<Sequence>,
        device: &Device,
        [words, tags]: [&str; 2],
        padding_tag: usize,
    ) -> Result<Self, DataError> {
        let batch = SequenceBatch::new(sentences, device);
        let (ids, tag_ids, padding) =
            (batch.ids(words)?, batch.ids(tags)?, batch.padding_mask(words)?);
        Ok(Self {
            words: ids,
            tags: tag_ids.mask_fill(padding.clone(), padding_tag as i64),
            padding,
            tokens: batch.samples(words)?,
        })
    }
}

#[derive(Module, Debug)]
pub struct Tagger {
    words: SparseEmbedding,
    positions: PositionalEncoding,
    encoder: TransformerEncoder,
    head: Linear,
}

impl Tagger {
    pub fn new(words: usize, tags: usize, device: &Device) -> Self {
        Self {
            words: EmbeddingConfig::new(words, WIDTH).init(device).into(),
            positions: PositionalEncodingConfig::new(WIDTH).init(device),
            encoder: TransformerEncoderConfig::new(WIDTH, 2 * WIDTH, 4, 2)
                .with_norm_first(true)
                .init(device),
            head: LinearConfig::new(WIDTH, tags).init(device),
        }
    }

    fn forward(&self, Batch { words, tags, padding, tokens }: Batch) -> SequenceOutput {
        let input = TransformerEncoderInput::new(self.positions.forward(self.words.forward(words)));
        let logits = self.head.forward(self.encoder.forward(input.mask_pad(padding.clone())));
        let wanted = tags.clone().mask_fill(padding.clone(), 0).unsqueeze_dim(2);
        let likelihoods = log_softmax(logits.clone(), 2).gather(2, wanted).squeeze_dim::<2>(2);
        let loss = -likelihoods.mask_fill(padding, 0.0).sum() / tokens as f64;
        SequenceOutput::new(loss, logits, None, tags)
    }

    /// The share of the words that get their tag.
    pub fn accuracy(&self, loader: &dyn DataLoader<Batch>) -> Result<f64, DatasetError> {
        let (mut correct, mut tokens) = (0, 0);
        for batch in loader.iter() {
            let batch = batch?;
            tokens += batch.tokens;
            let SequenceOutput { logits, targets, .. } = self.forward(batch);
            correct +=
                logits.argmax(2).squeeze_dim(2).equal(targets).int().sum().into_scalar::<i64>();
        }
        Ok(correct as f64 / tokens as f64)
    }
}

impl TrainStep for Tagger {
    type Input = Batch;
    type Output = SequenceOutput;

    fn step(&self, batch: Batch) -> TrainOutput<SequenceOutput> {
        let output = self.forward(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Tagger {
    type Input = Batch;
    type Output = SequenceOutput;

    fn step(&self, batch: Batch) -> SequenceOutput {
        self.forward(batch)
    }
}
