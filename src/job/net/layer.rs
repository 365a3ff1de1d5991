//! Any Burn module behind one type. Visitors and mappers are generic, so they are erased too.

use std::{any::Any, fmt, sync::Arc};

use burn::{
    module::{Devices, Flag, Module, ModuleMapper, ModuleVisitor, Param},
    nn::Identity,
    tensor::{Bool, Device, Int, Tensor},
};

use super::{Features, Pass};
use crate::comm::Failure;

/// A Burn module and its forward function, as a layer of a [`Net`](super::Net).
pub struct Layer(Box<dyn Erased>);

type Forward<M> = dyn Fn(&M, &[Features], &mut Pass) -> Result<Features, Failure> + Send + Sync;

impl Layer {
    /// `forward` gets the module, and the outputs of the layer's sources. The module's float
    /// parameters may have up to five dimensions, and its others up to two.
    pub fn new<M: Module + 'static>(
        module: M,
        forward: impl Fn(&M, &[Features], &mut Pass) -> Result<Features, Failure>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self(Box::new(Typed { module, forward: Arc::new(forward) }))
    }

    /// A layer without parameters.
    pub fn stateless(
        forward: impl Fn(&[Features], &mut Pass) -> Result<Features, Failure> + Send + Sync + 'static,
    ) -> Self {
        Self::new(Identity::new(), move |_, inputs, pass| forward(inputs, pass))
    }

    pub(super) fn forward(
        &self,
        inputs: &[Features],
        pass: &mut Pass,
    ) -> Result<Features, Failure> {
        self.0.forward(inputs, pass)
    }
}

struct Typed<M> {
    module: M,
    forward: Arc<Forward<M>>,
}

/// The methods of `Module` that give a module.
enum Change<'a> {
    Fork(&'a Device),
    ToDevice(&'a Device),
    Train,
    Materialize,
    Map(&'a mut dyn Walk),
}

trait Erased: Send {
    fn forward(&self, inputs: &[Features], pass: &mut Pass) -> Result<Features, Failure>;
    fn copy(&self, is_valid: bool) -> Box<dyn Erased>;
    fn change(self: Box<Self>, change: Change) -> Box<dyn Erased>;
    fn visit(&self, walk: &mut dyn Walk);
    fn collect_devices(&self, devices: Devices) -> Devices;
    fn module(&self) -> &dyn fmt::Debug;
}

impl<M: Module + 'static> Erased for Typed<M> {
    fn forward(&self, inputs: &[Features], pass: &mut Pass) -> Result<Features, Failure> {
        (self.forward)(&self.module, inputs, pass)
    }

    fn copy(&self, is_valid: bool) -> Box<dyn Erased> {
        Box::new(Self {
            module: if is_valid { self.module.valid() } else { self.module.clone() },
            forward: self.forward.clone(),
        })
    }

    fn change(mut self: Box<Self>, change: Change) -> Box<dyn Erased> {
        self.module = match change {
            Change::Fork(device) => self.module.fork(device),
            Change::ToDevice(device) => self.module.to_device(device),
            Change::Train => self.module.train(),
            Change::Materialize => self.module.materialize(),
            Change::Map(walk) => self.module.map(&mut Erasing(walk)),
        };
        self
    }

    fn visit(&self, walk: &mut dyn Walk) {
        self.module.visit(&mut Erasing(walk));
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.module.collect_devices(devices)
    }

    fn module(&self) -> &dyn fmt::Debug {
        &self.module
    }
}

/// A visitor or a mapper.
trait Walk {
    fn enter(&mut self, name: &str, container: &str);
    fn exit(&mut self, name: &str, container: &str);
    /// Gets an `Option<Param<_>>`, and leaves one there.
    fn param(&mut self, slot: &mut dyn Any);
}

struct Erasing<'a>(&'a mut dyn Walk);

