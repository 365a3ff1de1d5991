//! The way of a lookup's gradient from the backward pass to the optimizer.
//!
//! The rows' gradients wait in a queue, and the stand-in gets a ticket that marks their slot.
//! Accumulating adds tickets up, and a gradient whose ticket is thrown away is never applied.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use burn::tensor::{Tensor, TensorData};
use parking_lot::Mutex;

use super::storage::Block;
use crate::params::{Buffer, exact_tensor, graft};

/// The most lookups of one table that a step can take.
pub(super) const SLOTS: usize = 1 << 12;
/// Large, so that any clipping or scaling of a ticket shows.
const MARK: f32 = (1 << 20) as f32;
/// A gradient that has waited this many steps was thrown away.
const STEPS_KEPT: usize = 16;
/// So was one that nobody has come for after this many more backward passes.
const UNCLAIMED_PASSES: usize = 64;

/// A gradient for each of some ids, which may repeat.
pub(super) struct RowGradients {
    pub ids: Vec<usize>,
    pub values: Buffer,
    /// The rows as the forward pass caught them up, and the stamp of their table.
    pub caught_up: Option<(u64, Block)>,
}

#[derive(Clone, Default)]
pub(super) struct Queue(Arc<Mutex<Waiting>>);

#[derive(Default)]
struct Waiting {
    /// By slot, with the number of the push and the step that it came in.
    entries: BTreeMap<usize, (usize, usize, RowGradients)>,
    pushes: usize,
    steps: usize,
    /// The number of pushes when gradients were last collected, and after each backward pass since.
    marks: VecDeque<usize>,
}

impl RowGradients {
    fn joined<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> Self {
        Self {
            ids: parts.clone().flat_map(|part| &part.ids).copied().collect(),
            values: Buffer::joined(&parts.map(|part| &part.values).collect::<Vec<_>>()),
            caught_up: None,
        }
    }
}

impl Waiting {
    /// The slots that a ticket marks, in the order of their pushes. Their own order wraps around at
    /// another step in a resumed run.
    fn marked(&self, ticket: &TensorData) -> Vec<usize> {
        let marks = ticket.as_slice::<f32>().expect("a ticket keeps its type").iter().enumerate();
        let checked = |(slot, &mark): (usize, &f32)| {
            assert!(
                mark == MARK,
                "the gradient of a `SparseEmbedding` was changed after the backward pass, or is of more than \
                 {SLOTS} lookups: scale the loss instead, and clip through `UpdaterConfig`"
            );
            assert!(
                self.entries.contains_key(&slot),
                "the gradient of a `SparseEmbedding` serves one step of its own model, within {STEPS_KEPT} steps"
            );
            slot
        };
        let mut slots: Vec<_> = marks.filter(|(_, mark)| **mark != 0.0).map(checked).collect();
        assert!(!slots.is_empty(), "a ticket marks a lookup");
        slots.sort_by_key(|slot| self.entries[slot].0);
        slots
    }
}

impl Queue {
    /// Gives the ticket.
    pub fn push(&self, gradients: RowGradients) -> TensorData {
        let Waiting { entries, pushes, steps, .. } = &mut *self.0.lock();
        let (slot, mut ticket) = (*pushes % SLOTS, vec![0.0; SLOTS]);
        entries.insert(slot, (*pushes, *steps, gradients));
        (*pushes, ticket[slot]) = (*pushes + 1, MARK);
        TensorData::new(ticket, [1, SLOTS])
    }

    /// Takes out what a ticket marks, joined into one.
    pub fn take(&self, ticket: &TensorData) -> RowGradients {
        let waiting = &mut *self.0.lock();
        let slots = waiting.marked(ticket);
        let mut parts: Vec<_> =
            slots.iter().filter_map(|slot| Some(waiting.entries.remove(slot)?.2)).collect();
        if parts.len() == 1 { parts.remove(0) } else { RowGradients::joined(parts.iter()) }
    }

    /// Shows what [`take`](Self::take) would give.
    pub fn peek<T>(&self, ticket: &TensorData, look: impl FnOnce(&RowGradients) -> T) -> T {
        let waiting = self.0.lock();
        match &waiting.marked(ticket)[..] {
            [only] => look(&waiting.entries[only].2),
            slots => look(&RowGradients::joined(slots.iter().map(|slot| &waiting.entries[slot].2))),
        }
    }

    /// Notes that the tickets so far may have been collected.
    pub fn claim(&self) {
        let Waiting { pushes, marks, .. } = &mut *self.0.lock();
        *marks = [*pushes].into();
    }

    /// Keeps the queue of a table that is run backward, but never trained, from growing.
    pub fn note_forward(&self) {
        let Waiting { entries, pushes, marks, .. } = &mut *self.0.lock();
        if marks.back() != Some(pushes) {
            marks.push_back(*pushes);
        }
        if marks.len() > UNCLAIMED_PASSES {
            let unclaimed = marks[0]..marks.remove(1).unwrap_or(0);
            entries.retain(|_, (push, ..)| !unclaimed.contains(push));
        }
    }

    pub fn note_step(&self) {
        let Waiting { entries, steps, .. } = &mut *self.0.lock();
        *steps += 1;
        entries.retain(|_, (_, came, _)| *steps - *came < STEPS_KEPT);
    }
}

/// What the backward pass needs to know of a lookup.
pub(super) struct Lookup {
    pub queue: Queue,
    pub ids: Vec<usize>,
    pub caught_up: Arc<Mutex<Option<(u64, Block)>>>,
}

impl Lookup {
    /// Makes `rows` depend on the stand-in, which gets a ticket for their gradient.
    pub fn track<const D: usize>(self, stand_in: Tensor<2>, rows: Tensor<D>) -> Tensor<D> {
        graft(stand_in, rows, move |grad| {
            let (device, caught_up) = (grad.device(), self.caught_up.lock().take());
            let gradients =
                RowGradients { ids: self.ids.clone(), values: Buffer::of(grad), caught_up };
            exact_tensor(self.queue.push(gradients), &device)
        })
    }
}
