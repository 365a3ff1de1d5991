//! The first pass over a file: where its sequences are, and the faults that no budget covers.

use std::{collections::BTreeMap, path::Path};

use super::{
    CtfConfig,
    syntax::{Borders, Prefix, Role, prefix, samples},
};
use crate::data::{
    DataError, StreamKind,
    format::text::{Indexer, Line},
};

/// What only the whole file shows.
pub(super) struct Facts {
    pub by_id: bool,
    /// The most values in a sample of each dense stream, counted until the declared number is met.
    pub widest: Vec<usize>,
}

impl Facts {
    pub fn to_words(&self) -> Vec<u64> {
        [self.by_id.into()]
            .into_iter()
            .chain(self.widest.iter().map(|&width| width as u64))
            .collect()
    }

    pub fn from_words(words: &[u64]) -> Self {
        Self {
            by_id: words[0] != 0,
            widest: words[1..].iter().map(|&width| width as usize).collect(),
        }
    }
}

pub(super) struct Scanner<'a> {
    path: &'a Path,
    config: &'a CtfConfig,
    /// `None` until a line shows whether the file has ids.
    borders: Option<Borders>,
    /// The ids seen, as runs from first to last: one entry for a file that counts up.
    ids: BTreeMap<u64, u64>,
    widest: Vec<usize>,
    /// The first line of the open sequence, its samples in each stream, and its bytes.
    open: Option<u64>,
    samples: Vec<usize>,
    bytes: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(path: &'a Path, config: &'a CtfConfig) -> Self {
        let zeros = vec![0; config.streams.len()];
        Self {
            path,
            config,
            borders: None,
            ids: BTreeMap::new(),
            widest: zeros.clone(),
            open: None,
            samples: zeros,
            bytes: 0,
        }
    }

    pub fn line(&mut self, indexer: &mut Indexer, line: &Line) -> Result<(), DataError> {
        let prefix = prefix(line.text);
        if prefix == Prefix::Nothing && samples(line.text).next().is_none() {
            return Ok(());
        }
        let has_id = matches!(prefix, Prefix::Id(_)) && !self.config.skip_ids;
        let borders = self.borders.get_or_insert_with(|| Borders::new(has_id));
        if has_id && !borders.by_id {
            let problem = "it has a sequence id, but the first line has none: give that one an id, or set `skip_ids`";
            return Err(DataError::line(self.path, line.number, problem));
        }
        match borders.role(line.text, prefix) {
            Role::Nothing => return Ok(()),
            Role::Continues => {}
            Role::Begins => {
                self.end_sequence(indexer)?;
                if let (Prefix::Id(id), true) = (prefix, has_id) {
                    self.note_id(id, line)?;
                }
                indexer.begin_record(line);
                self.open = Some(line.number);
            }
        }

        for sample in samples(line.text) {
            let Some(index) = sample.stream(&self.config.streams) else { continue };
            let stream = &self.config.streams[index];
            self.samples[index] += 1;
            if stream.kind == StreamKind::Sparse {
                self.bytes += size_of::<usize>()
                    + size_of::<(u32, f32)>() * memchr::memchr_iter(b':', sample.values).count();
                continue;
            }
            self.bytes = self.bytes.saturating_add(stream.dim * size_of::<f32>());
            if self.widest[index] < stream.dim {
                let width = sample
                    .values
                    .split(u8::is_ascii_whitespace)
                    .filter(|value| !value.is_empty())
                    .count();
                self.widest[index] = self.widest[index].max(width);
            }
        }
        Ok(())
    }

    pub fn finish(&mut self, indexer: &mut Indexer) -> Result<Facts, DataError> {
        self.end_sequence(indexer)?;
        Ok(Facts {
            by_id: self.borders.as_ref().is_some_and(|borders| borders.by_id),
            widest: self.widest.clone(),
        })
    }

    fn note_id(&mut self, id: u64, line: &Line) -> Result<(), DataError> {
        match self.ids.range_mut(..=id).next_back() {
            Some((_, last)) if *last >= id => {
                let problem = format!(
                    "the sequence id {id} comes back after another: keep each sequence's lines together"
                );
                return Err(DataError::line(self.path, line.number, problem));
            }
            Some((_, last)) if *last + 1 == id => *last = id,
            _ => drop(self.ids.insert(id, id)),
        }
        Ok(())
    }

    fn end_sequence(&mut self, indexer: &mut Indexer) -> Result<(), DataError> {
        let Some(first_line) = self.open.take() else { return Ok(()) };
        let streams = &self.config.streams;
        if let Some(index) = self.samples.iter().position(|&samples| samples == 0) {
            let problem = format!(
                "the sequence has no sample of the stream {:?}",
                streams[index].name_in_file()
            );
            return Err(DataError::line(self.path, first_line, problem));
        }
        let defining = streams
            .iter()
            .position(|stream| stream.defines_length)
            .map(|index| self.samples[index]);
        let length = defining.or(self.samples.iter().copied().max()).unwrap_or(1);
        indexer.end_record(length, self.bytes.saturating_add(streams.len() * size_of::<usize>()));
        self.samples.fill(0);
        self.bytes = 0;
        Ok(())
    }
}