impl Erasing<'_> {
    fn pass<P: Any>(&mut self, param: P) -> P {
        let mut slot = Some(param);
        self.0.param(&mut slot);
        slot.expect("a walk leaves a parameter")
    }
}

macro_rules! erase {
    ($($visit:ident $map:ident [$($rank:ident)?] $value:ty,)*) => {
        impl ModuleVisitor for Erasing<'_> {
            fn enter_module(&mut self, name: &str, container: &str) {
                self.0.enter(name, container);
            }

            fn exit_module(&mut self, name: &str, container: &str) {
                self.0.exit(name, container);
            }

            $(fn $visit $(<const $rank: usize>)? (&mut self, param: &Param<$value>) {
                self.pass(param.clone());
            })*
        }

        impl ModuleMapper for Erasing<'_> {
            fn enter_module(&mut self, name: &str, container: &str) {
                self.0.enter(name, container);
            }

            fn exit_module(&mut self, name: &str, container: &str) {
                self.0.exit(name, container);
            }

            $(fn $map $(<const $rank: usize>)? (&mut self, param: Param<$value>) -> Param<$value> {
                self.pass(param)
            })*
        }
    };
}

erase! {
    visit_float map_float [D] Tensor<D>,
    visit_int map_int [D] Tensor<D, Int>,
    visit_bool map_bool [D] Tensor<D, Bool>,
    visit_flag map_flag [] Flag,
}

struct Visiting<'a, V>(&'a mut V);
struct Mapping<'a, M>(&'a mut M);

macro_rules! recover {
    ($($visit:ident $map:ident: $($value:ty),*;)*) => {
        impl<V: ModuleVisitor> Walk for Visiting<'_, V> {
            fn enter(&mut self, name: &str, container: &str) {
                self.0.enter_module(name, container);
            }

            fn exit(&mut self, name: &str, container: &str) {
                self.0.exit_module(name, container);
            }

            fn param(&mut self, slot: &mut dyn Any) {
                $($(if let Some(Some(param)) = slot.downcast_ref::<Option<Param<$value>>>() {
                    return self.0.$visit(param);
                })*)*
                panic!("{TOO_MANY_DIMENSIONS}");
            }
        }

        impl<M: ModuleMapper> Walk for Mapping<'_, M> {
            fn enter(&mut self, name: &str, container: &str) {
                self.0.enter_module(name, container);
            }

            fn exit(&mut self, name: &str, container: &str) {
                self.0.exit_module(name, container);
            }

            fn param(&mut self, slot: &mut dyn Any) {
                $($(if let Some(slot) = slot.downcast_mut::<Option<Param<$value>>>() {
                    return *slot = slot.take().map(|param| self.0.$map(param));
                })*)*
                panic!("{TOO_MANY_DIMENSIONS}");
            }
        }
    };
}

/// Building a net turns this into an error.
const TOO_MANY_DIMENSIONS: &str = "one of its parameters has too many dimensions";

recover! {
    visit_float map_float: Tensor<1>, Tensor<2>, Tensor<3>, Tensor<4>, Tensor<5>;
    visit_int map_int: Tensor<1, Int>, Tensor<2, Int>;
    visit_bool map_bool: Tensor<1, Bool>, Tensor<2, Bool>;
    visit_flag map_flag: Flag;
}

impl Module for Layer {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self(self.0.change(Change::Fork(device)))
    }

    fn to_device(self, device: &Device) -> Self {
        Self(self.0.change(Change::ToDevice(device)))
    }

    fn train(self) -> Self {
        Self(self.0.change(Change::Train))
    }

    fn valid(&self) -> Self {
        Self(self.0.copy(true))
    }

    fn materialize(self) -> Self {
        Self(self.0.change(Change::Materialize))
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.0.visit(&mut Visiting(visitor));
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        Self(self.0.change(Change::Map(&mut Mapping(mapper))))
    }
}

impl Clone for Layer {
    fn clone(&self) -> Self {
        Self(self.0.copy(false))
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.module().fmt(f)
    }
}
