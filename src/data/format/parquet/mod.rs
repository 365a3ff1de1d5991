//! Parquet, read a row group at a time.

mod leaf;
mod rows;

use std::{collections::BTreeMap, fs::File, ops::Range, path::Path, sync::Arc};

use burn::config::Config;
use leaf::Leaf;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use rows::Rows;

use super::{
    FileSource,
    file::DataFile,
    source::{HANDLE_BYTES, Shard, block_starts, covering, guarded},
};
use crate::data::{Block, DataError, Extent, Stream, StreamConfig, StreamKind, sequence::Table};

/// Configuration to open Parquet files, in which each row is a sequence and each column a stream.
///
/// | Column | Stream |
/// |---|---|
/// | number or boolean | one sample of one number |
/// | list of numbers | a sample for each number |
/// | list of equally long lists | a sample for each inner list |
/// | binary, string, or a Hugging Face image or audio struct | bytes |
///
/// The fields of another struct are streams named `column.field`.
#[derive(Config, Debug)]
pub struct ParquetConfig {
    /// The columns to read; by default all of the kinds above. A dense `dim` cuts a list of numbers
    /// into samples of that many.
    #[config(default = "Vec::new()")]
    pub streams: Vec<StreamConfig>,
}

impl ParquetConfig {
    /// Opens files as one source. A row with a null in a column that is read is an invalid record.
    ///
    /// # Errors
    /// If a file is unreadable or damaged, lacks a declared stream, or has other streams than the first.
    pub fn open(
        &self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<FileSource, DataError> {
        StreamConfig::check(&self.streams)?;
        let open =
            |path: &Path| guarded(path, || Ok(Box::new(self.open_one(path)?) as Box<dyn Shard>));
        FileSource::new(
            paths.into_iter().map(|path| open(path.as_ref())).collect::<Result<_, _>>()?,
        )
    }

    fn open_one(&self, path: &Path) -> Result<Parquet, DataError> {
        let file = DataFile::open(path)?;
        let metadata = ParquetMetaDataReader::new()
            .parse_and_finish(&file.reopen()?)
            .map_err(|error| file.invalid(error))?;
        let found = Leaf::all(metadata.file_metadata().schema_descr());
        let select =
            |stream| Leaf::declared(&found, stream).map_err(|problem| file.invalid(problem));
        let leaves = if self.streams.is_empty() {
            found.clone()
        } else {
            self.streams.iter().map(select).collect::<Result<_, _>>()?
        };
        if leaves.is_empty() {
            return Err(file.invalid("it has no column of numbers, lists of numbers or bytes"));
        }

        let mut blocks = Vec::new();
        for group in metadata.row_groups() {
            let ends_in_file = |(start, len): (u64, u64)| start.saturating_add(len) <= file.len;
            let records = u32::try_from(group.num_rows())
                .ok()
                .filter(|_| group.columns().iter().all(|column| ends_in_file(column.byte_range())));
            let records = records
                .ok_or_else(|| file.invalid("its footer promises more than the file holds"))?
                as usize;
            let bytes = leaves.iter().map(|leaf| leaf.bytes(group.column(leaf.column), records));
            blocks.push(Block {
                records,
                bytes: bytes.fold(records * HANDLE_BYTES, usize::saturating_add),
            });
        }
        let mut parquet = Parquet {
            file,
            metadata,
            leaves,
            starts: block_starts(&blocks),
            blocks,
            streams: [].into(),
        };
        for index in 0..parquet.leaves.len() {
            if parquet.leaves[index].dim == 0 {
                parquet.leaves[index].dim = parquet.first_inner_length(&parquet.leaves[index])?;
            }
        }
        parquet.streams = parquet.leaves.iter().map(Leaf::stream).collect();
        Ok(parquet)
    }
}

struct Parquet {
    file: DataFile,
    metadata: ParquetMetaData,
    leaves: Vec<Leaf>,
    streams: Arc<[Stream]>,
    blocks: Vec<Block>,
    starts: Vec<usize>,
}

impl Parquet {
    fn rows(&self, file: &Arc<File>, leaf: &Leaf, groups: Range<usize>) -> Result<Rows, DataError> {
        let mut rows = Rows::new(leaf);
        for group in groups {
            let appended = rows.append(file, leaf, self.metadata.row_group(group));
            appended.map_err(|error| {
                self.file.invalid(format!("row group {group}, column {:?}: {error}", leaf.name))
            })?;
        }
        Ok(rows)
    }

    /// The schema does not say how long inner lists are.
    fn first_inner_length(&self, leaf: &Leaf) -> Result<usize, DataError> {
        let file = Arc::new(self.file.reopen()?);
        for group in 0..self.blocks.len() {
            if let Some(length) = self.rows(&file, leaf, group..group + 1)?.first_inner_length {
                return Ok(length);
            }
        }
        Ok(1)
    }
}

impl Shard for Parquet {
    fn path(&self) -> &Path {
        &self.file.path
    }

    fn streams(&self) -> &Arc<[Stream]> {
        &self.streams
    }

    fn extent(&self) -> Extent {
        Extent::Blocks(self.blocks.clone())
    }

    fn read(&self, records: Range<usize>) -> Result<Table, DataError> {
        let (file, groups) = (Arc::new(self.file.reopen()?), covering(&self.starts, &records));
        let records = self.starts[groups.start]..self.starts[groups.end];
        let (mut columns, mut faults) = (Vec::new(), BTreeMap::new());
        for leaf in &self.leaves {
            let rows = self.rows(&file, leaf, groups.clone())?;
            for (row, problem) in rows.faults {
                let problem =
                    format!("row {}, column {:?}: {problem}", records.start + row, leaf.name);
                faults.entry(row).or_insert_with(|| self.file.invalid(problem));
            }
            columns.push(rows.column);
        }
        Ok(Table { streams: self.streams.clone(), columns, records, faults })
    }

    /// Parquet does not record the lengths of lists, so this reads their columns once.
    fn lengths(&self) -> Result<Option<Vec<u32>>, DataError> {
        let has_chosen = self.leaves.iter().any(|leaf| leaf.defines_length);
        let counts = |leaf: &&Leaf| {
            leaf.depth > 0 && leaf.kind == StreamKind::Dense && leaf.defines_length == has_chosen
        };
        let (file, mut lengths) = (Arc::new(self.file.reopen()?), None);
        for leaf in self.leaves.iter().filter(counts) {
            let lengths = lengths.get_or_insert_with(|| vec![0; self.starts[self.blocks.len()]]);
            for (group, &first) in self.starts[..self.blocks.len()].iter().enumerate() {
                let starts = self.rows(&file, leaf, group..group + 1)?.column.sample_starts;
                for (length, [start, end]) in
                    lengths[first..].iter_mut().zip(starts.array_windows())
                {
                    *length = u32::try_from(end - start).unwrap_or(u32::MAX).max(*length);
                }
            }
        }
        Ok(lengths)
    }

    fn identity(&self) -> u64 {
        self.file.identity
    }
}
