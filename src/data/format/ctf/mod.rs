//! CNTK Text Format: lines of `id |stream values |stream index:value |# comment`.

mod parse;
mod scan;
mod syntax;

use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use burn::config::Config;
use scan::{Facts, Scanner};

use super::{FileSource, file::DataFile, source::Shard, text::TextFile};
use crate::data::{DataError, Extent, Stream, StreamConfig, StreamKind, sequence::Table};

/// Configuration to open files in CNTK Text Format.
#[derive(Config, Debug)]
pub struct CtfConfig {
    /// The dense and sparse streams to read. Others in the file are passed over.
    pub streams: Vec<StreamConfig>,
    /// Makes each line a sequence, whatever its id.
    #[config(default = false)]
    pub skip_ids: bool,
    /// Where indexes are cached. By default, those of files above 16 MiB go to the user's cache folder.
    pub index_folder: Option<PathBuf>,
}

impl CtfConfig {
    /// Opens and indexes files, plain or gzip, as one source. A sequence with a malformed line is an
    /// invalid record.
    ///
    /// # Errors
    /// If a file is unreadable, its ids are inconsistent, a sequence lacks a stream, or no sample of
    /// a dense stream is as wide as was declared.
    pub fn open(
        &self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<FileSource, DataError> {
        StreamConfig::check(&self.streams)?;
        if self.streams.is_empty()
            || self.streams.iter().any(|stream| stream.kind == StreamKind::Bytes)
        {
            return Err(DataError::Setting(
                "a CTF file needs its dense and sparse streams declared".into(),
            ));
        }
        let streams = self
            .streams
            .iter()
            .map(|stream| Stream::new(&stream.name, stream.kind, [stream.dim]))
            .collect();
        let files: Vec<_> = DataFile::open_each(paths)
            .map(|file| self.open_one(file?, &streams))
            .collect::<Result<_, _>>()?;

        for (index, stream) in
            self.streams.iter().enumerate().filter(|(_, stream)| stream.kind == StreamKind::Dense)
        {
            let filled = files.iter().filter(|file| file.extent().records() > 0);
            let widest =
                filled.map(|file| (file.facts.widest[index], file)).max_by_key(|(width, _)| *width);
            if let Some((width, file)) = widest.filter(|(width, _)| *width < stream.dim) {
                let (name, dim) = (&stream.name, stream.dim);
                return Err(file.text.file.invalid(format!("stream {name:?} is declared with {dim} values, but no sample has more than {width}")));
            }
        }
        FileSource::new(files.into_iter().map(|file| Box::new(file) as _).collect())
    }

    fn open_one(&self, file: DataFile, streams: &Arc<[Stream]>) -> Result<Ctf, DataError> {
        let path = file.path.clone();
        let mut scanner = Scanner::new(&path, self);
        let settings = format!("{:?} {}", self.streams, self.skip_ids);
        let text =
            TextFile::index(file, self.index_folder.as_deref(), &settings, |indexer, line| {
                match line {
                    Some(line) => scanner.line(indexer, &line).map(|()| Vec::new()),
                    None => scanner.finish(indexer).map(|facts| facts.to_words()),
                }
            })?;
        Ok(Ctf {
            facts: Facts::from_words(text.facts()),
            text,
            declared: self.streams.clone(),
            streams: streams.clone(),
        })
    }
}

struct Ctf {
    text: TextFile,
    facts: Facts,
    declared: Vec<StreamConfig>,
    streams: Arc<[Stream]>,
}

impl Shard for Ctf {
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
            parse::sequences(self, lines, &records).into_table(records.start)
        })
    }

    fn lengths(&self) -> Result<Option<Vec<u32>>, DataError> {
        Ok(self.text.lengths())
    }

    fn identity(&self) -> u64 {
        self.text.identity()
    }
}
