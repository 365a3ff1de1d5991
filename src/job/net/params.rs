//! Reaches single parameters of a layer by their paths.

use burn::{
    module::{Flag, Module, ModuleMapper, ModuleVisitor, Param},
    tensor::{Bool, Int, Tensor},
};

use super::Layer;

/// A parameter that a layer takes from another. Its own is a stub, which nothing outside sees.
#[derive(Clone, Debug)]
pub(super) struct Loan {
    pub path: String,
    pub lender: usize,
    pub lender_path: String,
    pub shape: Vec<usize>,
    pub is_transposed: bool,
}

impl Loan {
    /// `borrower`, with the lender's value in use. Gradients go to the lender.
    pub fn apply(&self, borrower: Layer, lender: &Layer) -> Layer {
        let mut lent = None;
        replace(lender.clone(), &self.lender_path, |flat, _| lent.insert(flat).clone());
        let mut lent = lent.expect("the loan was checked");
        if let (true, &[rows, columns]) = (self.is_transposed, &self.shape[..]) {
            lent = lent.reshape([columns, rows]).transpose().flatten(0, 1);
        }
        borrower.map(&mut Replace {
            path: Vec::new(),
            wanted: &self.path,
            shape: Some(&self.shape),
            change: |_, _: &[usize]| lent.clone(),
        })
    }

    pub fn stub(&self, borrower: Layer) -> Layer {
        let shape = vec![1; self.shape.len()];
        let change = |flat: Tensor<1>, _: &[usize]| Tensor::zeros([1], &flat.device());
        borrower.map(&mut Replace {
            path: Vec::new(),
            wanted: &self.path,
            shape: Some(&shape),
            change,
        })
    }
}

/// Gives a parameter new values, which `change` makes from the old ones and their shape. Both are flat.
pub(super) fn replace(
    layer: Layer,
    path: &str,
    change: impl FnMut(Tensor<1>, &[usize]) -> Tensor<1>,
) -> Layer {
    layer.map(&mut Replace { path: Vec::new(), wanted: path, shape: None, change })
}

struct Replace<'a, F> {
    path: Vec<String>,
    wanted: &'a str,
    /// If it changes, the new value is no parameter in its own right.
    shape: Option<&'a [usize]>,
    change: F,
}

impl<F: FnMut(Tensor<1>, &[usize]) -> Tensor<1>> ModuleMapper for Replace<'_, F> {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !self.path.iter().eq(self.wanted.split('.')) {
            return param;
        }
        let (old, tracked) = (param.val(), param.is_require_grad());
        let new = (self.change)(old.clone().reshape([-1]), &old.dims());
        match self.shape {
            Some(shape) => Param::initialized(
                param.id,
                new.reshape(std::array::from_fn::<_, D, _>(|axis| shape[axis])),
            ),
            None => param.map(|_| new.reshape(old.dims()).detach().set_require_grad(tracked)),
        }
    }
}

/// A visitor or mapper that passes over a layer's stubs.
pub(super) struct Hiding<'a, W> {
    walker: &'a mut W,
    loans: &'a [Loan],
    path: Vec<String>,
}

impl<'a, W> Hiding<'a, W> {
    pub fn new(walker: &'a mut W, loans: &'a [Loan]) -> Self {
        Self { walker, loans, path: Vec::new() }
    }

    fn is_at_stub(&self) -> bool {
        self.loans.iter().any(|loan| self.path.iter().eq(loan.path.split('.')))
    }
}

impl<V: ModuleVisitor> ModuleVisitor for Hiding<'_, V> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.push(name.into());
        self.walker.enter_module(name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.path.pop();
        self.walker.exit_module(name, container);
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !self.is_at_stub() {
            self.walker.visit_float(param);
        }
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.walker.visit_int(param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.walker.visit_bool(param);
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.walker.visit_flag(flag);
    }
}

impl<M: ModuleMapper> ModuleMapper for Hiding<'_, M> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.push(name.into());
        self.walker.enter_module(name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.path.pop();
        self.walker.exit_module(name, container);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.is_at_stub() { param } else { self.walker.map_float(param) }
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.walker.map_int(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.walker.map_bool(param)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.walker.map_flag(flag)
    }
}
