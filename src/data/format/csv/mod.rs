//! Tables of numbers as text: a label, and then the features.

mod dialect;
mod row;

use std::{
    collections::BTreeMap,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use burn::config::Config;
use dialect::Dialect;
use row::RowParser;

use super::{
    FileSource, Headings,
    file::DataFile,
    source::Shard,
    text::{Indexer, Line, TextFile},
};
use crate::data::{
    DataError, Extent, Stream, StreamKind,
    sequence::{Column, Numbers, Table},
};

/// Configuration to open CSV files. The first column becomes the stream `label`, and the others
/// the stream `features`.
///
/// What is left unset is taken from each file. Where a file leaves it open, the error says so.
#[derive(Config, Debug)]
pub struct CsvConfig {
    /// The ASCII character between values. Commas, semicolons and tabs are recognised.
    pub delimiter: Option<char>,
    /// Whether the first row holds names instead of numbers.
    pub header: Option<bool>,
    /// Whether `1,500` is one and a half. If not, a comma in a number is an error.
    pub decimal_comma: Option<bool>,
    /// Where indexes are cached. By default, those of files above 16 MiB go to the user's cache folder.
    pub index_folder: Option<PathBuf>,
}

impl CsvConfig {
    /// Opens and indexes files, plain or gzip, as one source. A row with a bad or missing value is
    /// an invalid record.
    ///
    /// # Errors
    /// If a file is unreadable, empty or ambiguous, or has other columns than the first.
    pub fn open(
        &self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<FileSource, DataError> {
        FileSource::new(
            DataFile::open_each(paths)
                .map(|file| self.open_one(file?))
                .collect::<Result<_, _>>()?,
        )
    }

    fn open_one(&self, file: DataFile) -> Result<Box<dyn Shard>, DataError> {
        let (dialect, headings) = Dialect::detect(&file, self)?;
        let scan = |indexer: &mut Indexer, line: Option<Line>| {
            if let Some(line) = line.filter(|line| dialect.is_record(line)) {
                indexer.begin_record(&line);
                indexer.end_record(1, size_of::<f64>() + dialect.features * size_of::<f32>());
            }
            Ok(Vec::new())
        };
        let text =
            TextFile::index(file, self.index_folder.as_deref(), &format!("{dialect:?}"), scan)?;
        let streams = [
            Stream::new("label", StreamKind::Dense, []),
            Stream::new("features", StreamKind::Dense, [dialect.features]),
        ];
        Ok(Box::new(Csv { text, dialect, headings, streams: streams.into() }))
    }
}

struct Csv {
    text: TextFile,
    dialect: Dialect,
    headings: Option<Headings>,

    streams: Arc<[Stream]>,
}

impl Shard for Csv {
    fn path(&self) -> &Path {
        &self.text.file.path
    }

    fn streams(&self) -> &Arc<[Stream]> {
        &self.streams
    }

    fn extent(&self) -> Extent {
        self.text.extent()
    }

    fn read(&self, records: Range<usize>) -> Result<Table, DataError> {
        self.text.parse(&records, |lines, records| {
            let (mut parser, width) = (RowParser::new(&self.dialect), self.dialect.features);
            let (mut labels, mut features) =
                (Vec::with_capacity(records.len()), Vec::with_capacity(records.len() * width));
            let mut faults = BTreeMap::new();
            for (row, line) in lines.filter(|line| self.dialect.is_record(line)).enumerate() {
                labels.push(parser.parse(line.text, &mut features).unwrap_or_else(|problem| {
                    faults.insert(row, DataError::line(self.path(), line.number, problem));
                    0.0
                }));
                features.resize(labels.len() * width, 0.0);
            }
            let records = records.start..records.start + labels.len();
            let columns =
                vec![Column::plain(Numbers::F64(labels)), Column::plain(Numbers::F32(features))];
            Table { streams: self.streams.clone(), columns, records, faults }
        })
    }

    fn headings(&self) -> Option<&Headings> {
        self.headings.as_ref()
    }

    fn identity(&self) -> u64 {
        self.text.identity()
    }
}
