//! A job's files as loaders.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use burn::{data::dataloader::DataLoader, tensor::Device};
use serde::{Deserialize, Serialize};

use super::{Job, JobError};
use crate::{
    data::{
        BatchSize, BlockRandomizerConfig, CsvConfig, CtfConfig, DataError, EpochSize, FileSource,
        Sequence, StreamConfig, Unit, Window,
    },
    settings::filled_list,
};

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

/// Files in one of the built-in formats.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
#[expect(missing_docs, reason = "the fields are those of the linked functions and configs")]
#[non_exhaustive]
pub enum SourceConfig {
    /// See [`FileSource::mnist`].
    Mnist { split: String, shape: Vec<usize>, classes: usize },
    /// The file of each stream. See [`FileSource::idx`].
    Idx(BTreeMap<String, PathBuf>),
    /// The file of each stream. See [`FileSource::npy`].
    Npy(BTreeMap<String, PathBuf>),
    /// See [`CsvConfig`].
    Csv {
        files: Vec<PathBuf>,
        delimiter: Option<char>,
        header: Option<bool>,
        decimal_comma: Option<bool>,
    },
    /// See [`CtfConfig`].
    Ctf {
        files: Vec<PathBuf>,
        #[serde(deserialize_with = "filled_list")]
        streams: Vec<StreamConfig>,
        #[serde(default)]
        skip_ids: bool,
    },
    /// See `ParquetConfig`, which needs the `parquet` feature. `images` decodes the column `image`.
    Parquet {
        files: Vec<PathBuf>,
        #[serde(default, deserialize_with = "filled_list")]
        streams: Vec<StreamConfig>,
        /// Their height and width, and 1 or 3 channels.
        images: Option<[usize; 3]>,
    },
    /// A folder for each class. See `ImageConfig`, which needs the `image` feature.
    Images {
        folder: PathBuf,
        /// The height and width, and 1 or 3 channels.
        shape: [usize; 3],
    },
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
        let usual = BlockRandomizerConfig::new(0);
        Self {
            batch_size: self.batch_size.or(self.global_batch_size.is_none().then_some(64)),
            unit: self.unit.or(Some(Unit::Sequences)),
            window: self.window.or(Some(usual.window)),
            epoch_size: self.epoch_size.or(Some(usual.epoch_size)),
            shuffle: self.shuffle.or(Some(usual.shuffle)),
            ..self.clone()
        }
    }
}

impl SourceConfig {
    fn open(&self, root: &Path) -> Result<FileSource, DataError> {
        let all = |files: &[PathBuf]| files.iter().map(|file| root.join(file)).collect::<Vec<_>>();
        match self {
            Self::Mnist { split, shape, classes } => {
                FileSource::mnist(root, split, shape, *classes)
            }
            Self::Idx(files) => {
                FileSource::idx(files.iter().map(|(name, file)| (&**name, root.join(file))))
            }
            Self::Npy(files) => {
                FileSource::npy(files.iter().map(|(name, file)| (&**name, root.join(file))))
            }
            &Self::Csv { ref files, delimiter, header, decimal_comma } => {
                CsvConfig { delimiter, header, decimal_comma, index_folder: None }.open(all(files))
            }
            Self::Ctf { files, streams, skip_ids } => {
                CtfConfig::new(streams.clone()).with_skip_ids(*skip_ids).open(all(files))
            }
            #[cfg(feature = "parquet")]
            Self::Parquet { files, streams, images: None } => {
                crate::data::ParquetConfig { streams: streams.clone() }.open(all(files))
            }
            #[cfg(all(feature = "parquet", feature = "image"))]
            Self::Parquet { files, streams, images: Some(shape) } => {
                let encoded =
                    Self::Parquet { files: files.clone(), streams: streams.clone(), images: None };
                images(*shape)?.decode(encoded.open(root)?, "image")
            }
            #[cfg(feature = "image")]
            Self::Images { folder, shape } => Ok(images(*shape)?.open_folder(root.join(folder))?.0),
            #[allow(unreachable_patterns)]
            _ => Err(DataError::Setting(
                "Parquet needs burn-convoy's `parquet` feature, and images its `image` feature"
                    .into(),
            )),
        }
    }
}

#[cfg(feature = "image")]
fn images([height, width, channels]: [usize; 3]) -> Result<crate::data::ImageConfig, DataError> {
    match channels {
        1 | 3 => Ok(crate::data::ImageConfig { height, width, grayscale: channels == 1 }),
        _ => Err(DataError::Setting(format!("images have 1 or 3 channels, not {channels}"))),
    }
}

impl Job {
    /// Opens the job's files. `batch` makes the model's input from the records of a batch.
    ///
    /// # Errors
    /// If the job has no `data`, or a file cannot be opened.
    pub fn data<B: 'static>(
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
        let loader = |key, source: &SourceConfig, order: BlockRandomizerConfig, size: BatchSize| {
            let order = order.with_window(window).with_max_invalid(max_invalid);
            let loader = source
                .open(&config.folder)
                .and_then(|source| order.init(source)?.loader_with(size, batch.clone()));
            loader
                .map(|loader| loader as Arc<dyn DataLoader<B>>)
                .map_err(|error| self.invalid(&["data", key], error))
        };
        let size = BatchSize { unit, global: global_batch_size, per_worker: batch_size };
        let held_out = |key, source: &Option<SourceConfig>| {
            let size = BatchSize::new(unit).with_per_worker(batch_size.or(global_batch_size));
            source
                .as_ref()
                .map(|source| loader(key, source, BlockRandomizerConfig::unshuffled(), size))
                .transpose()
        };
        let order = BlockRandomizerConfig::new(self.config.seed)
            .with_shuffle(shuffle)
            .with_epoch_size(epoch_size);
        Ok(Data {
            train: loader("train", &config.train, order, size)?,
            validation: held_out("validation", &config.validation)?,
            test: held_out("test", &config.test)?,
        })
    }
}
