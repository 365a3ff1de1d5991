//! Files that hold one array of numbers after a header, whose first dimension counts the records.

use std::{collections::BTreeMap, ops::Range, path::Path, sync::Arc};

use burn::tensor::f16;

use super::{
    FileSource,
    file::DataFile,
    source::{HANDLE_BYTES, Shard},
};
use crate::data::{
    DataError, Extent, Stream, StreamKind,
    sequence::{Column, Numbers, Table},
    state::hash_words,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Element {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    F32,
    F64,
}

impl Element {
    /// The bytes of a number in the file, and in memory.
    fn sizes(self) -> (usize, usize) {
        match self {
            Self::U8 => (1, 1),
            Self::I8 => (1, 4),
            Self::U16 | Self::I16 | Self::F16 => (2, 4),
            Self::I32 | Self::F32 => (4, 4),
            Self::U32 => (4, 8),
            Self::U64 | Self::I64 | Self::F64 => (8, 8),
        }
    }

    pub fn is_integer(self) -> bool {
        !matches!(self, Self::F16 | Self::F32 | Self::F64)
    }

    /// Gives `None` for a `u64` that no `i64` holds.
    fn decode(self, bytes: Vec<u8>, big_endian: bool) -> Option<Numbers> {
        macro_rules! each {
            ($type:ty) => {
                bytes.as_chunks().0.iter().map(|&number| {
                    if big_endian {
                        <$type>::from_be_bytes(number)
                    } else {
                        <$type>::from_le_bytes(number)
                    }
                })
            };
        }
        Some(match self {
            Self::U8 => Numbers::U8(bytes),
            Self::I8 => Numbers::I32(each!(i8).map(i32::from).collect()),
            Self::U16 => Numbers::I32(each!(u16).map(i32::from).collect()),
            Self::I16 => Numbers::I32(each!(i16).map(i32::from).collect()),
            Self::U32 => Numbers::I64(each!(u32).map(i64::from).collect()),
            Self::I32 => Numbers::I32(each!(i32).collect()),
            Self::U64 => Numbers::I64(
                each!(u64).map(|number| number.try_into().ok()).collect::<Option<_>>()?,
            ),
            Self::I64 => Numbers::I64(each!(i64).collect()),
            Self::F16 => Numbers::F32(each!(f16).map(f32::from).collect()),
            Self::F32 => Numbers::F32(each!(f32).collect()),
            Self::F64 => Numbers::F64(each!(f64).collect()),
        })
    }
}

pub(super) struct Header {
    pub element: Element,
    pub big_endian: bool,
    /// The first index varies fastest, so each number of a record lies in another part of the file.
    pub column_major: bool,
    pub records: usize,
    /// The dimensions after the first.
    pub shape: Vec<usize>,
    pub payload_start: u64,
}

/// An array whose header agrees with its file's length.
pub(super) struct Array {
    pub file: DataFile,
    pub header: Header,
    width: usize,
}

impl Array {
    pub fn new(file: DataFile, header: Header) -> Result<Self, DataError> {
        let Header { records, shape, .. } = &header;
        let size = header.element.sizes().0;
        let width = shape.iter().try_fold(1_usize, |width, &size| width.checked_mul(size));
        let width = width.filter(|width| (1..=usize::MAX / 16).contains(width));
        let Some((width, promised)) =
            width.and_then(|width| Some((width, (width * size).checked_mul(*records)?)))
        else {
            return Err(file
                .invalid(format!("its header is damaged: {records} records of shape {shape:?}")));
        };
        let found = file.len.saturating_sub(header.payload_start);
        if found != promised as u64 {
            let fault = if found < promised as u64 { "truncated" } else { "too long" };
            return Err(file.invalid(format!(
                "the file is {fault}: its header promises {records} records in {promised} bytes, but {found} follow"
            )));
        }
        Ok(Self { file, header, width })
    }

    pub fn read(&self, records: Range<usize>) -> Result<Numbers, DataError> {
        let Header { element, big_endian, column_major, payload_start, .. } = self.header;
        let size = element.sizes().0;
        let span = |numbers: Range<usize>| {
            payload_start + (numbers.start * size) as u64
                ..payload_start + (numbers.end * size) as u64
        };
        let bytes = if column_major {
            let firsts =
                (0..self.width).map(|number| self.stored_column(number) * self.header.records);
            let columns = self
                .file
                .read_all(firsts.map(|first| span(first + records.start..first + records.end)))?;
            let mut rows = Vec::with_capacity(columns.len());
            for row in 0..records.len() {
                columns
                    .chunks(records.len() * size)
                    .for_each(|column| rows.extend(&column[row * size..][..size]));
            }
            rows
        } else {
            self.file.read(span(records.start * self.width..records.end * self.width))?
        };
        element
            .decode(bytes, big_endian)
            .ok_or_else(|| self.file.invalid("it holds an integer of 2^63 or more"))
    }

    /// Where the row-major `number` of a record comes in column-major order.
    fn stored_column(&self, number: usize) -> usize {
        let step = |(rest, column): (usize, usize), &size: &usize| {
            (rest / size, column * size + rest % size)
        };
        self.header.shape.iter().rev().fold((number, 0), step).1
    }
}

/// Arrays of equally many records, one for each stream.
struct Arrays {
    streams: Arc<[Stream]>,
    arrays: Vec<Array>,
}

pub(super) fn open_each<'a, P: AsRef<Path>>(
    files: impl IntoIterator<Item = (&'a str, P)>,
    open: fn(&Path) -> Result<Array, DataError>,
) -> Result<FileSource, DataError> {
    side_by_side(
        files
            .into_iter()
            .map(|(name, path)| Ok((name, open(path.as_ref())?)))
            .collect::<Result<_, DataError>>()?,
    )
}

pub(super) fn side_by_side(named: Vec<(&str, Array)>) -> Result<FileSource, DataError> {
    let Some((_, first)) = named.first() else { return FileSource::new(Vec::new()) };
    for (index, (name, array)) in named.iter().enumerate() {
        if named[..index].iter().any(|(other, _)| other == name) {
            return Err(DataError::stream(name, "is declared twice"));
        }
        let (found, wanted) = (array.header.records, first.header.records);
        if found != wanted {
            return Err(array.file.invalid(format!(
                "it has {found} records, but {} has {wanted}",
                first.file.path.display()
            )));
        }
    }
    let streams = named
        .iter()
        .map(|(name, array)| Stream::new(*name, StreamKind::Dense, array.header.shape.clone()))
        .collect();
    FileSource::new(vec![Box::new(Arrays {
        streams,
        arrays: named.into_iter().map(|(_, array)| array).collect(),
    })])
}

impl Shard for Arrays {
    fn path(&self) -> &Path {
        &self.arrays[0].file.path
    }

    fn streams(&self) -> &Arc<[Stream]> {
        &self.streams
    }

    fn extent(&self) -> Extent {
        let bytes = self.arrays.iter().map(|array| array.width * array.header.element.sizes().1);
        Extent::Uniform {
            records: self.arrays[0].header.records,
            record_bytes: bytes.fold(HANDLE_BYTES, usize::saturating_add),
        }
    }

    fn read(&self, records: Range<usize>) -> Result<Table, DataError> {
        let columns =
            self.arrays.iter().map(|array| array.read(records.clone()).map(Column::plain));
        Ok(Table {
            streams: self.streams.clone(),
            columns: columns.collect::<Result<_, _>>()?,
            records,
            faults: BTreeMap::new(),
        })
    }

    fn identity(&self) -> u64 {
        hash_words(self.arrays.iter().map(|array| array.file.identity))
    }
}
