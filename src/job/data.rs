//! A job's files as loaders.

use std::{path::PathBuf, sync::Arc};

use burn::{data::dataloader::DataLoader, tensor::Device};
use serde::{Deserialize, Serialize};

use super::{Job, JobError, SourceConfig, source::Precedent};
use crate::data::{BatchSize, BlockRandomizerConfig, DataError, EpochSize, Sequence, Unit, Window};

/// What a job trains on and is judged by. Any Burn loaders will do.
pub struct Data<B> {
    /// Its batch size is that of one worker, unless it is a global one.
    pub train: Arc<dyn DataLoader<B>>,
    /// Run as the job's `validate` says.
    pub validation: Option<Arc<dyn DataLoader<B>>>,
    /// Run as the job's `test` says.
    pub test: Option<Arc<dyn DataLoader<B>>>,
}

/// The files of a job, and how they are batched and shuffled.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DataConfig {
    /// Where the paths of the sources start.
    #[serde(default)]
    pub folder: PathBuf,
    /// The cap on each worker's batch; 64 if neither cap is given.
    pub batch_size: Option<usize>,
    /// The cap on all workers' batches together.
    pub global_batch_size: Option<usize>,
    /// What the caps count; sequences by default.
    pub unit: Option<Unit>,
    /// As [`BlockRandomizerConfig::window`].
    pub window: Option<Window>,
    /// As [`BlockRandomizerConfig::epoch_size`], for the training data.
    pub epoch_size: Option<EpochSize>,
    /// Whether the training data is shuffled, as it is by default.
    pub shuffle: Option<bool>,
    /// As [`BlockRandomizerConfig::max_invalid`].
    #[serde(default)]
    pub max_invalid: usize,
    /// The training data.
    pub train: SourceConfig,
    /// The validation data.
    pub validation: Option<SourceConfig>,
    /// The test data.
    pub test: Option<SourceConfig>,
}

impl DataConfig {
    /// Training data, with all other fields at their defaults.
    pub fn new(train: SourceConfig) -> Self {
        Self {
            folder: PathBuf::new(),
            batch_size: None,
            global_batch_size: None,
            unit: None,
            window: None,
            epoch_size: None,
            shuffle: None,
            max_invalid: 0,
            train,
            validation: None,
            test: None,
        }
    }

    /// With the defaults written out.
    pub(super) fn resolved(&self) -> Self {
        let (usual, is_text) = (BlockRandomizerConfig::new(0), self.train.text().is_some());
        Self {
            batch_size: self
                .batch_size
                .or((self.global_batch_size.is_none() && !is_text).then_some(64)),
            unit: self.unit.or(Some(Unit::Sequences)),
            window: self.window.or(Some(usual.window)),
            epoch_size: self.epoch_size.or(Some(usual.epoch_size)),
            shuffle: self.shuffle.or(Some(!is_text)),
            ..self.clone()
        }
    }
}

impl Job {
    /// Opens the job's files. `batch` makes the model's input from the records of a batch.
    ///
    /// # Errors
    /// If the job has no `data`, or a file cannot be opened.
    pub fn data<B: Send + 'static>(
        &self,
        batch: impl Fn(Vec<Sequence>, &Device) -> Result<B, DataError> + Clone + Send + Sync + 'static,
    ) -> Result<Data<B>, JobError> {
        let config = self
            .config
            .data
            .as_ref()
            .ok_or_else(|| self.invalid(&["data"], "the job has no `data`: add it"))?;
        let DataConfig {
            batch_size,
            global_batch_size,
            unit: Some(unit),
            window: Some(window),
            epoch_size: Some(epoch_size),
            shuffle: Some(shuffle),
            max_invalid,
            ..
        } = config.resolved()
        else {
            unreachable!("the defaults are filled in")
        };
        let mut precedent = Precedent::default();
        let mut loader = |key, source: &SourceConfig, order: BlockRandomizerConfig, mut size| {
            if let Some(text) = source.text() {
                if batch_size.or(global_batch_size).is_some() || unit != Unit::Sequences {
                    return Err(self.invalid(
                        &["data", key],
                        "the batch of a text is its `strips`: leave out the batch size and its unit",
                    ));
                }
                if text.strips < self.config.sync.workers {
                    return Err(self.invalid(
                        &["data", key, "strips"],
                        "a text needs at least as many `strips` as there are workers",
                    ));
                }
                size = BatchSize::global(text.strips, Unit::Sequences);
            }
            let order = order.with_window(window).with_max_invalid(max_invalid);
            let source = source.open(&config.folder, &self.registry, &mut precedent);
            let loader = source
                .and_then(|source| Ok(order.init(source)?.loader_with(size, batch.clone())?));
            loader
                .map(|loader| loader as Arc<dyn DataLoader<B>>)
                .map_err(|error| self.faulty(&["data", key], error))
        };
        let size = BatchSize { unit, global: global_batch_size, per_worker: batch_size };
        let order = BlockRandomizerConfig::new(self.config.seed)
            .with_shuffle(shuffle)
            .with_epoch_size(epoch_size);
        let train = loader("train", &config.train, order, size)?;
        let mut held_out = |key, source: &Option<SourceConfig>| {
            let size = BatchSize::new(unit).with_per_worker(batch_size.or(global_batch_size));
            source
                .as_ref()
                .map(|source| loader(key, source, BlockRandomizerConfig::unshuffled(), size))
                .transpose()
        };
        Ok(Data {
            train,
            validation: held_out("validation", &config.validation)?,
            test: held_out("test", &config.test)?,
        })
    }
}
