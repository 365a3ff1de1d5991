use std::{
    fmt,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{element::Element, file::IdxFile};
use crate::data::{ChunkSource, DataError};

/// A pair of IDX files, plain or gzip: records of any shape and number type, and an integer label
/// for each.
#[derive(Debug)]
pub struct IdxSource {
    features: IdxFile,
    labels: IdxFile,
}

impl IdxSource {
    /// Opens both files and checks them against their headers and each other. A gzip file is
    /// unpacked into the temporary folder, which takes time and disk space but no memory.
    ///
    /// # Errors
    /// If a file is missing, truncated, damaged or does not match the other. The error names it.
    pub fn open(features: impl AsRef<Path>, labels: impl AsRef<Path>) -> Result<Self, DataError> {
        let labels = IdxFile::open(labels.as_ref())?;
        let header = &labels.header;
        if header.record_bytes != header.element.size() || !header.element.is_integer() {
            return Err(labels.invalid(format!(
                "labels are one integer for each record, but this file holds {:?} records of shape {:?}",
                header.element, header.shape
            )));
        }
        let features = IdxFile::open(features.as_ref())?;
        if features.header.records != header.records {
            return Err(labels.invalid(format!(
                "it has {} labels, but {} has {} records",
                header.records,
                features.path.display(),
                features.header.records
            )));
        }
        Ok(Self { features, labels })
    }

    /// Opens a split, such as `train` or `t10k`, in a folder that has MNIST's file names:
    /// `train-images-idx3-ubyte` and `train-labels-idx1-ubyte`, with or without `.gz`.
    ///
    /// # Errors
    /// As [`open`](Self::open).
    pub fn open_split(folder: impl AsRef<Path>, split: &str) -> Result<Self, DataError> {
        let find = |part: &str, format: &str| -> PathBuf {
            // Unpacking MNIST's own archives by their stored names gives the form with a dot.
            let spellings =
                [("-", ""), ("-", ".gz"), (".", ""), (".", ".gz")].map(|(joint, ending)| {
                    folder.as_ref().join(format!("{split}-{part}{joint}{format}-ubyte{ending}"))
                });
            spellings.iter().find(|path| path.is_file()).unwrap_or(&spellings[1]).clone()
        };
        Self::open(find("images", "idx3"), find("labels", "idx1"))
    }

    /// The shape of one record, such as `[28, 28]`.
    pub fn shape(&self) -> &[usize] {
        &self.features.header.shape
    }

    /// Checks that this is the data that a classifier was built for.
    ///
    /// # Errors
    /// If there are no records, they have another shape, or a label is not in `0..classes`.
    pub fn require(self, shape: &[usize], classes: usize) -> Result<Self, DataError> {
        const LABELS_PER_READ: usize = 1 << 16;
        let records = self.records();
        if records == 0 || self.shape() != shape {
            return Err(self.features.invalid(format!(
                "it has {records} records of shape {:?}, but records of shape {shape:?} are needed",
                self.shape()
            )));
        }
        for start in (0..records).step_by(LABELS_PER_READ) {
            let labels = self.read_labels(start..records.min(start + LABELS_PER_READ))?;
            let is_stray =
                |&label: &i32| usize::try_from(label).map_or(true, |label| label >= classes);
            if let Some(index) = labels.iter().position(is_stray) {
                return Err(self.labels.invalid(format!(
                    "record {} has the label {}, outside 0..{classes}",
                    start + index,
                    labels[index]
                )));
            }
        }
        Ok(self)
    }

    fn read_labels(&self, records: Range<usize>) -> Result<Vec<i32>, DataError> {
        let mut labels = Vec::new();
        self.labels
            .header
            .element
            .decode(&self.labels.read(records)?, &mut labels, |label| label as i32);
        Ok(labels)
    }
}

impl ChunkSource for IdxSource {
    type Item = IdxRecord;

    fn records(&self) -> usize {
        self.features.header.records
    }

    fn record_bytes(&self) -> usize {
        self.features.header.record_bytes.saturating_add(size_of::<IdxRecord>())
    }

    fn read(&self, records: Range<usize>) -> Result<Vec<IdxRecord>, DataError> {
        let header = &self.features.header;
        let block = Arc::new(Block {
            bytes: self.features.read(records.clone())?,
            element: header.element,
            record_bytes: header.record_bytes,
        });
        let labels = self.read_labels(records)?;
        Ok((0..)
            .zip(labels)
            .map(|(index, label)| IdxRecord { block: block.clone(), index, label })
            .collect())
    }
}

/// Records as they are stored. They are decoded as they go into a batch, so bytes stay bytes in the window.
struct Block {
    bytes: Vec<u8>,
    element: Element,
    record_bytes: usize,
}

/// One record of an [`IdxSource`]. It keeps the chunk that it was read with in memory.
#[derive(Clone)]
pub struct IdxRecord {
    block: Arc<Block>,
    index: u32,
    label: i32,
}

impl IdxRecord {
    /// The record's entry in the label file.
    pub fn label(&self) -> i32 {
        self.label
    }

    /// The record's numbers, row by row.
    pub fn features(&self) -> Vec<f32> {
        let mut features = Vec::new();
        self.append_features(&mut features, 1.0);
        features
    }

    pub(super) fn width(&self) -> usize {
        self.block.record_bytes / self.block.element.size()
    }

    pub(super) fn append_features(&self, out: &mut Vec<f32>, scale: f32) {
        let Block { bytes, element, record_bytes } = &*self.block;
        let stored = &bytes[self.index as usize * record_bytes..][..*record_bytes];
        element.decode(stored, out, |value| value as f32 * scale);
    }
}

impl fmt::Debug for IdxRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdxRecord")
            .field("label", &self.label)
            .field("features", &self.features())
            .finish()
    }
}
