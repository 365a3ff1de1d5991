use std::{collections::BTreeMap, sync::Arc};

use super::{Column, Numbers, Sequence, Stream, StreamKind, Table};
use crate::data::{DataError, Records};

/// Makes [`Sequence`]s, so that a source of your own can use their batches and transforms.
///
/// Add the samples of one sequence, end it, and go on to the next.
pub struct SequenceBuilder {
    streams: Arc<[Stream]>,
    pub(in crate::data) columns: Vec<Growing>,
    rows: usize,
    faults: BTreeMap<usize, DataError>,
}

/// A [`Column`] of `f32` while it is written.
pub(in crate::data) struct Growing {
    pub values: Vec<f32>,
    pub indices: Vec<u32>,
    entry_starts: Vec<usize>,
    sample_starts: Vec<usize>,
    samples: usize,
}

impl Growing {
    /// Ends the sample whose values, and indices if it is sparse, have been pushed.
    pub fn end_sample(&mut self, kind: StreamKind) {
        self.samples += 1;
        if kind == StreamKind::Sparse {
            self.entry_starts.push(self.values.len());
        }
    }

    /// The samples of the sequence that is being written.
    pub fn open_samples(&self) -> usize {
        self.samples - self.sample_starts[self.sample_starts.len() - 1]
    }
}

impl SequenceBuilder {
    /// A builder for dense and sparse streams.
    pub fn new(streams: impl Into<Arc<[Stream]>>) -> Self {
        let streams = streams.into();
        let empty = |_| Growing {
            values: Vec::new(),
            indices: Vec::new(),
            entry_starts: vec![0],
            sample_starts: vec![0],
            samples: 0,
        };
        Self {
            columns: streams.iter().map(empty).collect(),
            streams,
            rows: 0,
            faults: BTreeMap::new(),
        }
    }

    /// Adds samples to a dense stream, one after another.
    ///
    /// # Errors
    /// If there is no such dense stream, or `values` is not a whole number of samples.
    pub fn dense(&mut self, stream: &str, values: &[f32]) -> Result<(), DataError> {
        let (dim, column) = self.column(stream, StreamKind::Dense)?;
        if dim == 0 || !values.len().is_multiple_of(dim) {
            return Err(DataError::stream(
                stream,
                format!("takes samples of {dim} values, not {}", values.len()),
            ));
        }
        column.values.extend_from_slice(values);
        column.samples += values.len() / dim;
        Ok(())
    }

    /// Adds one sample to a sparse stream, as pairs of index and value.
    ///
    /// # Errors
    /// If there is no such sparse stream, or an index is not below its dim.
    pub fn sparse(&mut self, stream: &str, entries: &[(u32, f32)]) -> Result<(), DataError> {
        let (dim, column) = self.column(stream, StreamKind::Sparse)?;
        if let Some((index, _)) = entries.iter().find(|(index, _)| *index as usize >= dim) {
            return Err(DataError::stream(
                stream,
                format!("takes indices below {dim}, not {index}"),
            ));
        }
        column.indices.extend(entries.iter().map(|entry| entry.0));
        column.values.extend(entries.iter().map(|entry| entry.1));
        column.end_sample(StreamKind::Sparse);
        Ok(())
    }

    /// Ends the current sequence. With a `fault`, it is an invalid record.
    pub fn end_sequence(&mut self, fault: Option<DataError>) {
        self.faults.extend(fault.map(|fault| (self.rows, fault)));
        self.rows += 1;
        self.columns.iter_mut().for_each(|column| column.sample_starts.push(column.samples));
    }

    /// The sequences that have been ended.
    pub fn finish(self) -> Records<Sequence> {
        let (mut records, rows) = (Records::default(), self.rows);
        self.into_table(0).deliver(0..rows, &mut records);
        records
    }

    pub(in crate::data) fn into_table(self, first_record: usize) -> Table {
        let column = |Growing { values, indices, entry_starts, sample_starts, .. }| Column {
            numbers: Numbers::F32(values),
            sample_starts,
            entry_starts,
            indices,
        };
        Table {
            streams: self.streams,
            columns: self.columns.into_iter().map(column).collect(),
            records: first_record..first_record + self.rows,
            faults: self.faults,
        }
    }

    fn column(&mut self, name: &str, kind: StreamKind) -> Result<(usize, &mut Growing), DataError> {
        let index = Stream::find(&self.streams, name)?;
        if self.streams[index].kind != kind {
            return Err(DataError::stream(name, format!("is not {kind:?}")));
        }
        Ok((self.streams[index].dim(), &mut self.columns[index]))
    }
}
