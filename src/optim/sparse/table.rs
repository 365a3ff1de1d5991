//! The rows of a table in host memory, each beside its optimizer state.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use burn::tensor::{DType, TensorData};

use super::{
    block::{Block, Distinct, lanes, with_lanes_mut},
    gradient::RowGradients,
    history::{Entry, History, KEPT_STEPS, Note},
};
use crate::params::precision;
use crate::{
    cache::{LOOKAHEAD, fetch},
    optim::{
        UpdaterConfig,
        average::Tally,
        kernel::{Lane, with_lane},
        step::Step,
    },
    params::huge_zeros,
};

/// Every so many ticks, the next of so many stretches of the table is caught up. That bounds the
/// history, less one stretch for the tick that is being taken.
const SWEEP: [usize; 2] = [64, KEPT_STEPS / 64 - 1];
/// Where all missed steps are replayed, the work is due anyway, and each read would repeat it.
const QUICK_SWEEP: [usize; 2] = [1, 32];
/// The rows that a pass over many of them holds at once.
const ROWS_PER_BLOCK: usize = 1 << 14;

/// A clone is cheap, and shares the rows until one of the two writes to them.
#[derive(Clone)]
pub(super) struct Table {
    pub rows: usize,
    pub width: usize,
    /// The type that users see. Values are `f64` if that is, and else `f32`.
    pub dtype: DType,
    /// `[rows, buffers, width]`, where the first buffer is the weights.
    pub values: Arc<TensorData>,
    /// For each row, the tick that it is current at and the last step that gave it a gradient.
    pub clocks: Arc<Vec<[u64; 2]>>,
    pub tally: Tally,
    pub history: Arc<History>,
    /// The history as it was loaded, until an optimizer brings the settings to rebuild it with.
    pub notes: Option<Arc<[Note]>>,
    /// Tables with the same stamp have the same content.
    pub stamp: u64,
}

/// What a step changes.
pub(super) struct Patch {
    stretch: Option<Block>,
    touched: Block,
    entry: Entry,
    tally: Tally,
}

pub(super) fn new_stamp() -> u64 {
    static STAMPS: AtomicU64 = AtomicU64::new(0);
    STAMPS.fetch_add(1, Ordering::Relaxed)
}

impl Table {
    /// A table of the given weights, with `state` buffers of zeros.
    pub fn new(weights: TensorData, state: usize) -> Self {
        let ([rows, width], dtype) = (weights.shape().dims(), weights.dtype());
        let (weights, shape) = (weights.convert_dtype(precision(dtype)), [rows, 1 + state, width]);
        let values = with_lane!(dtype, E => {
            let mut values = huge_zeros::<E>(shape.iter().product());
            let pairs = values.chunks_mut((1 + state) * width).zip(lanes::<E>(&weights).chunks(width));
            pairs.for_each(|(row, weights)| row[..width].copy_from_slice(weights));
            TensorData::new(values, shape)
        });
        let (clocks, history) = (Arc::new(huge_zeros(rows)), Arc::default());
        Self {
            rows,
            width,
            dtype,
            values: Arc::new(values),
            clocks,
            tally: Tally::default(),
            history,
            notes: None,
            stamp: new_stamp(),
        }
    }

    pub fn buffers(&self) -> usize {
        self.values.shape()[1]
    }

