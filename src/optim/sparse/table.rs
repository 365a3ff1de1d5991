//! A table: its rows, how far each has come, and the steps that they have missed.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use burn::tensor::{DType, Device};

use super::{
    distinct::Distinct,
    gradient::RowGradients,
    history::{Entry, History, KEPT_STEPS, Note},
    jump::Jump,
    storage::{Block, Storage},
};
use crate::{
    cache::{LOOKAHEAD, fetch},
    optim::{UpdaterConfig, average::Tally, magnitude::Scale, step::Step},
    params::{Buffer, huge_zeros, precision},
};

/// Every so many ticks, the next of so many stretches of the table is caught up. That bounds the
/// history, less one stretch for the tick that is being taken.
const SWEEP: [usize; 2] = [64, KEPT_STEPS / 64 - 1];
/// Where all missed steps are replayed, the work is due anyway, and each read would repeat it.
const QUICK_SWEEP: [usize; 2] = [1, 32];
/// The rows that a pass over many of them holds at once.
pub(super) const ROWS_PER_BLOCK: usize = 1 << 14;

/// A clone is cheap, and shares the rows until one of the two writes to them.
#[derive(Clone)]
pub(super) struct Table {
    pub rows: usize,
    pub width: usize,
    /// The type that users see. Values are `f64` if that is, and else `f32`.
    pub dtype: DType,
    /// The values that a weight has: itself, and then its state.
    pub buffers: usize,
    pub storage: Storage,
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
    touched: Option<Block>,
    entry: Entry,
    tally: Tally,
}

/// What the distinct rows among some ids have missed.
pub(super) struct Missed {
    pub distinct: Distinct,
    /// For each row, unless the history is empty, the places of the steps that it replays.
    pub replay: Vec<Range<usize>>,
    /// From the end of each of those to the present.
    pub jumps: HashMap<usize, Jump>,
}

pub(super) fn new_stamp() -> u64 {
    static STAMPS: AtomicU64 = AtomicU64::new(0);
    STAMPS.fetch_add(1, Ordering::Relaxed)
}

impl Table {
    /// A table of the given weights, where they are, with `state` buffers of zeros.
    pub fn new(weights: Buffer, dtype: DType, state: usize) -> Self {
        let [rows, width] = weights.shape().dims();
        Self {
            rows,
            width,
            dtype,
            buffers: 1 + state,
            storage: Storage::new(weights, state),
            clocks: Arc::new(huge_zeros(rows)),
            tally: Tally::default(),
            history: Arc::default(),
            notes: None,
            stamp: new_stamp(),
        }
    }

    pub fn on(self, device: &Device) -> Self {
        Self { storage: self.storage.on(device), ..self }
    }

    pub fn missed(&self, ids: &[usize]) -> Missed {
        let has_missed = !self.history.entries.is_empty();
        // Neighbours then replay the same steps.
        let replays = has_missed && self.history.plan.replayed > 0;
        let distinct = Distinct::new(ids, |id| if replays { self.replay(id).start } else { 0 });
        let replay: Vec<_> =
            distinct.rows.iter().filter(|_| has_missed).map(|&row| self.replay(row)).collect();
        let mut jumps = HashMap::new();
        replay.iter().for_each(|steps| self.history.add_jump(steps.end, &mut jumps));
        Missed { distinct, replay, jumps }
    }

    /// The places of the missed steps that a row replays. It jumps over those that follow.
    fn replay(&self, row: usize) -> Range<usize> {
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
    pub fn look_up(&self, ids: &[usize]) -> (Buffer, Option<Block>) {
        if self.history.entries.is_empty() {
            return (self.storage.copy_out(ids), None);
        }
        let block = self.storage.catch_up(self, ids);
        (block.weights(), Some(block))
    }

    /// For each of many rows, its caught-up buffers in the given proportions.
    pub fn read(&self, rows: &[usize], proportions: &[(usize, f64)]) -> Buffer {
        self.storage.read(self, rows, proportions)
    }

    pub fn all_rows(&self) -> Vec<usize> {
        (0..self.rows).collect()
    }

    pub fn weights(&self) -> Buffer {
        self.read(&self.all_rows(), &[(0, 1.0)])
    }

    /// Some rows, rounded to the type that users see.
    pub fn as_shown(&self, rows: Buffer) -> Buffer {
        rows.rounded(self.dtype)
    }

    /// Replaces one buffer of distinct rows. The others are caught up, and kept.
    pub fn write(&mut self, rows: &[usize], buffer: usize, values: Buffer) {
        self.settle(rows);
        self.put(rows, buffer, values);
    }

    /// Catches distinct rows up where they are stored.
    pub fn settle(&mut self, rows: &[usize]) {
        if !self.history.entries.is_empty() {
            for rows in rows.chunks(ROWS_PER_BLOCK) {
                self.store(&self.storage.catch_up(self, rows), false);
            }
            self.stamp = new_stamp();
        }
    }

    /// As [`write`](Self::write), for rows that are settled.
    pub fn put(&mut self, rows: &[usize], buffer: usize, values: Buffer) {
        self.storage.put(rows, buffer, values);
        self.stamp = new_stamp();
    }

    /// The next tick, which is a step if it has gradients. They are multiplied by `scale`.
    pub fn step(
        &self,
        config: &UpdaterConfig,
        rate: f64,
        scale: Scale,
        gradients: Option<RowGradients>,
    ) -> Patch {
        let mut tally = self.tally;
        let shares = tally.advance(config.average, gradients.is_some());
        let step = Step::new(config, tally.steps.max(1), rate, shares).scaled(scale);
        let [first, second, third] = shares.values;
        let note = [rate, self.tally.steps as f64, tally.steps as f64, first, second, third];
        let entry = Entry::new(config, note, tally.averages, precision(self.dtype));

        let touched = gradients.map(|RowGradients { ids, values, caught_up }| {
            let caught_up = caught_up.filter(|(stamp, _)| *stamp == self.stamp);
            self.storage.stepped(self, &ids, caught_up.map(|(_, block)| block), &step, values)
        });
        let stretch =
            self.due_stretch().map(|rows| self.storage.catch_up(self, &Vec::from_iter(rows)));
        Patch { stretch, touched, entry, tally }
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
        touched.inspect(|touched| self.store(touched, true));
        self.stamp = new_stamp();
    }

    fn store(&mut self, block: &Block, had_gradient: bool) {
        self.storage.store(block);
        let (rows, Tally { ticks, steps, .. }) = (block.rows(), self.tally);
        let clocks = Arc::make_mut(&mut self.clocks);
        for (index, &row) in rows.iter().enumerate() {
            rows.get(index + LOOKAHEAD).inspect(|&&later| fetch(&clocks[later]));
            clocks[row] = [ticks as u64, if had_gradient { steps as u64 } else { clocks[row][1] }];
        }
    }
}
