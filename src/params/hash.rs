use burn::{
    module::{Module, ModuleVisitor, Param},
    tensor::{Bool, DType, Int, Shape, Tensor, TensorData},
};
use xxhash_rust::xxh3::Xxh3;

/// A hash of a module's weights and running statistics, with their names and shapes.
///
/// Equal hashes mean models that are equal bit for bit, which makes it a cheap check that two
/// runs, or two ranks, agree. Parameter ids, which Burn draws at random, play no part.
pub fn weights_hash(model: &impl Module) -> u64 {
    hash(&model.valid(), true)
}

/// A hash of all that replicas must have in common before their floats can be combined.
pub(crate) fn fingerprint(replica: &impl Module) -> u64 {
    hash(replica, false)
}

fn hash(model: &impl Module, with_floats: bool) -> u64 {
    let mut visitor = Hashing { hasher: Xxh3::new(), with_floats };
    model.visit(&mut visitor);
    visitor.hasher.digest()
}

struct Hashing {
    hasher: Xxh3,
    with_floats: bool,
}

impl Hashing {
    fn describe(&mut self, dtype: DType, shape: &Shape) {
        self.hasher.update(dtype.name().as_bytes());
        for &size in shape.iter() {
            self.hasher.update(&(size as u64).to_le_bytes());
        }
    }

    fn add(&mut self, data: TensorData) {
        self.describe(data.dtype(), data.shape());
        self.hasher.update(data.as_bytes());
    }
}

impl ModuleVisitor for Hashing {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.hasher.update(name.as_bytes());
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let tensor = param.val();
        // Quantized tensors are never combined, so replicas must start with the same ones.
        if self.with_floats || !tensor.dtype().is_float() {
            self.add(tensor.into_data());
        } else {
            self.describe(tensor.dtype(), &tensor.shape());
            self.hasher.update(&[tensor.is_require_grad().into()]);
        }
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.val().into_data());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param.val().into_data());
    }
}
