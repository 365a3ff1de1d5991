use std::fmt;

use burn::{
    module::{
        Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    },
    nn::{Linear, conv::Conv2d},
    tensor::{Device, Tensor},
};

use super::Group;
use crate::params::as_splittable;

/// A `Linear` or a `Conv2d` whose output units are divided among the workers, with their weights.
///
/// It takes and gives its worker's batch like any other layer. Under a strategy or a job with the
/// all-reduce method, each worker computes its units for the batches of all. Anywhere else, and in
/// the model that training returns, it is the whole layer. Its records are those of the layer inside.
///
/// ```
/// use burn::{nn::{Linear, LinearConfig}, tensor::Device};
/// use burn_convoy::nn::ByUnits;
///
/// let wide: ByUnits<Linear> = LinearConfig::new(1024, 100_000).init(&Device::default()).into();
/// ```
#[derive(Clone, Debug)]
pub struct ByUnits<L> {
    layer: L,
    units: usize,
}

/// A layer that [`ByUnits`] can divide.
pub trait Splittable: Module + sealed::Units {}

mod sealed {
    pub trait Units {
        /// Those that it holds, or `None` if they cannot be divided.
        fn units(&self) -> Option<usize>;
    }
}

impl Splittable for Linear {}
impl Splittable for Conv2d {}

impl sealed::Units for Linear {
    fn units(&self) -> Option<usize> {
        // Without a bias, only the weight in use tells, whose layout may differ from the saved one.
        Some(self.bias.as_ref().map_or_else(|| self.weight.dims()[1], |bias| bias.lazy_shape()[0]))
    }
}

impl sealed::Units for Conv2d {
    fn units(&self) -> Option<usize> {
        (self.groups == 1).then(|| self.weight.lazy_shape()[0])
    }
}

/// # Panics
/// For a convolution with several groups.
impl<L: Splittable> From<L> for ByUnits<L> {
    fn from(layer: L) -> Self {
        Self {
            units: layer.units().expect("a convolution with groups cannot be split by units"),
            layer,
        }
    }
}

impl<L: Splittable> ByUnits<L> {
    /// The layer inside.
    pub fn into_inner(self) -> L {
        self.layer
    }

    fn group(&self) -> Option<Group> {
        let is_split = self.layer.units() != Some(self.units);
        is_split.then(|| {
            Group::current().expect("a worker's share of a layer runs only in its training step")
        })
    }

    fn with(self, change: impl FnOnce(L) -> L) -> Self {
        Self { layer: change(self.layer), ..self }
    }
}

impl ByUnits<Linear> {
    /// From `[..., d_input]` to `[..., d_output]`.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let Some(group) = self.group() else { return self.layer.forward(input) };
        let mut shape = input.dims();
        let rows = input.reshape([-1, std::mem::replace(&mut shape[D - 1], self.units) as i64]);
        group.across::<2>(rows, |rows| self.layer.forward(rows)).reshape(shape)
    }
}

impl ByUnits<Conv2d> {
    /// As `Conv2d::forward`. The images of all workers have one size.
    pub fn forward(&self, input: Tensor<4>) -> Tensor<4> {
        match self.group() {
            Some(group) => group.across(input, |images| self.layer.forward(images)),
            None => self.layer.forward(input),
        }
    }
}

impl<L: Splittable> Module for ByUnits<L> {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.layer.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.with(|layer| layer.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.with(|layer| layer.to_device(device))
    }

    fn train(self) -> Self {
        self.with(L::train)
    }

    fn valid(&self) -> Self {
        Self { layer: self.layer.valid(), units: self.units }
    }

    fn materialize(self) -> Self {
        self.with(L::materialize)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        as_splittable(|| self.layer.visit(visitor));
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        self.with(|layer| as_splittable(|| layer.map(mapper)))
    }
}

impl<L: Splittable + ModuleDisplay> ModuleDisplayDefault for ByUnits<L> {
    fn content(&self, content: Content) -> Option<Content> {
        content.set_top_level_type("ByUnits").add("layer", &self.layer).optional()
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl<L: Splittable + ModuleDisplay> ModuleDisplay for ByUnits<L> {}

impl<L: Splittable + ModuleDisplay> fmt::Display for ByUnits<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format(Default::default()))
    }
}