    /// Gives the buffers of a row, end to end.
    pub fn reader<'a, E: Lane>(&'a self) -> impl Fn(usize) -> &'a [E] + Sync {
        let (values, len) = (lanes(&self.values), self.buffers() * self.width);
        move |row| &values[row * len..][..len]
    }

    /// The places of the missed steps that a row replays. It jumps over those that follow.
    pub fn replay(&self, row: usize) -> Range<usize> {
        let ([current, touched], replayed) =
            (self.clocks[row].map(|step| step as usize), self.history.plan.replayed);
        let start = current.max(self.history.first);
        let end = if touched == 0 && replayed < usize::MAX {
            0
        } else {
            touched.saturating_add(replayed)
        };
        let end =
            if self.tally.ticks == self.tally.steps { end } else { self.history.place_after(end) };
        start..end.clamp(start, self.tally.ticks)
    }

    /// The current weights of the given rows, and the block that they were caught up in, if any.
    pub fn look_up(&self, ids: &[usize]) -> (TensorData, Option<Block>) {
        with_lane!(self.dtype, E => {
            let (mut weights, mut block) = (Vec::<E>::with_capacity(ids.len() * self.width), None);
            if self.history.entries.is_empty() {
                let row = self.reader::<E>();
                for (index, &id) in ids.iter().enumerate() {
                    ids.get(index + 2 * LOOKAHEAD).inspect(|&&later| fetch(&row(later)[..self.width]));
                    weights.extend_from_slice(&row(id)[..self.width]);
                }
            } else {
                weights.resize(ids.len() * self.width, 0.0);
                block.insert(Block::catch_up::<E>(self, ids, |_, _, _| ())).mix(&[(0, 1.0)], &mut weights);
            }
            (TensorData::new(weights, [ids.len(), self.width]), block)
        })
    }

    /// For each of many rows, its caught-up buffers in the given proportions.
    pub fn read(&self, rows: &[usize], proportions: &[(usize, f64)]) -> TensorData {
        with_lane!(self.dtype, E => {
            let mut values = huge_zeros::<E>(rows.len() * self.width);
            for (rows, values) in rows.chunks(ROWS_PER_BLOCK).zip(values.chunks_mut(ROWS_PER_BLOCK * self.width)) {
                Block::catch_up::<E>(self, rows, |_, _, _| ()).mix(proportions, values);
            }
            TensorData::new(values, [rows.len(), self.width])
        })
    }

    pub fn all_rows(&self) -> Vec<usize> {
        (0..self.rows).collect()
    }

    /// All weights, as users see them.
    pub fn weights(&self) -> TensorData {
        self.read(&self.all_rows(), &[(0, 1.0)]).convert_dtype(self.dtype)
    }

    /// Replaces one buffer of distinct rows. The others are caught up, and kept.
    pub fn write(&mut self, rows: &[usize], buffer: usize, values: &TensorData) {
        let width = self.width;
        with_lane!(self.dtype, E => {
            for (rows, values) in rows.chunks(ROWS_PER_BLOCK).zip(lanes::<E>(values).chunks(ROWS_PER_BLOCK * width)) {
                let replace = |distinct: &Distinct, first, group: &mut [&mut [E]]| distinct.sum(first, values, width, group[buffer]);
                self.store(&Block::catch_up(self, rows, replace), false);
            }
        });
        self.stamp = new_stamp();
    }

    /// The next tick, which is a step if it has gradients. They are multiplied by `scale`.
    pub fn step(
        &self,
        config: &UpdaterConfig,
        rate: f64,
        scale: f64,
        gradients: Option<RowGradients>,
    ) -> Patch {
        let mut tally = self.tally;
        let shares = tally.advance(config.average, gradients.is_some());
        let step = Step { scale, ..Step::new(config, tally.steps.max(1), rate, shares) };
        let [first, second, third] = shares.values;
        let note = [rate, self.tally.steps as f64, tally.steps as f64, first, second, third];
        let entry = Entry::new(config, note, tally.averages, precision(self.dtype));

        let none = || RowGradients {
            ids: Vec::new(),
            values: TensorData::zeros::<f32, _>([0]),
            caught_up: None,
        };
        let RowGradients { ids, values, caught_up } = gradients.unwrap_or_else(none);
        with_lane!(self.dtype, E => {
            let update = |distinct: &Distinct, first, group: &mut [&mut [E]]| {
                let (weights, state) = group.split_first_mut().expect("a group has weights");
                let mut grad = vec![0.0; weights.len()];
                distinct.sum(first, lanes::<E>(&values), self.width, &mut grad);
                step.run(weights, &grad, true, state, 0);
            };
            let touched = match caught_up.filter(|(stamp, _)| *stamp == self.stamp) {
                Some((_, mut block)) => {
                    block.for_each_group(update);
                    block
                }
                None => Block::catch_up(self, &ids, update),
            };
            let stretch = self.due_stretch().map(|rows| Block::catch_up::<E>(self, &rows.collect::<Vec<_>>(), |_, _, _| ()));
            Patch { stretch, touched, entry, tally }
        })
    }

    fn due_stretch(&self) -> Option<Range<usize>> {
        let [every, stretches] =
            if self.history.plan.replayed == usize::MAX { QUICK_SWEEP } else { SWEEP };
        let stretch = self.tally.ticks / every % stretches;
        let is_due = self.tally.ticks.is_multiple_of(every) && !self.history.entries.is_empty();
        is_due.then(|| stretch * self.rows / stretches..(stretch + 1) * self.rows / stretches)
    }

    pub fn apply(&mut self, Patch { stretch, touched, entry, tally }: Patch) {
        stretch.inspect(|stretch| self.store(stretch, false));
        Arc::make_mut(&mut self.history).push(entry);
        self.tally = tally;
        self.store(&touched, true);
        self.stamp = new_stamp();
    }

    fn store(&mut self, block: &Block, had_gradient: bool) {
        let (rows, Tally { ticks, steps, .. }, len) =
            (&block.distinct.rows, self.tally, self.buffers() * self.width);
        let clocks = Arc::make_mut(&mut self.clocks);
        with_lane!(self.dtype, E => with_lanes_mut::<E>(Arc::make_mut(&mut self.values), |values| {
            let part = block.reader();
            for (index, &row) in rows.iter().enumerate() {
                if let Some(&later) = rows.get(index + LOOKAHEAD) {
                    fetch(&values[later * len..][..len]);
                    fetch(&clocks[later]);
                }
                for (buffer, stored) in values[row * len..][..len].chunks_mut(self.width).enumerate() {
                    stored.copy_from_slice(part(index, buffer));
                }
                clocks[row] = [ticks as u64, if had_gradient { steps as u64 } else { clocks[row][1] }];
            }
        }));
    }
}
