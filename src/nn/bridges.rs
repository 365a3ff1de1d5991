//! Carries features between the workers of a split layer, and gradients back.

use std::{cell::Cell, panic};

use burn::tensor::Tensor;

use crate::{
    comm::{Bridge, WorkerError},
    params::{Buffer, graft, in_context_of, set_during},
};

thread_local! {
    static GROUP: Cell<Option<Group>> = const { Cell::new(None) };
}

/// The workers that are taking one step together, as one of them sees them.
#[derive(Clone)]
pub(crate) struct Group {
    pub bridge: Bridge,
    /// This worker's part in the loss of all. Its own loss is a mean over its own batch.
    pub weight: f64,
}

impl Group {
    /// A model's forward function has no argument for the group and returns no error, so the one
    /// waits on the thread and the other unwinds.
    pub fn during<T>(self, step: impl FnOnce() -> T) -> Result<T, WorkerError> {
        panic::catch_unwind(panic::AssertUnwindSafe(|| set_during(&GROUP, Some(self), step).0))
            .map_err(|cause| {
                cause.downcast().map_or_else(|other| panic::resume_unwind(other), |error| *error)
            })
    }

    pub(super) fn current() -> Option<Self> {
        GROUP.take().inspect(|group| GROUP.set(Some(group.clone())))
    }

    /// Runs `layer` on the rows of all workers, and gives this worker its own rows of all workers'
    /// units. Those are dimensions 0 and 1.
    pub(super) fn across<const D: usize>(
        &self,
        input: Tensor<D>,
        layer: impl FnOnce(Tensor<D>) -> Tensor<D>,
    ) -> Tensor<D> {
        let weight = self.weight;
        let batches = self.route(vec![input.clone().without_autodiff(); self.bridge.workers()]);
        let rows = sizes(&batches, 0);
        let undo_weight = if weight > 0.0 { weight.recip() } else { 0.0 };
        let all_rows = self.tracked(input, Tensor::cat(batches, 0), {
            let rows = rows.clone();
            move |group, grad| {
                let parts = group.route(grad.split_with_sizes(rows.clone(), 0));
                parts.into_iter().reduce(Tensor::add).expect("there is a worker") * undo_weight
            }
        });
        let output = layer(all_rows);
        let parts = self.route(output.clone().without_autodiff().split_with_sizes(rows, 0));
        let units = sizes(&parts, 1);
        self.tracked(output, Tensor::cat(parts, 1), move |group, grad| {
            Tensor::cat(group.route((grad * weight).split_with_sizes(units.clone(), 1)), 0)
        })
    }

    fn tracked<const D: usize>(
        &self,
        parent: Tensor<D>,
        value: Tensor<D>,
        backward: impl Fn(&Self, Tensor<D>) -> Tensor<D> + Send + Sync + 'static,
    ) -> Tensor<D> {
        if !parent.device().is_autodiff() {
            return value;
        }
        let (group, value) = (self.clone(), in_context_of(&parent.device(), value));
        graft(parent, value, move |grad| backward(&group, grad))
    }

    fn route<const D: usize>(&self, pieces: Vec<Tensor<D>>) -> Vec<Tensor<D>> {
        let (device, dtype, worker) = (pieces[0].device(), pieces[0].dtype(), self.bridge.worker);
        let pieces: Vec<_> = pieces.into_iter().map(|piece| Some(Buffer::of(piece))).collect();
        let routed = if Buffer::are_finite(pieces.iter().flatten()) {
            self.bridge.all_to_all(pieces)
        } else {
            Err(WorkerError::NotFinite {
                worker,
                parameter: "the features or gradients of a split layer".into(),
            })
        };
        let routed = routed.unwrap_or_else(|error| panic::resume_unwind(Box::new(error)));
        routed.into_iter().flatten().map(|piece| piece.into_tensor(&device, dtype)).collect()
    }
}

fn sizes<const D: usize>(tensors: &[Tensor<D>], dim: usize) -> Vec<usize> {
    tensors.iter().map(|tensor| tensor.dims()[dim]).collect()
}
