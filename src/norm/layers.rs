//! Reaches the `BatchNorm` layers of any model, by the names that Burn's traversal reports.

use burn::{
    module::{Flag, Module, ModuleMapper, Param},
    tensor::{DType, Tensor, TensorData},
};

/// The running statistics of one layer, channel by channel.
#[derive(Clone, Debug)]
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

/// The model's batch-norm layers, in the order of declaration.
pub(super) fn read<M: Module>(model: &M) -> Vec<Layer> {
    let mut layers = Vec::new();
    // `valid` applies the statistics that a forward pass has parked, and `train` shows the flags.
    model.valid().train().map(&mut Walk::new(Reading(&mut layers)));
    layers
}

/// Replaces the statistics of the layers that have an entry. Clones of `model` change with it.
pub(super) fn write<M: Module>(model: M, statistics: &[Option<Statistics>]) -> M {
    model.map(&mut Walk::new(Writing(statistics)))
}

/// Switches off dropout and all other training behaviour, except that of batch norm.
pub(super) fn silence_the_rest<M: Module>(model: M) -> M {
    model.map(&mut Walk::new(Silencing))
}

/// What to do on the way through a model. Layers are counted from 0.
trait Action {
    fn layer(&mut self, _path: &[String], _training: bool) {}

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
    fn new(action: A) -> Self {
        Self { action, path: Vec::new(), in_layer: false, layers: 0 }
    }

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
        self.action.layer(&self.path[..self.path.len() - 1], flag.is_enabled());
        flag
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

struct Reading<'a>(&'a mut Vec<Layer>);

impl Action for Reading<'_> {
    fn layer(&mut self, path: &[String], training: bool) {
        let statistics = Statistics { mean: Vec::new(), variance: Vec::new() };
        self.0.push(Layer { path: path.join("."), training, dtype: DType::F32, statistics });
    }

    fn statistic<const D: usize>(
        &mut self,
        layer: usize,
        is_mean: bool,
        tensor: Tensor<D>,
    ) -> Tensor<D> {
        let Layer { dtype, statistics: Statistics { mean, variance }, .. } = &mut self.0[layer];
        *dtype = tensor.dtype();
        *if is_mean { mean } else { variance } = tensor.to_data().iter().collect();
        tensor
    }
}

struct Writing<'a>(&'a [Option<Statistics>]);

impl Action for Writing<'_> {
    fn statistic<const D: usize>(
        &mut self,
        layer: usize,
        is_mean: bool,
        tensor: Tensor<D>,
    ) -> Tensor<D> {
        let Some(Statistics { mean, variance }) = &self.0[layer] else { return tensor };
        let values = TensorData::new(if is_mean { mean } else { variance }.clone(), tensor.shape());
        Tensor::from_data(values.convert_dtype(tensor.dtype()), (&tensor.device(), tensor.dtype()))
    }
}

struct Silencing;

impl Action for Silencing {
    fn other_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        flag.with_value(false)
    }
}
