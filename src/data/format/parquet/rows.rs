//! Puts a column's values back into rows, by its repetition and definition levels.

use std::{fs::File, sync::Arc};

use burn::tensor::f16;
use parquet::{
    column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader},
    data_type::{AsBytes, DataType},
    errors::{ParquetError, Result},
    file::{metadata::RowGroupMetaData, serialized_reader::SerializedPageReader},
};

use super::leaf::{Leaf, Value};
use crate::data::{
    StreamKind,
    sequence::{Column, Numbers},
};

/// Levels and undecoded values take several times the memory of the result, so few are held at once.
const LEVELS_PER_READ: usize = 1 << 15;

/// One column of some row groups.
pub(super) struct Rows {
    pub column: Column,
    pub faults: Vec<(usize, &'static str)>,
    pub first_inner_length: Option<usize>,
}

impl Rows {
    pub fn new(leaf: &Leaf) -> Self {
        let column = Column { sample_starts: vec![0], ..Column::plain(leaf.no_numbers()) };
        Self { column, faults: Vec::new(), first_inner_length: None }
    }

    pub fn append(
        &mut self,
        file: &Arc<File>,
        leaf: &Leaf,
        group: &RowGroupMetaData,
    ) -> Result<()> {
        let (chunk, rows) = (group.column(leaf.column), group.num_rows() as usize);
        let pages = SerializedPageReader::new(file.clone(), chunk, rows, None)?;
        let levels_per_row = (chunk.num_values() as usize / rows.max(1)).max(1);
        let mut reading = Reading {
            leaf,
            present: chunk.column_descr().max_def_level(),
            rows_per_read: (LEVELS_PER_READ / levels_per_row).max(1),
            starts: &mut self.column.sample_starts,
            faults: &mut self.faults,
            first_inner_length: &mut self.first_inner_length,
        };
        let read = match (
            get_column_reader(chunk.column_descr_ptr(), Box::new(pages)),
            &mut self.column.numbers,
        ) {
            (ColumnReader::BoolColumnReader(reader), Numbers::U8(out)) => {
                reading.numbers(reader, out, |&value| value.into())
            }
            (ColumnReader::Int32ColumnReader(reader), Numbers::U8(out)) => {
                reading.numbers(reader, out, |&value| value as u8)
            }
            (ColumnReader::Int32ColumnReader(reader), Numbers::I32(out)) => {
                reading.numbers(reader, out, |&value| value)
            }
            (ColumnReader::Int32ColumnReader(reader), Numbers::I64(out)) => {
                reading.numbers(reader, out, |&value| (value as u32).into())
            }
            (ColumnReader::Int64ColumnReader(reader), Numbers::I64(out)) => {
                let read = reading.numbers(reader, out, |&value| value);
                if leaf.value == Value::U64 && out.iter().any(|&value| value < 0) {
                    return Err(ParquetError::General(
                        "it holds an integer of 2^63 or more".into(),
                    ));
                }
                read
            }
            (ColumnReader::FloatColumnReader(reader), Numbers::F32(out)) => {
                reading.numbers(reader, out, |&value| value)
            }
            (ColumnReader::DoubleColumnReader(reader), Numbers::F64(out)) => {
                reading.numbers(reader, out, |&value| value)
            }
            (ColumnReader::FixedLenByteArrayColumnReader(reader), Numbers::F32(out)) => reading
                .numbers(reader, out, |value| {
                    f16::from_le_bytes([value.data()[0], value.data()[1]]).into()
                }),
            (ColumnReader::FixedLenByteArrayColumnReader(reader), Numbers::U8(out)) => {
                reading.bytes(reader, out)
            }
            (ColumnReader::ByteArrayColumnReader(reader), Numbers::U8(out)) => {
                reading.bytes(reader, out)
            }
            _ => Err(ParquetError::General("its type is not that of the schema".into())),
        }?;
        if read != rows {
            return Err(ParquetError::General(format!(
                "it has {read} rows, but the footer promises {rows}"
            )));
        }
        Ok(())
    }
}

struct Reading<'a> {
    leaf: &'a Leaf,
    /// The definition level of a value that is there.
    present: i16,
    rows_per_read: usize,
    starts: &'a mut Vec<usize>,
    faults: &'a mut Vec<(usize, &'static str)>,
    first_inner_length: &'a mut Option<usize>,
}

impl Reading<'_> {
    fn numbers<T: DataType, N>(
        &mut self,
        reader: ColumnReaderImpl<T>,
        out: &mut Vec<N>,
        convert: impl Fn(&T::T) -> N,
    ) -> Result<usize> {
        let dim = self.leaf.dim.max(1);
        self.each_row(reader, |values| {
            out.extend(values.iter().map(&convert));
            out.len() / dim
        })
    }

    fn bytes<T: DataType>(
        &mut self,
        reader: ColumnReaderImpl<T>,
        out: &mut Vec<u8>,
    ) -> Result<usize> {
        self.each_row(reader, |values| {
            values.iter().for_each(|value| out.extend_from_slice(value.as_bytes()));
            out.len()
        })
    }

    /// Shows `store` the values of each row, or none of an invalid one. It returns the samples so far.
    fn each_row<T: DataType>(
        &mut self,
        mut reader: ColumnReaderImpl<T>,
        mut store: impl FnMut(&[T::T]) -> usize,
    ) -> Result<usize> {
        let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
        let first_row = self.starts.len();
        loop {
            definitions.clear();
            repetitions.clear();
            values.clear();
            let (_, _, levels) = reader.read_records(
                self.rows_per_read,
                Some(&mut definitions),
                Some(&mut repetitions),
                &mut values,
            )?;
            if levels == 0 {
                return Ok(self.starts.len() - first_row);
            }
            // A column with no lists, or no nulls, has no such levels.
            definitions.resize(levels, self.present);
            repetitions.resize(levels, 0);

            let (mut definitions, mut values) = (&definitions[..], &values[..]);
            for repetitions in repetitions.chunk_by(|_, &next| next != 0) {
                let defined;
                (defined, definitions) = definitions.split_at(repetitions.len());
                let row;
                (row, values) =
                    values.split_at(defined.iter().filter(|&&level| level == self.present).count());
                let fault = self.fault(repetitions, defined, row.len());
                self.faults.extend(fault.map(|fault| (self.starts.len() - 1, fault)));
                self.starts.push(store(if fault.is_some() { &[] } else { row }));
            }
        }
    }

    fn fault(
        &mut self,
        repetitions: &[i16],
        definitions: &[i16],
        values: usize,
    ) -> Option<&'static str> {
        let Leaf { kind, depth, dim, empty_level, .. } = *self.leaf;
        if values < definitions.len() {
            return (Some(definitions[0]) != empty_level)
                .then_some("it holds a null or an empty inner list");
        }
        if depth == 2 {
            let mut lengths = repetitions.chunk_by(|_, &next| next == 2).map(<[_]>::len).peekable();
            *self.first_inner_length = self.first_inner_length.or(lengths.peek().copied());
            return lengths
                .any(|length| length != dim)
                .then_some("an inner list has another length than the stream's dim");
        }
        (kind == StreamKind::Dense && !values.is_multiple_of(dim))
            .then_some("its length is no multiple of the declared dim")
    }
}
