//! Follows a forward pass through an unmodified model, and can end it early.
//!
//! Burn runs a parameter's reparameterization whenever it is read. A layer's `beta` tells that the
//! layer is running, and the next parameter of any kind that it has finished.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
    thread::{self, ThreadId},
};

use burn::{
    module::{Module, Param, Reparameterization, Reparameterizer},
    tensor::Tensor,
};
use parking_lot::Mutex;

use super::layers::Layer;
use crate::params::with_stand_ins;

#[derive(Clone, Debug, Default)]
pub(super) struct Trace(Arc<Mutex<Run>>);

#[derive(Debug, Default)]
struct Run {
    reached: Vec<usize>,
    /// The thread whose pass ends once these layers have run.
    awaited: Option<(ThreadId, Vec<usize>)>,
}

/// The payload of the unwinding that ends a pass. It is no panic, so nothing is printed.
struct Enough;

impl Trace {
    /// Frozen layers are not reported. Any reparameterization must have been materialized.
    pub fn attach<M: Module>(&self, model: M, layers: &[Layer]) -> M {
        with_stand_ins(|| model.apply_reparameterization(Attach(self, layers)))
    }

    /// The layers that `forward` runs. It is ended after the `awaited` ones, if any are given.
    pub fn follow(&self, awaited: Option<&[usize]>, forward: impl FnOnce()) -> Vec<usize> {
        let awaited = awaited
            .filter(|_| cfg!(panic = "unwind"))
            .map(|layers| (thread::current().id(), layers.into()));
        *self.0.lock() = Run { reached: Vec::new(), awaited };
        let outcome = catch_unwind(AssertUnwindSafe(forward));
        let run = std::mem::take(&mut *self.0.lock());
        match outcome {
            Err(panic) if !panic.is::<Enough>() => resume_unwind(panic),
            _ => run.reached,
        }
    }
}

struct Attach<'a>(&'a Trace, &'a [Layer]);

impl Reparameterizer for Attach<'_> {
    type Reparam = Hook;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Hook>) {
        let owner = if path == "beta" { Some("") } else { path.strip_suffix(".beta") };
        let layer = owner.and_then(|owner| {
            self.1.iter().position(|layer| layer.training && layer.path == owner)
        });
        (param, Some(Hook { trace: self.0.clone(), layer }))
    }
}

#[derive(Module, Debug)]
struct Hook {
    #[module(skip)]
    trace: Trace,
    #[module(skip)]
    layer: Option<usize>,
}

impl Reparameterization for Hook {
    const NAME: &'static str = "hook";

    fn apply<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        let Run { reached, awaited } = &mut *self.trace.0.lock();
        if let Some((thread, layers)) = awaited {
            if layers.is_empty() && *thread == thread::current().id() {
                resume_unwind(Box::new(Enough));
            }
            layers.retain(|&layer| Some(layer) != self.layer);
        }
        reached.extend(self.layer);
        tensor
    }
}
