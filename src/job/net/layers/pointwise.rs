//! Layers that keep the shape.

use burn::{
    nn::{BatchNormConfig, DropoutConfig},
    tensor::activation::{relu, sigmoid, softmax},
};

use super::Nothing;
use crate::{
    job::{
        Features, Layer, Registry,
        net::{settings::settings, value::floats},
    },
    nn::scaled_tanh,
    optim::Limit,
};

settings! {
    Drop { chance: f64 = 0.5 }
    Norm { momentum: f64 = 0.1, epsilon: f64 = 1e-5 }
}

macro_rules! activations {
    ($registry:ident: $($name:literal $tensor:ident => $body:expr,)*) => {
        $registry$(.layer($name, |Nothing {}, site| {
            let [_] = site.inputs()?;
            Ok(Layer::stateless(|inputs, _| floats!(inputs[0], $tensor => $body)))
        }))*
    };
}

pub(super) fn register(registry: Registry) -> Registry {
    let registry = activations! { registry:
        "relu" input => relu(input),
        "sigmoid" input => sigmoid(input),
        "tanh" input => input.tanh(),
        "scaled-tanh" input => scaled_tanh(input),
    };
    registry
        .layer("softmax", |Nothing {}, site| {
            let [_] = site.inputs()?;
            Ok(Layer::stateless(|inputs, _| match &inputs[0] {
                Features::Sequences(sequences) => Ok(softmax(sequences.clone(), 2).into()),
                other => Ok(softmax(other.rows()?, 1).into()),
            }))
        })
        .layer("dropout", |Drop { chance }, site| {
            let [_] = site.inputs()?;
            Limit::Fraction.check("`chance`", chance)?;
            Ok(Layer::new(
                DropoutConfig::new(chance).init(),
                |dropout, inputs, _| floats!(inputs[0], input => dropout.forward(input)),
            ))
        })
        .layer("batch-norm", |Norm { momentum, epsilon }, site| {
            let [input @ (Features::Rows(_) | Features::Images(_))] = site.inputs()? else {
                return Err(site.sources[0].unlike("rows or images"));
            };
            Limit::Share
                .check("`momentum`", momentum)
                .and(Limit::Positive.check("`epsilon`", epsilon))?;
            let norm = BatchNormConfig::new(input.shape()[0])
                .with_momentum(momentum)
                .with_epsilon(epsilon);
            Ok(Layer::new(
                norm.init(site.device),
                |norm, inputs, _| floats!(inputs[0], input => norm.forward(input)),
            ))
        })
}
