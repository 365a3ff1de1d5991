use std::{slice, vec};

use burn::{
    module::{Module, ModuleMapper, ModuleVisitor, Param},
    tensor::{DType, Device, Tensor, TensorData},
};

use super::replica;

/// What training does to a float tensor of a module.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Trained,
    Frozen,
    /// A `RunningState`, such as a batch-norm mean.
    Statistic,
}

/// The role of each float tensor of a model in training mode, in the order of traversal.
pub(crate) fn roles<M: Module>(model: &M) -> Vec<Role> {
    struct Tracked(Vec<bool>);
    impl ModuleVisitor for Tracked {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(param.val().is_require_grad());
        }
    }
    let tracked = |model: &M| {
        let mut visitor = Tracked(Vec::new());
        model.visit(&mut visitor);
        visitor.0
    };
    // To a visitor a statistic looks like a frozen weight, but it cannot be thawed.
    let thawed = tracked(&replica(model).set_require_grad(true));
    let role = |pair| match pair {
        (true, _) => Role::Trained,
        (false, true) => Role::Frozen,
        (false, false) => Role::Statistic,
    };
    tracked(model).into_iter().zip(thawed).map(role).collect()
}

/// Takes the float tensors whose role is `wanted` out of a replica, lets `change` work on them as
/// `f32` or `f64` host buffers, and puts them back. On CPU backends, only padded
/// weights and other views are copied.
pub(crate) fn with_host_tensors<M: Module, E>(
    model: M,
    roles: &[Role],
    wanted: impl Fn(Role) -> bool,
    change: impl FnOnce(Vec<TensorData>) -> Result<Vec<TensorData>, E>,
) -> Result<M, E> {
    // Burn parks each batch's statistics, and would later write them over ours. This applies them.
    drop(model.valid());
    let mut take = Take { roles: roles.iter(), wanted, buffers: Vec::new(), origins: Vec::new() };
    let hollow = model.map(&mut take);
    let buffers = change(take.buffers)?;
    Ok(hollow.map(&mut Put { buffers: buffers.into_iter(), origins: take.origins.into_iter() }))
}

/// What a buffer needs to become its tensor again.
struct Origin {
    device: Device,
    dtype: DType,
    tracked: bool,
}

struct Take<'a, F> {
    roles: slice::Iter<'a, Role>,
    wanted: F,
    buffers: Vec<TensorData>,
    /// One entry for every float tensor; `None` for those that stayed.
    origins: Vec<Option<Origin>>,
}

impl<F: Fn(Role) -> bool> ModuleMapper for Take<'_, F> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let role = *self.roles.next().expect("a model keeps its tensors while it trains");
        let (device, dtype) = (param.device(), param.dtype());
        if !(self.wanted)(role) || !dtype.is_float() {
            self.origins.push(None);
            return param;
        }
        // In f64, a mean of equal statistics rounds back to them, so frozen layers do not drift.
        let precision =
            if role == Role::Statistic || dtype == DType::F64 { DType::F64 } else { DType::F32 };
        param.map(|tensor| {
            let placeholder = Tensor::empty([1; D], &device);
            self.origins.push(Some(Origin { device, dtype, tracked: tensor.is_require_grad() }));
            self.buffers.push(tensor.without_autodiff().into_data().convert_dtype(precision));
            placeholder
        })
    }
}

struct Put {
    buffers: vec::IntoIter<TensorData>,
    origins: vec::IntoIter<Option<Origin>>,
}

impl ModuleMapper for Put {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(Origin { device, dtype, tracked }) = self.origins.next().flatten() else {
            return param;
        };
        let buffer = self.buffers.next().expect("every buffer that was taken comes back");
        param.map(|_| Tensor::from_data(buffer, (&device, dtype)).set_require_grad(tracked))
    }
}
