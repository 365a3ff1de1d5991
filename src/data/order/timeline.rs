use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use super::{Group, Layout, Sweep};
use crate::data::{BlockRandomizerConfig, ChunkSource, DataError, EpochSize, Window};

/// The sweeps of one randomizer, end to end, and the epochs that they are cut into.
pub(in crate::data) struct Timeline {
    pub config: BlockRandomizerConfig,
    pub layout: Arc<Layout>,
    /// Set when something is counted in samples; `None` inside if each record is one.
    lengths: OnceLock<Option<Vec<u32>>>,
    /// Workers are in at most two sweeps at a time, so they share those.
    recent: Mutex<VecDeque<Arc<Sweep>>>,
    /// The positions whose sample count has been worked out, by that count.
    marks: Mutex<BTreeMap<usize, usize>>,
    /// The samples in a sweep, if a window or an epoch is counted in them.
    samples: usize,
}

/// Where a position lies, before its group is shuffled.
#[derive(Clone, Copy)]
pub(in crate::data) struct Place {
    pub sweep: usize,
    pub lane: usize,
    pub offset: usize,
}

impl Timeline {
    pub fn new(
        source: &impl ChunkSource,
        config: &BlockRandomizerConfig,
    ) -> Result<Self, DataError> {
        let extent = source.extent();
        let records = extent.records();
        let lengths = OnceLock::new();
        if matches!(config.window, Window::Samples(_))
            || matches!(config.epoch_size, EpochSize::Samples(_))
        {
            let _ = lengths.set(checked_lengths(source, records)?);
        }
        let listed = lengths.get().and_then(Option::as_ref);
        let samples =
            listed.map_or(records, |lengths| lengths.iter().map(|&length| length as usize).sum());

        let (count, unit) = match config.epoch_size {
            EpochSize::Sweeps(sweeps) => (sweeps, samples),
            EpochSize::Samples(_) if records == 0 => {
                return Err(DataError::Setting(
                    "an epoch in samples needs data, and there is none".into(),
                ));
            }
            EpochSize::Samples(samples) => (samples, 1),
        };
        if count == 0 || count.saturating_mul(unit) > usize::MAX / 2 {
            let size = config.epoch_size;
            return Err(DataError::Setting(format!(
                "an epoch of {size:?} is empty or too long to count"
            )));
        }
        let layout = Arc::new(Layout::new(&extent, config.window, samples, config.shuffle)?);
        Ok(Self {
            config: config.clone(),
            layout,
            lengths,
            recent: Mutex::default(),
            marks: Mutex::default(),
            samples,
        })
    }

    pub fn load_lengths(&self, source: &impl ChunkSource) -> Result<(), DataError> {
        if self.lengths.get().is_none() {
            let _ = self.lengths.set(checked_lengths(source, self.layout.records)?);
        }
        Ok(())
    }

    /// A reader of lengths, if they have been loaded and are not all one.
    pub fn lengths(&self) -> Option<Lengths<'_>> {
        let by_record = self.lengths.get()?.as_deref()?;
        Some(Lengths {
            timeline: self,
            by_record,
            groups: (0..self.layout.lanes).map(|_| None).collect(),
        })
    }

    pub fn sweep(&self, index: usize) -> Arc<Sweep> {
        let mut recent = self.recent.lock();
        if let Some(sweep) = recent.iter().find(|sweep| sweep.index == index) {
            return sweep.clone();
        }
        let seed = self.config.shuffle.then_some(self.config.seed);
        recent.truncate(1);
        recent.push_front(Arc::new(Sweep::new(self.layout.clone(), seed, index)));
        recent[0].clone()
    }

    pub fn place(&self, position: usize) -> Place {
        let Layout { records, lanes, .. } = *self.layout;
        let (sweep, within) = (position / records, position % records);
        let lane = within % lanes;
        Place { sweep, lane, offset: super::even_part(records, lane, lanes).start + within / lanes }
    }

    /// The positions of an epoch.
    pub fn epoch(&self, epoch: usize) -> Range<usize> {
        let start = |epoch: usize| match self.config.epoch_size {
            EpochSize::Sweeps(sweeps) => epoch.saturating_mul(sweeps * self.layout.records),
            EpochSize::Samples(samples) => self.first_position_from(epoch.saturating_mul(samples)),
        };
        start(epoch)..start(epoch.saturating_add(1))
    }

    /// The position of the first record that starts at or after a sample.
    fn first_position_from(&self, sample: usize) -> usize {
        let Some(mut lengths) = self.lengths() else { return sample };
        let mut marks = self.marks.lock();
        let sweep = sample / self.samples;
        let sweep_start = (sweep * self.samples, sweep * self.layout.records);
        let mark = marks.range(sweep_start.0..=sample).next_back();
        let (mut passed, mut position) =
            mark.map_or(sweep_start, |(&passed, &position)| (passed, position));

        let mut last_before = (passed, position);
        while passed < sample {
            last_before = (passed, position);
            passed = passed.saturating_add(lengths.at(position));
            position += 1;
        }
        marks.insert(last_before.0, last_before.1);
        position
    }
}

fn checked_lengths(
    source: &impl ChunkSource,
    records: usize,
) -> Result<Option<Vec<u32>>, DataError> {
    let Some(mut lengths) = source.lengths()? else { return Ok(None) };
    if lengths.len() != records {
        return Err(DataError::Chunk {
            records: 0..records,
            problem: format!("it gave {} lengths", lengths.len()),
        });
    }
    // An empty sequence still takes a row of its batch.
    lengths.iter_mut().for_each(|length| *length = (*length).max(1));
    Ok(Some(lengths))
}

/// Looks up the lengths of the records along the timeline, without reading them.
pub(in crate::data) struct Lengths<'a> {
    timeline: &'a Timeline,
    by_record: &'a [u32],
    /// The last group visited in each lane, with its sweep.
    groups: Vec<Option<(usize, Group)>>,
}

impl Lengths<'_> {
    pub fn at(&mut self, position: usize) -> usize {
        let Place { sweep, lane, offset } = self.timeline.place(position);
        self.groups[lane]
            .take_if(|(held, group)| *held != sweep || !group.offsets.contains(&offset));
        let (_, group) = self.groups[lane]
            .get_or_insert_with(|| (sweep, self.timeline.sweep(sweep).group(lane, offset)));
        let (chunk, index) = group.record(offset);
        self.by_record[self.timeline.layout.chunk(group.chunks[chunk]).start + index] as usize
    }
}
