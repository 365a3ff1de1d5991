//! Cuts an epoch into steps, and each step into one batch for each worker.

use std::ops::Range;

use burn::config::Config;
use serde::{Deserialize, Serialize};

use super::{Lengths, Timeline, even_part};
use crate::data::DataError;

/// What a [`BatchSize`] counts. Where every record is one sample, the two are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Unit {
    /// Records, whatever their length.
    Sequences,
    /// The samples in them, without padding. A sequence longer than a cap is a batch of its own.
    Samples,
}

/// The caps on a batch. A plain number converts to that many sequences for each worker.
#[derive(Config, Debug, Copy, PartialEq, Eq)]
pub struct BatchSize {
    /// What the caps count.
    pub unit: Unit,
    /// The cap on all workers' batches together. With this cap alone, each step holds the same
    /// records for any number of workers.
    pub global: Option<usize>,
    /// The cap on each worker's batch.
    pub per_worker: Option<usize>,
}

impl From<usize> for BatchSize {
    fn from(sequences: usize) -> Self {
        Self::new(Unit::Sequences).with_per_worker(Some(sequences))
    }
}

impl BatchSize {
    /// At most `cap` over all workers together.
    pub fn global(cap: usize, unit: Unit) -> Self {
        Self::new(unit).with_global(Some(cap))
    }

    /// At most `cap` for each worker.
    pub fn per_worker(cap: usize, unit: Unit) -> Self {
        Self::new(unit).with_per_worker(Some(cap))
    }

    pub(in crate::data) fn check(&self, workers: usize) -> Result<(), DataError> {
        match (self.global, self.per_worker) {
            (None, None) | (Some(0), _) | (_, Some(0)) => {
                Err(DataError::Setting("the batch size needs a cap, of at least 1".into()))
            }
            (Some(global), _) if global < workers => Err(DataError::Setting(format!(
                "a global batch size of {global} leaves some of {workers} workers with nothing"
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn per_step(&self, workers: usize) -> usize {
        let all_workers = self.per_worker.unwrap_or(usize::MAX).saturating_mul(workers);
        all_workers.min(self.global.unwrap_or(usize::MAX))
    }
}

/// One worker's view of the steps. All workers compute the same steps, with no communication.
pub(in crate::data) struct Stepper<'a> {
    timeline: &'a Timeline,
    size: BatchSize,
    worker: usize,
    workers: usize,
    /// `None` if each record counts as one.
    lengths: Option<Lengths<'a>>,
}

impl<'a> Stepper<'a> {
    pub fn new(timeline: &'a Timeline, size: BatchSize, worker: usize, workers: usize) -> Self {
        let lengths = timeline.lengths().filter(|_| size.unit == Unit::Samples);
        Self { timeline, size, worker, workers, lengths }
    }

    /// Takes a step off the front of `positions`, and returns this worker's part of it.
    pub fn take(&mut self, positions: &mut Range<usize>) -> Vec<usize> {
        let (start, cap) = (positions.start, self.size.per_step(self.workers));
        let open = start..self.border(positions);
        let Some(lengths) = &mut self.lengths else {
            positions.start += open.len().min(cap);
            let mut step: Vec<_> = (start..positions.start).collect();
            self.sort_by_lane(&mut step, |&position| position);
            return step[even_part(step.len(), self.worker, self.workers)].to_vec();
        };

        let (mut step, mut samples) = (Vec::new(), 0_usize);
        for position in open {
            let length = lengths.at(position);
            samples = samples.saturating_add(length);
            if samples > cap && !step.is_empty() {
                break;
            }
            step.push((position, length));
        }
        positions.start += step.len();
        self.sort_by_lane(&mut step, |&(position, _)| position);
        loop {
            if let Some(cuts) =
                split(&step, self.workers, self.size.per_worker.unwrap_or(usize::MAX))
            {
                return step[cuts[self.worker]..cuts[self.worker + 1]]
                    .iter()
                    .map(|&(position, _)| position)
                    .collect();
            }
            positions.start -= 1;
            step.retain(|&(position, _)| position < positions.start);
        }
    }

    /// The records that this worker gets out of `positions`. For uneven lengths, its expected share.
    pub fn records(&self, positions: Range<usize>) -> usize {
        let share = |records| even_part(records, self.worker, self.workers).len();
        if self.lengths.is_some() || positions.is_empty() {
            return share(positions.len());
        }
        let cap = self.size.per_step(self.workers);
        let of_run = |records: usize| records / cap * share(cap) + share(records % cap);
        let first = self.border(&positions) - positions.start;
        let (rest, sweep) = (positions.len() - first, self.timeline.layout.records);
        of_run(first) + rest / sweep * of_run(sweep) + of_run(rest % sweep)
    }

    /// The position that a step from the front of `positions` may not pass.
    fn border(&self, positions: &Range<usize>) -> usize {
        let sweep = self.timeline.layout.records;
        let sweep_end = (positions.start / sweep + 1).saturating_mul(sweep);
        if self.timeline.config.cross_sweeps { positions.end } else { positions.end.min(sweep_end) }
    }

    /// Workers take runs of a step in this order, so each keeps to the same lanes, and with them to
    /// its own chunks. With the lanes' bits reversed, that also holds for steps that miss some lanes.
    fn sort_by_lane<T>(&self, step: &mut [T], position: impl Fn(&T) -> usize) {
        if self.workers > 1 {
            step.sort_by_cached_key(|record| {
                self.timeline.place(position(record)).lane.reverse_bits()
            });
        }
    }
}

/// Cuts `(position, length)` pairs into a run for each worker, or gives `None` if no runs keep to `cap`.
fn split(step: &[(usize, usize)], workers: usize, cap: usize) -> Option<Vec<usize>> {
    let mut before = vec![0];
    for (index, &(_, length)) in step.iter().enumerate() {
        before.push(before[index] + length);
    }
    let total = before[step.len()];
    let cuts_by = |wish: &dyn Fn(usize, usize) -> usize| {
        let mut cuts = vec![0];
        for worker in 1..workers {
            // Nobody goes without while another has two.
            let earliest = (cuts[worker - 1] + 1).min(step.len());
            let latest = step.len().saturating_sub(workers - worker).max(earliest);
            cuts.push(wish(worker, cuts[worker - 1]).clamp(earliest, latest));
        }
        cuts.push(step.len());
        let keeps_to_cap =
            |&[start, end]: &[usize; 2]| end - start <= 1 || before[end] - before[start] <= cap;
        cuts.array_windows().all(keeps_to_cap).then_some(cuts)
    };
    let balanced = |worker, _| {
        let goal = even_part(total, worker, workers).start;
        let above = before.partition_point(|&samples| samples < goal);
        above - usize::from(above > 0 && goal - before[above - 1] < before[above] - goal)
    };
    let filled = |_, start: usize| {
        before.partition_point(|&samples| samples <= before[start].saturating_add(cap)) - 1
    };
    cuts_by(&balanced).or_else(|| cuts_by(&filled))
}
