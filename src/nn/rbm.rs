//! The restricted Boltzmann machine, and contrastive divergence (Hinton, 2002).

use burn::{
    config::Config,
    module::{Module, Param},
    nn::Initializer,
    tensor::{Device, Tensor, TensorData, activation::sigmoid},
};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Configuration to create an [`Rbm`].
#[derive(Config, Debug)]
pub struct RbmConfig {
    /// The number of inputs.
    pub d_visible: usize,
    /// The number of outputs.
    pub d_hidden: usize,
    /// Binary by default, for inputs from 0 to 1.
    #[config(default = "RbmUnits::Binary")]
    pub visible: RbmUnits,
    /// Binary by default.
    #[config(default = "RbmUnits::Binary")]
    pub hidden: RbmUnits,
    /// Of the weight. Biases start at zero.
    #[config(default = "Initializer::Normal { mean: 0.0, std: 0.01 }")]
    pub initializer: Initializer,
}

/// The kind of one side of an [`Rbm`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RbmUnits {
    /// On or off, with the sigmoid of the input as the chance.
    #[default]
    Binary,
    /// Normal around the input, with a deviation of 1.
    Gaussian,
}

/// A restricted Boltzmann machine. Its `weight` and `bias` load into a `Linear` of the same size.
#[derive(Module, Debug)]
pub struct Rbm {
    /// `[d_visible, d_hidden]`
    pub weight: Param<Tensor<2>>,
    /// That of the hidden units.
    pub bias: Param<Tensor<1>>,
    /// That of the visible units.
    pub visible_bias: Param<Tensor<1>>,
    is_visible_binary: bool,
    is_hidden_binary: bool,
}

/// What [`Rbm::contrast`] gives.
pub struct Contrast {
    /// The means of the hidden units, given the data.
    pub hidden: Tensor<2>,
    /// Not a measure of fit: call `backward` on it for the gradients of contrastive divergence.
    pub objective: Tensor<1>,
    /// The squared error of the first reconstruction, summed over units and averaged over records.
    pub error: Tensor<1>,
}

impl RbmConfig {
    /// The machine, on `device`.
    pub fn init(&self, device: &Device) -> Rbm {
        let (inputs, outputs) = (self.d_visible, self.d_hidden);
        Rbm {
            weight: self.initializer.init_with(
                [inputs, outputs],
                Some(inputs),
                Some(outputs),
                device,
            ),
            bias: Initializer::Zeros.init([outputs], device),
            visible_bias: Initializer::Zeros.init([inputs], device),
            is_visible_binary: self.visible == RbmUnits::Binary,
            is_hidden_binary: self.hidden == RbmUnits::Binary,
        }
    }
}

impl Rbm {
    /// From `[batch, d_visible]` to the means of the hidden units.
    pub fn forward(&self, visible: Tensor<2>) -> Tensor<2> {
        means(
            visible.matmul(self.weight.val()) + self.bias.val().unsqueeze(),
            self.is_hidden_binary,
        )
    }

    /// From `[batch, d_hidden]` to the means of the visible units.
    pub fn reconstruct(&self, hidden: Tensor<2>) -> Tensor<2> {
        means(
            hidden.matmul(self.weight.val().transpose()) + self.visible_bias.val().unsqueeze(),
            self.is_visible_binary,
        )
    }

    /// Takes `steps` Gibbs steps from the data, and at least one. Only the hidden units are sampled.
    ///
    /// `keys` has a seed for each record, such as [`Sequence::key`](crate::data::Sequence::key). That
    /// makes a run repeat on any number of threads, which Burn's generator would not.
    ///
    /// # Panics
    /// Unless there is one key for each record.
    pub fn contrast(&self, visible: Tensor<2>, steps: usize, keys: &[u64]) -> Contrast {
        let (machine, data, records) =
            (self.valid(), visible.without_autodiff(), keys.len() as f64);
        let hidden = machine.forward(data.clone());
        let mut dream = machine.reconstruct(machine.sample(hidden.clone(), keys, 0));
        let error = (data.clone() - dream.clone()).square().sum() / records;
        for step in 1..steps {
            dream = machine.reconstruct(machine.sample(machine.forward(dream), keys, step));
        }
        let dreamt = machine.forward(dream.clone());
        let pairs = dream.clone().transpose().matmul(dreamt.clone())
            - data.clone().transpose().matmul(hidden.clone());
        let objective = (self.weight.val() * pairs).sum()
            + (self.bias.val() * (dreamt - hidden.clone()).sum_dim(0).squeeze_dim(0)).sum()
            + (self.visible_bias.val() * (dream - data).sum_dim(0).squeeze_dim(0)).sum();
        Contrast { hidden, objective: objective / records, error }
    }

    fn sample(&self, means: Tensor<2>, keys: &[u64], step: usize) -> Tensor<2> {
        let (shape @ [_, units], is_binary) = (means.dims(), self.is_hidden_binary);
        let draw = move |key: u64, unit: usize| {
            let bits = xxh3_64_with_seed(&((step * units + unit) as u64).to_le_bytes(), key);
            let [first, second] =
                [bits >> 41, bits & 0x7f_ffff].map(|bits| (bits as f32 + 0.5) / (1 << 23) as f32);
            if is_binary {
                first
            } else {
                (-2.0 * first.ln()).sqrt() * (std::f32::consts::TAU * second).cos()
            }
        };
        let noise: Vec<_> =
            keys.iter().flat_map(|&key| (0..units).map(move |unit| draw(key, unit))).collect();
        let (noise, dtype) = (
            Tensor::from_data(TensorData::new(noise, shape), (&means.device(), means.dtype())),
            means.dtype(),
        );
        if is_binary { noise.lower(means).float().cast(dtype) } else { means + noise }
    }
}

fn means(input: Tensor<2>, is_binary: bool) -> Tensor<2> {
    if is_binary { sigmoid(input) } else { input }
}
