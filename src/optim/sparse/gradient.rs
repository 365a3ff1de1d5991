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

use super::block::{Block, lanes};
use crate::{
    optim::kernel::with_lane,
    params::{graft, precision},
};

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
    pub values: TensorData,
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

impl Queue {
    /// Gives the ticket.
    pub fn push(&self, gradients: RowGradients) -> TensorData {
        let Waiting { entries, pushes, steps, .. } = &mut *self.0.lock();
        let (slot, mut ticket) = (*pushes % SLOTS, vec![0.0; SLOTS]);
        entries.insert(slot, (*pushes, *steps, gradients));
        (*pushes, ticket[slot]) = (*pushes + 1, MARK);
        TensorData::new(ticket, [1, SLOTS])
    }

    /// Takes out what a ticket marks, joined into one, or `None` if it marks nothing.
    pub fn take(&self, ticket: &TensorData) -> Option<RowGradients> {
        let entries = &mut self.0.lock().entries;
        let marks = ticket.as_slice::<f32>().expect("a ticket keeps its type").iter().enumerate();
        let take = |(slot, &mark): (usize, &f32)| {
            assert!(
                mark == MARK,
                "the gradient of a `SparseEmbedding` was changed after the backward pass, or is of more than \
                 {SLOTS} lookups: scale the loss instead, and clip through `UpdaterConfig`"
            );
            entries.remove(&slot).unwrap_or_else(|| {
                panic!("the gradient of a `SparseEmbedding` serves one step of its own model, within {STEPS_KEPT} steps")
            })
        };
        let mut parts: Vec<_> = marks.filter(|(_, mark)| **mark != 0.0).map(take).collect();
        if parts.len() <= 1 {
            return parts.pop().map(|(.., only)| only);
        }
        // Not by slot, which wraps around at another step in a resumed run.
        parts.sort_by_key(|(push, ..)| *push);
        let ids: Vec<_> = parts.iter().flat_map(|(.., part)| &part.ids).copied().collect();
        let values = with_lane!(parts[0].2.values.dtype(), E => {
            let joined = parts.iter().map(|(.., part)| lanes::<E>(&part.values)).collect::<Vec<_>>().concat();
            let len = joined.len();
            TensorData::new(joined, [len])
        });
        Some(RowGradients { ids, values, caught_up: None })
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
            let (dtype, caught_up) = (precision(grad.dtype()), self.caught_up.lock().take());
            self.queue.push(RowGradients {
                ids: self.ids.clone(),
                values: grad.convert_dtype(dtype),
                caught_up,
            })
        })
    }
}
