//! The sources that a job file can name.

use std::{
    collections::BTreeMap,
    ops::Range,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::Registry;
use crate::{
    comm::Failure,
    data::{
        ChunkSource, CsvConfig, CtfConfig, DataError, Extent, FileSource, Headings, Records,
        Sequence, StreamConfig, TextConfig,
    },
    settings::{Choice, Variants, filled_list, variants_by_name},
};

/// Files in one of the built-in formats.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "kebab-case", deny_unknown_fields)]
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
    /// See [`TextConfig`]. With no `files`, the data folder is the one file or folder. The strips are
    /// the global batch, and come in order.
    Text {
        #[serde(default)]
        files: Vec<PathBuf>,
        steps: Option<usize>,
        strips: Option<usize>,
        part: Option<[f64; 2]>,
    },
    /// One in the job's [`Registry`].
    #[serde(skip)]
    Registered(Choice),
}

variants_by_name!(SourceConfig, other: Registered);

/// What the first of a job's sources has settled, so that the others are read alike.
#[derive(Default)]
pub(super) struct Precedent {
    headings: Option<Headings>,
    #[cfg(feature = "image")]
    classes: Option<Vec<String>>,
}

impl SourceConfig {
    pub(super) fn text(&self) -> Option<TextConfig> {
        let (&Self::Text { steps, strips, part, .. }, usual) = (self, TextConfig::new()) else {
            return None;
        };
        Some(TextConfig {
            steps: steps.unwrap_or(usual.steps),
            strips: strips.unwrap_or(usual.strips),
            part: part.unwrap_or(usual.part),
        })
    }

    pub(super) fn open(
        &self,
        root: &Path,
        registry: &Registry,
        precedent: &mut Precedent,
    ) -> Result<AnySource, Failure> {
        match (self, self.text()) {
            (Self::Text { files, .. }, Some(text)) if files.is_empty() => {
                Ok(AnySource::new(text.open([root])?))
            }
            (Self::Text { files, .. }, Some(text)) => {
                Ok(AnySource::new(text.open(files.iter().map(|file| root.join(file)))?))
            }
            (Self::Registered(choice), _) => {
                registry.sources.get(choice, Self::names())?(choice, root)
            }
            #[cfg(feature = "image")]
            (Self::Images { folder, shape }, _) => {
                let (config, folder) = (images(*shape)?, root.join(folder));
                if let Some(classes) = &precedent.classes {
                    return Ok(AnySource::new(config.open_folder_as(folder, classes)?));
                }
                let (source, classes) = config.open_folder(folder)?;
                precedent.classes = Some(classes);
                Ok(AnySource::new(source))
            }
            _ => {
                let source = self.open_files(root)?;
                if let Some(headings) = source.headings() {
                    headings.check_against(
                        precedent.headings.get_or_insert_with(|| headings.clone()),
                    )?;
                }
                Ok(AnySource::new(source))
            }
        }
    }

    fn open_files(&self, root: &Path) -> Result<FileSource, DataError> {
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
                images(*shape)?.decode(encoded.open_files(root)?, "image")
            }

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

/// Any source of sequences.
pub(super) struct AnySource(Box<dyn ChunkSource<Item = Sequence>>);

impl AnySource {
    pub fn new(source: impl ChunkSource<Item = Sequence>) -> Self {
        Self(Box::new(source))
    }
}

impl ChunkSource for AnySource {
    type Item = Sequence;

    fn extent(&self) -> Extent {
        self.0.extent()
    }

    fn read(&self, records: Range<usize>) -> Result<Records<Sequence>, DataError> {
        self.0.read(records)
    }

    fn lengths(&self) -> Result<Option<Vec<u32>>, DataError> {
        self.0.lengths()
    }

    fn identity(&self) -> u64 {
        self.0.identity()
    }

    fn stamp(sequence: &mut Sequence, key: u64) {
        FileSource::stamp(sequence, key);
    }
}
