//! The latest steps, as they act on a row without a gradient.

use std::collections::{HashMap, VecDeque};

use burn::tensor::DType;

use super::jump::Jump;
use crate::optim::{Idle, IdleRows, UpdaterConfig, average::Shares, step::Step};
#[cfg(feature = "gpu")]
use crate::optim::{Value, gpu::Recording};

/// A table catches each row up at least once in this many steps, so no more are kept.
pub(super) const KEPT_STEPS: usize = 1 << 14;

/// How idle rows are caught up.
#[derive(Clone, Copy, Default)]
pub(super) struct Plan {
    /// The steps after a row's last gradient that are replayed; `usize::MAX` for all. The rest are a [`Jump`].
    pub replayed: usize,
    /// The steps for which a gradient goes on moving its row, if that ends.
    pub reach: Option<usize>,
    /// Whether rows move that never had a gradient.
    pub decays: bool,
}

impl Plan {
    fn new(config: &UpdaterConfig, idle: Idle, has_average: bool, precision: DType) -> Self {
        if config.idle_rows == IdleRows::Lazy {
            return Self { replayed: 0, reach: Some(0), decays: false };
        }
        let (has_l1, has_l2) = (config.l1 > 0.0, config.l2 > 0.0);
        let fade = match idle {
            Idle::Linear(fade) | Idle::Coasting(fade) | Idle::Fading(fade) => fade,
            Idle::Unknown => 1.0,
        };
        // What is left of a movement after this many steps is lost in its rounding.
        let rounding =
            4.0 * if precision == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        // Through L2, the weight keeps feeding the state.
        let is_fed = has_l2 && idle != Idle::Linear(0.0);
        let reach = (fade < 1.0 && !is_fed).then(|| rounding.log(fade).ceil() as usize);
        let replayed = match idle {
            _ if has_l1 && has_average => None,
            Idle::Linear(_) if !has_l1 => Some(0),
            Idle::Coasting(_) if !has_l1 && !has_l2 => Some(0),
            _ => reach,
        };
        let decays = has_l1 || has_l2 || config.total_decoupled_decay() > 0.0;
        Self { replayed: replayed.unwrap_or(usize::MAX), reach, decays }
    }
}

/// What is saved of a tick: its rate, the steps before and after it, and the shares of its average.
pub(super) type Note = [f64; 6];

#[derive(Clone)]
pub(super) struct Entry {
    pub note: Note,
    step: Step,
    plan: Plan,
    /// The jumps over 1, 2, 4... steps from before this one, as far as its place is a multiple of that.
    jumps: Vec<Jump>,
    #[cfg(feature = "gpu")]
    recording: std::sync::OnceLock<Recording>,
}

impl Entry {
    pub fn new(config: &UpdaterConfig, note: Note, averages: usize, precision: DType) -> Self {
        let [rate, before, after, shares @ ..] = note;
        let trains = after > before && config.idle_rows == IdleRows::Exact;
        let step = Step {
            trains,
            ..Step::new(config, (after as usize).max(1), rate, Shares::new(averages, shares))
        };
        let plan = Plan::new(config, step.kernel.idle(), averages > 0, precision);
        let size = 1 + step.slots();
        let jumps = (plan.replayed < usize::MAX).then(|| Jump::of(&step, size, plan.replayed > 0));
        Self {
            note,
            step,
            plan,
            jumps: jumps.into_iter().collect(),
            #[cfg(feature = "gpu")]
            recording: Default::default(),
        }
    }
}

/// A *place* counts the ticks before it.
#[derive(Clone, Default)]
pub(super) struct History {
    pub entries: VecDeque<Entry>,
    /// The place of the first entry. Steps that changed no idle row at the start have none.
    pub first: usize,
    pub plan: Plan,
}

impl History {
    pub fn push(&mut self, entry: Entry) {
        self.plan = entry.plan;
        let size = 1 + entry.step.slots();
        if self.entries.is_empty() && entry.jumps.first() == Some(&Jump::identity(size)) {
            self.first += 1;
            return;
        }
        self.entries.push_back(entry);
        let end = self.first + self.entries.len();
        for level in 0..end.trailing_zeros() as usize {
            let Some(start) = self.entries.len().checked_sub(2 << level) else { break };
            let half = |index: usize| self.entries[index].jumps.get(level);
            let Some((earlier, later)) = half(start).zip(half(start + (1 << level))) else { break };
            let whole = earlier.then(later);
            self.entries[start].jumps.push(whole);
        }
        if self.entries.len() > KEPT_STEPS {
            self.entries.pop_front();
            self.first += 1;
        }
    }

    /// The place after so many steps that had a gradient, within the entries.
    pub fn place_after(&self, steps: usize) -> usize {
        self.first + self.entries.partition_point(|entry| (entry.note[1] as usize) < steps)
    }

    /// The step that starts at a place.
    pub fn step(&self, place: usize) -> &Step {
        &self.entries[place - self.first].step
    }

    /// The same, from a row's buffers to its buffers.
    #[cfg(feature = "gpu")]
    pub fn recording(&self, place: usize) -> &Recording {
        let Entry { step, recording, .. } = &self.entries[place - self.first];
        recording.get_or_init(|| {
            Recording::of(1 + step.slots(), |mut values| {
                let weight = values.remove(0);
                let weight = step.apply(weight.clone(), weight.times(0.0), &mut values);
                [vec![weight], values].concat()
            })
        })
    }

    /// Adds the jump from `place` to the present, if that is not the present itself. It does not
    /// depend on what else `known` holds.
    pub fn add_jump(&self, place: usize, known: &mut HashMap<usize, Jump>) {
        if let Some(Entry { jumps, .. }) = self.entries.get(place - self.first)
            && !known.contains_key(&place)
        {
            let (longest, next) = (&jumps[jumps.len() - 1], place + (1 << (jumps.len() - 1)));
            self.add_jump(next, known);
            known.insert(
                place,
                known.get(&next).map_or_else(|| longest.clone(), |rest| longest.then(rest)),
            );
        }
    }
}
