use std::{collections::BTreeMap, fmt, ops::Range, sync::Arc};

use super::{Numbers, Stream, StreamKind};
use crate::data::{DataError, Records};

/// Consecutive sequences, stored stream by stream.
pub(in crate::data) struct Table {
    pub streams: Arc<[Stream]>,
    pub columns: Vec<Column>,
    /// The numbers of these sequences in their file.
    pub records: Range<usize>,
    /// Why sequences are invalid, by row.
    pub faults: BTreeMap<usize, DataError>,
}

/// One stream of a [`Table`]. Each list of starts ends with the total.
pub(in crate::data) struct Column {
    pub numbers: Numbers,
    /// The first sample of each sequence, or its first byte. Empty if each has one sample.
    pub sample_starts: Vec<usize>,
    /// For a sparse stream, the first number of each sample, and the index of each number.
    pub entry_starts: Vec<usize>,
    pub indices: Vec<u32>,
}

impl Column {
    /// A dense column with one sample in each sequence.
    pub fn plain(numbers: Numbers) -> Self {
        Self { numbers, sample_starts: Vec::new(), entry_starts: Vec::new(), indices: Vec::new() }
    }
}

impl Table {
    /// Appends those of its sequences that lie in `wanted`.
    pub fn deliver(mut self, wanted: Range<usize>, out: &mut Records<Sequence>) {
        for column in &mut self.columns {
            column.numbers.shrink_to_fit();
            column.sample_starts.shrink_to_fit();
            column.entry_starts.shrink_to_fit();
            column.indices.shrink_to_fit();
        }
        let (mut faults, first) = (std::mem::take(&mut self.faults), self.records.start);
        let rows = wanted.start.max(first) - first..wanted.end.min(self.records.end) - first;
        let table = Arc::new(self);
        for row in rows {
            out.push(faults.remove(&row).map_or_else(
                || Ok(Sequence { table: table.clone(), row: row as u32, key: 0 }),
                Err,
            ));
        }
    }

    pub fn view(&self, stream: usize, row: usize) -> View<'_> {
        let column = &self.columns[stream];
        let starts = &column.sample_starts;
        let samples = if starts.is_empty() { row..row + 1 } else { starts[row]..starts[row + 1] };
        View { stream: &self.streams[stream], column, samples }
    }
}

/// One stream of one sequence. Each byte of a stream of bytes is a sample here.
pub(in crate::data) struct View<'a> {
    pub stream: &'a Stream,
    pub column: &'a Column,
    pub samples: Range<usize>,
}

impl<'a> View<'a> {
    /// Where the column's numbers for some samples are.
    pub fn span(&self, samples: &Range<usize>) -> Range<usize> {
        match self.stream.kind {
            StreamKind::Sparse => {
                self.column.entry_starts[samples.start]..self.column.entry_starts[samples.end]
            }
            _ => samples.start * self.stream.dim()..samples.end * self.stream.dim(),
        }
    }

    /// The span of each sample.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        self.samples.clone().map(|sample| self.span(&(sample..sample + 1)))
    }

    pub fn bytes(&self) -> Result<&'a [u8], DataError> {
        match &self.column.numbers {
            Numbers::U8(bytes) => Ok(&bytes[self.span(&self.samples)]),
            _ => Err(DataError::stream(&self.stream.name, "does not hold bytes")),
        }
    }
}

/// A record of a [`FileSource`](crate::data::FileSource): some samples in each of its streams.
///
/// It is a handle, cheap to clone, that keeps the chunk that it was read with in memory.
#[derive(Clone)]
pub struct Sequence {
    table: Arc<Table>,
    row: u32,
    pub(in crate::data) key: u32,
}

impl Sequence {
    /// The streams of its source.
    pub fn streams(&self) -> &[Stream] {
        &self.table.streams
    }

    /// The number of samples in a stream.
    ///
    /// # Errors
    /// If there is no such stream.
    pub fn samples(&self, stream: &str) -> Result<usize, DataError> {
        let view = self.view(stream)?;
        Ok(if view.stream.kind == StreamKind::Bytes { 1 } else { view.samples.len() })
    }

    /// The numbers that a stream stores, sample after sample. A sparse one stores no zeros.
    ///
    /// # Errors
    /// If there is no such stream.
    pub fn values(&self, stream: &str) -> Result<Vec<f64>, DataError> {
        let (view, mut values) = (self.view(stream)?, Vec::new());
        view.column.numbers.append(view.span(&view.samples), &mut values);
        Ok(values)
    }

    /// The content of a stream of bytes.
    ///
    /// # Errors
    /// If there is no such stream, or it holds other numbers.
    pub fn bytes(&self, stream: &str) -> Result<&[u8], DataError> {
        self.view(stream)?.bytes()
    }

    /// A number to seed this record's augmentation with. It depends only on the randomizer's seed
    /// and the record's position, so it is new in each sweep and the same after a resume.
    pub fn key(&self) -> u64 {
        self.key.into()
    }

    pub(super) fn view(&self, stream: &str) -> Result<View<'_>, DataError> {
        Ok(self.table.view(Stream::find(self.streams(), stream)?, self.row as usize))
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry =
            |stream: &Stream| (stream.name.clone(), self.values(&stream.name).unwrap_or_default());
        f.debug_map().entries(self.streams().iter().map(entry)).finish()
    }
}
