use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::{Device, GradientCheckpointingStrategy, Tensor},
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
    let copy = model.valid().train();
    match training_device(model).gradient_checkpointing_strategy() {
        Some(strategy) => copy.map(&mut KeepCheckpointing(strategy)),
        None => copy,
    }
}

/// Restores the gradient checkpointing that `train` resets.
struct KeepCheckpointing(GradientCheckpointingStrategy);

impl ModuleMapper for KeepCheckpointing {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| {
            if tensor.is_autodiff() {
                tensor.with_gradient_checkpointing_strategy(self.0)
            } else {
                tensor
            }
        })
    }
}
