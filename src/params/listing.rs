//! The float tensors of a module, and what training does to each.

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{DType, Tensor},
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
    /// The type that its buffer has on the host.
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
