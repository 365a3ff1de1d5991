use std::{slice, vec};

use burn::{
    module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId},
    tensor::{DType, Device, Tensor, TensorData},
};

use super::{Units, is_splittable, precision, replica, with_stand_ins};

/// What training does to a float tensor of a module.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Trained,
    Frozen,
    /// A `RunningState`, such as a batch-norm mean.
    Statistic,
    /// Not one that can be combined as it is, such as a quantized one.
    Opaque,
}

#[derive(Clone)]
pub(crate) struct Listing {
    pub id: ParamId,
    pub path: String,
    pub role: Role,
    pub dtype: DType,
    pub elements: usize,
    /// For one that workers may split among them.
    pub units: Option<Units>,
}

impl Listing {
    /// The type of the buffer that [`with_host_tensors`] makes of it.
    pub fn host_dtype(&self) -> DType {
        if self.role == Role::Statistic { DType::F64 } else { precision(self.dtype) }
    }
}

/// The float tensors of a model in training mode, in the order of traversal.
pub(crate) fn listings<M: Module>(model: &M) -> Vec<Listing> {
    #[derive(Default)]
    struct Lister(Vec<String>, Vec<Listing>);
    impl ModuleVisitor for Lister {
        fn enter_module(&mut self, name: &str, _container: &str) {
            self.0.push(name.into());
        }

        fn exit_module(&mut self, _name: &str, _container: &str) {
            self.0.pop();
        }

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let role = match (param.dtype().is_float(), param.is_require_grad()) {
                (false, _) => Role::Opaque,
                (true, true) => Role::Trained,
                (true, false) => Role::Statistic,
            };
            let (dtype, elements) = (param.dtype(), param.shape().num_elements());
            let units = is_splittable().then(|| Units::of(&param.shape()));
            self.1.push(Listing {
                id: param.id,
                path: self.0.join("."),
                role,
                dtype,
                elements,
                units,
            });
        }
    }
    let list = |model: &M| {
        let mut lister = Lister::default();
        model.visit(&mut lister);
        lister.1
    };
    // To a visitor a statistic looks like a frozen weight, but it cannot be thawed.
    let (mut listings, thawed) =
        with_stand_ins(|| (list(model), list(&replica(model).set_require_grad(true))));
    for (listing, thawed) in listings.iter_mut().zip(thawed) {
        if listing.role != thawed.role {
            listing.role = Role::Frozen;
        }
    }
    listings
}

/// A tensor as `f64` if it is that, and else as `f32`. On CPU backends only a view is copied.
pub(crate) fn into_host<const D: usize>(tensor: Tensor<D>) -> TensorData {
    let precision = precision(tensor.dtype());
    tensor.without_autodiff().into_data().convert_dtype(precision)
}

/// Takes the float tensors whose role is `wanted` out of a replica, lets `change` work on them as
/// host buffers, and puts them back.
pub(crate) fn with_host_tensors<M: Module, E>(
    model: M,
    listings: &[Listing],
    wanted: &[Role],
    change: impl FnOnce(Vec<TensorData>) -> Result<Vec<TensorData>, E>,
) -> Result<M, E> {
    let has = |role| listings.iter().any(|listing| listing.role == role);
    if !wanted.iter().any(|&role| has(role)) {
        return change(Vec::new()).map(|_| model);
    }
    if has(Role::Statistic) {
        // Burn parks each batch's statistics, and would later write them over ours. This applies them.
        drop(model.valid());
    }
    let mut take =
        Take { listings: listings.iter(), wanted, buffers: Vec::new(), origins: Vec::new() };
    let hollow = with_stand_ins(|| model.map(&mut take));
    let mut put =
        Put { buffers: change(take.buffers)?.into_iter(), origins: take.origins.into_iter() };
    Ok(with_stand_ins(|| hollow.map(&mut put)))
}

/// What a buffer needs to become its tensor again.
struct Origin {
    device: Device,
    dtype: DType,
    tracked: bool,
}

struct Take<'a> {
    listings: slice::Iter<'a, Listing>,
    wanted: &'a [Role],
    buffers: Vec<TensorData>,
    /// One entry for every float tensor; `None` for those that stayed.
    origins: Vec<Option<Origin>>,
}

impl ModuleMapper for Take<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let tracked = param.is_require_grad();
        let role = self.listings.next().map(|listing| listing.role);
        let role = role.filter(|&role| role == Role::Opaque || tracked == (role == Role::Trained));
        let role =
            role.expect("a replica must stay in training mode, with the same parameters frozen for the whole epoch");
        if !self.wanted.contains(&role) {
            self.origins.push(None);
            return param;
        }
        param.map(|tensor| {
            let (device, dtype) = (tensor.device(), tensor.dtype());
            let placeholder = Tensor::empty([1; D], &device.clone().inner());
            self.origins.push(Some(Origin { device, dtype, tracked }));
            // In f64, a mean of equal statistics rounds back to them, so frozen layers do not drift.
            let buffer = into_host(tensor);
            self.buffers.push(if role == Role::Statistic {
                buffer.convert_dtype(DType::F64)
            } else {
                buffer
            });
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
