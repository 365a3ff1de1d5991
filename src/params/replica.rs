use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::{Device, Tensor},
};

/// The device that a model's training batches go to.
pub(crate) fn training_device(model: &impl Module) -> Device {
    let device = model.devices().into_iter().next().unwrap_or_default();
    if device.is_autodiff() { device } else { device.autodiff() }
}

/// A copy in training mode that shares nothing mutable with `model`.
///
/// `clone` and `fork` would share batch-norm statistics; only `valid` and `train` make new ones.
pub(crate) fn replica<M: Module>(model: &M) -> M {
    model.valid().train().map(&mut KeepContext(training_device(model)))
}

/// Gives a tensor the autodiff and gradient checkpointing of `device`, without moving it.
pub(super) fn in_context_of<const D: usize>(device: &Device, tensor: Tensor<D>) -> Tensor<D> {
    match device.gradient_checkpointing_strategy() {
        Some(strategy) => tensor.autodiff().with_gradient_checkpointing_strategy(strategy),
        None => tensor,
    }
}

/// Restores the gradient checkpointing that `train` resets.
struct KeepContext(Device);

impl ModuleMapper for KeepContext {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(
            |tensor| if tensor.is_autodiff() { in_context_of(&self.0, tensor) } else { tensor },
        )
    }
}
