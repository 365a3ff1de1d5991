use burn::{
    module::{Flag, Module, ModuleMapper, ModuleVisitor, Param},
    tensor::{Device, GradientCheckpointingStrategy, Tensor},
};

/// The device of a model's first parameter. Unlike that of a constant, it shows the model's mode.
pub(crate) fn device(model: &impl Module) -> Device {
    struct First(Option<Device>);
    impl ModuleVisitor for First {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.get_or_insert_with(|| param.lazy_device());
        }
    }
    let mut first = First(None);
    model.visit(&mut first);
    first.0.unwrap_or_default()
}

/// The device that a model's training batches go to.
pub(crate) fn training_device(model: &impl Module) -> Device {
    let device = device(model);
    if device.is_autodiff() { device } else { device.autodiff() }
}

/// Where to compute on a model's host buffers.
pub(crate) fn host_device(model: &impl Module) -> Device {
    host_or(&device(model))
}

/// The CPU, if its backend is built in.
pub(crate) fn host_or(_device: &Device) -> Device {
    cfg_select! {
        feature = "flex" => Device::flex(),
        _ => _device.clone().inner(),
    }
}

/// A copy in training mode that shares nothing mutable with `model`.
///
/// `clone` and `fork` would share batch-norm statistics; only `valid` and `train` make new ones.
pub(crate) fn replica<M: Module>(model: &M) -> M {
    let device = device(model);
    match device.gradient_checkpointing_strategy() {
        None | Some(GradientCheckpointingStrategy::Disabled) => model.valid().train(),
        Some(_) => {
            let copy = model.valid();
            super::with_stand_ins(|| copy.map(&mut TrainCheckpointed(device)))
        }
    }
}

/// Gives a tensor the autodiff and gradient checkpointing of `device`, without moving it.
pub(crate) fn in_context_of<const D: usize>(device: &Device, tensor: Tensor<D>) -> Tensor<D> {
    match device.gradient_checkpointing_strategy() {
        Some(strategy) => tensor.autodiff().with_gradient_checkpointing_strategy(strategy),
        None => tensor,
    }
}

/// Stands in for `train`, which resets gradient checkpointing, also on constants that no mapper
/// could reach afterwards. Here those stay without autodiff, which goes with any strategy.
struct TrainCheckpointed(Device);

impl ModuleMapper for TrainCheckpointed {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.train().map(|tensor| in_context_of(&self.0, tensor))
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        flag.train()
    }
}
