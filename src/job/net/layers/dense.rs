//! Layers in which every output reads every input.

use burn::{
    module::Module,
    nn::{Linear, LinearConfig},
};

use super::Size;
use crate::{
    comm::Failure,
    data::Sequence,
    job::{Features, Layer, Partition, Pass, Registry, net::settings::settings},
    nn::{ByUnits, Rbm, RbmConfig, RbmUnits},
};

settings! {
    Dense { units: Size, bias: bool = true }
    Machine { units: Size, visible: RbmUnits = RbmUnits::Binary, hidden: RbmUnits = RbmUnits::Binary }
}

/// Acts on each step of sequences, and else on whole records.
macro_rules! linear {
    ($layer:expr) => {
        Layer::new($layer, |layer, inputs, _| match &inputs[0] {
            Features::Sequences(sequences) => Ok(layer.forward(sequences.clone()).into()),
            other => Ok(layer.forward(other.rows()?).into()),
        })
    };
}

pub(super) fn register(registry: Registry) -> Registry {
    registry
        .layer("linear", |Dense { units, bias }, site| {
            let [input] = site.inputs()?;
            let layer = LinearConfig::new(input.steps()?.dims()[1], units.0)
                .with_bias(bias)
                .init(site.device);
            Ok(match site.partition {
                Partition::Batch => linear!(layer),
                Partition::Units => linear!(ByUnits::<Linear>::from(layer)),
            })
        })
        .layer("rbm", |Machine { units, visible, hidden }, site| {
            let [input] = site.inputs()?;
            let config = RbmConfig::new(input.rows()?.dims()[1], units.0)
                .with_visible(visible)
                .with_hidden(hidden);
            Ok(Layer::new(config.init(site.device), machine))
        })
}

fn machine(rbm: &Rbm, inputs: &[Features], pass: &mut Pass) -> Result<Features, Failure> {
    let visible = inputs[0].rows()?;
    match &pass.mode.contrast {
        None => Ok(rbm.forward(visible).into()),
        Some((trained, steps)) if trained == pass.layer => {
            let keys: Vec<_> = pass.batch.sequences().iter().map(Sequence::key).collect();
            let contrast = rbm.contrast(visible, *steps, &keys);
            pass.minimize(contrast.objective);
            pass.score("reconstruction", contrast.error);
            Ok(contrast.hidden.into())
        }
        Some(_) => Ok(rbm.valid().forward(visible.without_autodiff()).into()),
    }
}
