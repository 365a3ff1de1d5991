//! Batch-norm statistics as a module of their own, so that an optimizer can keep their averages.
//!
//! Burn gives running statistics new ids in each process, so these take theirs from their paths.

use burn::{
    module::{Module, ModuleMapper, ModuleVisitor, Param},
    tensor::Tensor,
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::params::with_stand_ins;

pub(super) type Statistics = Vec<Param<Tensor<1>>>;

pub(super) fn is_one(field: &str, container: &str) -> bool {
    container == "Struct:BatchNorm" && field.starts_with("running_")
}

pub(super) fn read(model: &impl Module) -> Statistics {
    let of = |model| {
        let mut walk = Walk::default();
        with_stand_ins(|| Module::visit(model, &mut walk));
        walk.statistics
    };
    // Only `valid` applies what the last batch has parked, and most models can do without it.
    if of(model).is_empty() { Vec::new() } else { of(&with_stand_ins(|| model.valid())) }
}

/// Clones of `model` change with it.
pub(super) fn write<M: Module>(model: M, mut statistics: Statistics) -> M {
    statistics.reverse();
    with_stand_ins(|| model.map(&mut Walk { statistics, ..Walk::default() }))
}

#[derive(Default)]
struct Walk {
    /// A hash of the path to each enclosing field.
    path: Vec<u64>,
    at_statistic: bool,
    statistics: Statistics,
}

impl Walk {
    fn enter(&mut self, name: &str, container: &str) {
        self.path.push(xxh3_64_with_seed(name.as_bytes(), self.path.last().copied().unwrap_or(0)));
        self.at_statistic = is_one(name, container);
    }

    fn exit(&mut self) {
        self.path.pop();
        self.at_statistic = false;
    }
}

impl ModuleVisitor for Walk {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.enter(name, container);
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(&id) = self.path.last().filter(|_| self.at_statistic) {
            self.statistics
                .push(Param::initialized(id.into(), param.val().reshape([-1]).autodiff()));
        }
    }
}

impl ModuleMapper for Walk {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.enter(name, container);
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.statistics.pop_if(|_| self.at_statistic) {
            Some(statistic) => {
                param.map(|old| statistic.val().without_autodiff().reshape(old.shape()))
            }
            None => param,
        }
    }
}
