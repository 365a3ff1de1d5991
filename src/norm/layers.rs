//! Reaches the `BatchNorm` layers of any model, by the names that Burn's traversal reports.

use burn::{
    module::{Flag, Module, ModuleMapper, Param},
    tensor::{DType, Tensor, TensorData},
};

use crate::params::{Buffer, download, with_stand_ins};

/// The running statistics of one layer, channel by channel.
#[derive(Clone, Debug, Default)]
pub(super) struct Statistics {
    pub mean: Vec<f64>,
    pub variance: Vec<f64>,
}

/// A batch-norm layer as it was found.
pub(super) struct Layer {
    pub path: String,
    /// False for a layer that was frozen.
    pub training: bool,
    pub dtype: DType,
    pub statistics: Statistics,
}

impl Layer {
    /// The largest number that its type holds.
    pub fn largest(&self) -> f64 {
        self.dtype.finfo().map_or(f64::MAX, |info| info.max)
    }
}

/// The mean and the variance of a layer, left on its device.
pub(super) type Unread = [Buffer; 2];

impl Statistics {
    /// Those of many layers and batches come back from a GPU in one transfer.
    pub fn read(unread: impl Iterator<Item = Unread>) -> Vec<Self> {
        let of = |[mean, variance]: &[TensorData; 2]| Self {
            mean: mean.iter().collect(),
            variance: variance.iter().collect(),
        };
        download(unread.flatten().collect()).as_chunks().0.iter().map(of).collect()
    }
}

/// The model's batch-norm layers, in the order of declaration.
pub(super) fn read<M: Module>(model: &M) -> Vec<Layer> {
    let (mut layers, mut found) = (Vec::new(), Vec::new());
    // `valid` applies the statistics that a forward pass has parked, and `train` shows the flags.
    walk(model.valid().train(), Reading { layers: &mut layers, wanted: None, found: &mut found });
    let statistics = Statistics::read(found.as_chunks().0.iter().cloned());
    layers
        .into_iter()
        .zip(statistics)
        .map(|(layer, statistics)| Layer { statistics, ..layer })
        .collect()
}

/// The statistics of some layers, which are in rising order.
pub(super) fn statistics<M: Module>(model: &M, wanted: &[usize]) -> Vec<(usize, Unread)> {
    let mut found = Vec::new();
    walk(
        model.valid(),
        Reading { layers: &mut Vec::new(), wanted: Some(wanted), found: &mut found },
    );
    wanted.iter().copied().zip(found.as_chunks().0.iter().cloned()).collect()
}

/// Replaces the statistics of the layers that are given any. Clones of `model` change with it.
pub(super) fn write<M: Module>(model: M, statistics: impl Fn(usize) -> Option<Statistics>) -> M {
    walk(model, Writing(statistics))
}

/// Switches off dropout and all other training behaviour, except that of the given layers.
pub(super) fn train_only<M: Module>(model: M, layers: &[usize]) -> M {
    walk(model, Switching(layers))
}

fn walk<M: Module>(model: M, action: impl Action) -> M {
    with_stand_ins(|| model.map(&mut Walk { action, path: Vec::new(), in_layer: false, layers: 0 }))
}

/// What to do on the way through a model. Layers are counted from 0.
trait Action {
    fn layer(&mut self, _layer: usize, _path: &[String], training: Param<Flag>) -> Param<Flag> {
        training
    }

    fn statistic<const D: usize>(
        &mut self,
        _layer: usize,
        _is_mean: bool,
        tensor: Tensor<D>,
    ) -> Tensor<D> {
        tensor
    }

    fn other_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        flag
    }
}

struct Walk<A> {
    action: A,
    path: Vec<String>,
    in_layer: bool,
    layers: usize,
}

impl<A> Walk<A> {
    fn is_at(&self, field: &str) -> bool {
        self.in_layer && self.path.last().is_some_and(|name| name == field)
    }
}

impl<A: Action> ModuleMapper for Walk<A> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.push(name.into());
        self.in_layer = container == "Struct:BatchNorm";
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
        self.in_layer = false;
    }

    // In a `BatchNorm` the flag comes before the statistics, so it marks a new layer.
    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        if !self.is_at("training") {
            return self.action.other_flag(flag);
        }
        self.layers += 1;
        self.action.layer(self.layers - 1, &self.path[..self.path.len() - 1], flag)
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_mean = self.is_at("running_mean");
        match self.layers.checked_sub(1) {
            Some(layer) if is_mean || self.is_at("running_var") => {
                param.map(|tensor| self.action.statistic(layer, is_mean, tensor))
            }
            _ => param,
        }
    }
}

/// Lists all layers, and finds the mean and then the variance of those that are wanted.
struct Reading<'a> {
    layers: &'a mut Vec<Layer>,
    wanted: Option<&'a [usize]>,
    found: &'a mut Vec<Buffer>,
}

impl Action for Reading<'_> {
    fn layer(&mut self, _layer: usize, path: &[String], flag: Param<Flag>) -> Param<Flag> {
        let (training, statistics) = (flag.is_enabled(), Statistics::default());
        self.layers.push(Layer { path: path.join("."), training, dtype: DType::F32, statistics });
        flag
    }

    fn statistic<const D: usize>(
        &mut self,
        layer: usize,
        _is_mean: bool,
        tensor: Tensor<D>,
    ) -> Tensor<D> {
        self.layers[layer].dtype = tensor.dtype();
        if self.wanted.is_none_or(|wanted| wanted.contains(&layer)) {
            self.found.push(Buffer::of(tensor.clone()));
        }
        tensor
    }
}

struct Writing<F>(F);

impl<F: Fn(usize) -> Option<Statistics>> Action for Writing<F> {
    fn statistic<const D: usize>(
        &mut self,
        layer: usize,
        is_mean: bool,
        tensor: Tensor<D>,
    ) -> Tensor<D> {
        let Some(Statistics { mean, variance }) = self.0(layer) else { return tensor };
        let values = TensorData::new(if is_mean { mean } else { variance }, tensor.shape());
        Tensor::from_data(values.convert_dtype(tensor.dtype()), (&tensor.device(), tensor.dtype()))
    }
}

struct Switching<'a>(&'a [usize]);

impl Action for Switching<'_> {
    fn layer(&mut self, layer: usize, _path: &[String], training: Param<Flag>) -> Param<Flag> {
        training.with_value(self.0.contains(&layer))
    }

    fn other_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        flag.with_value(false)
    }
}
