use std::{
    ops::{ControlFlow, Range},
    path::Path,
};

use xxhash_rust::xxh3::Xxh3;

use super::{
    cache::Cache,
    lines::{Line, Lines, for_each_line},
};
use crate::data::{
    Block, DataError, Extent,
    format::{
        file::DataFile,
        source::{HANDLE_BYTES, block_starts, covering},
    },
    order::MIN_CHUNK_BYTES,
};

/// Ends a block even where little of its text is decoded, to bound the cost of reading it.
const MAX_BLOCK_TEXT: u64 = 1 << 20;

/// Where the records of a text file are. It does not depend on the window, so it can be cached.
#[derive(Default)]
pub(super) struct Index {
    /// The offset and line number of each block.
    pub entries: Vec<[u64; 2]>,
    pub blocks: Vec<Block>,
    /// Empty if each record is one sample.
    pub lengths: Vec<u32>,
    /// What else the format learned from the whole file.
    pub facts: Vec<u64>,
    pub content_hash: u64,
}

/// Builds an index from what a format says about each line.
#[derive(Default)]
pub(in crate::data::format) struct Indexer {
    index: Index,
    records: usize,
}

impl Indexer {
    pub fn begin_record(&mut self, line: &Line) {
        let Index { entries, blocks, .. } = &mut self.index;
        let has_room = |(block, [offset, _]): (&Block, &[u64; 2])| {
            block.bytes < MIN_CHUNK_BYTES && line.offset - offset < MAX_BLOCK_TEXT
        };
        if !blocks.last().zip(entries.last()).is_some_and(has_room) {
            entries.push([line.offset, line.number]);
            blocks.push(Block::default());
        }
    }

    /// `bytes` is the memory that the record's numbers will take.
    pub fn end_record(&mut self, samples: usize, bytes: usize) {
        let Index { blocks, lengths, .. } = &mut self.index;
        let block = blocks.last_mut().expect("the record was begun");
        *block = Block {
            records: block.records + 1,
            bytes: block.bytes.saturating_add(bytes).saturating_add(HANDLE_BYTES),
        };
        if samples != 1 || !lengths.is_empty() {
            lengths.resize(self.records, 1);
            lengths.push(samples.try_into().unwrap_or(u32::MAX));
        }
        self.records += 1;
    }
}

/// A text file with its index.
pub(in crate::data::format) struct TextFile {
    pub file: DataFile,
    index: Index,
    starts: Vec<usize>,
}

impl TextFile {
    /// Takes the index from the cache, or shows `scan` each line and then `None`, on which it gives
    /// its facts. `settings` describes all that its answers depend on.
    pub fn index(
        file: DataFile,
        cache_folder: Option<&Path>,
        settings: &str,
        mut scan: impl FnMut(&mut Indexer, Option<Line>) -> Result<Vec<u64>, DataError>,
    ) -> Result<Self, DataError> {
        let cache = Cache::of(&file, cache_folder, settings);
        let index = match cache.as_ref().and_then(Cache::load) {
            Some(index) => index,
            None => {
                let (mut indexer, mut hasher) = (Indexer::default(), Xxh3::new());
                for_each_line(&file, |line| {
                    hasher.update(line.text);
                    hasher.update(b"\n");
                    scan(&mut indexer, Some(line)).map(|_| ControlFlow::Continue(()))
                })?;
                let facts = scan(&mut indexer, None)?;
                let index = Index { facts, content_hash: hasher.digest(), ..indexer.index };
                cache.inspect(|cache| cache.save(&index));
                index
            }
        };
        Ok(Self { file, starts: block_starts(&index.blocks), index })
    }

    pub fn facts(&self) -> &[u64] {
        &self.index.facts
    }

    pub fn extent(&self) -> Extent {
        Extent::Blocks(self.index.blocks.clone())
    }

    pub fn lengths(&self) -> Option<Vec<u32>> {
        (!self.index.lengths.is_empty()).then(|| self.index.lengths.clone())
    }

    pub fn identity(&self) -> u64 {
        self.index.content_hash
    }

    /// Shows `parse` the lines of the blocks that hold `records`, and all the records of those blocks.
    pub fn parse<T>(
        &self,
        records: &Range<usize>,
        parse: impl FnOnce(&mut dyn Iterator<Item = Line>, Range<usize>) -> T,
    ) -> Result<T, DataError> {
        let blocks = covering(&self.starts, records);
        let [offset, number] = self.index.entries[blocks.start];
        let end = self.index.entries.get(blocks.end).map_or(self.file.len, |[offset, _]| *offset);
        let text = self.file.read(offset..end)?;
        Ok(parse(
            &mut Lines { rest: &text, number, offset },
            self.starts[blocks.start]..self.starts[blocks.end],
        ))
    }
}
