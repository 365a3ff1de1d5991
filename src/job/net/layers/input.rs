//! Layers that read a stream of the batch, and the one that writes.

use burn::tensor::{Tensor, TensorData};
use serde::Deserialize;

use super::Nothing;
use crate::{
    comm::Failure,
    data::{Crop, ImageTransform},
    job::{Features, Layer, Phase, Registry, net::settings::settings},
};

/// One number for all features or channels, or one for each.
#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "a number or a list of numbers")]
enum Numbers {
    All(f32),
    Each(Vec<f32>),
}

impl From<Numbers> for Vec<f32> {
    fn from(numbers: Numbers) -> Self {
        match numbers {
            Numbers::All(number) => vec![number],
            Numbers::Each(numbers) => numbers,
        }
    }
}

settings! {
    Input { stream: String = "features".into(), scale: f32 = 1.0, mean: Numbers = Numbers::All(0.0), std: Numbers = Numbers::All(1.0) }
    Images {
        stream: String = "features".into(),
        scale: f32 = ImageTransform::new().scale,
        mean: Numbers = Numbers::All(0.0),
        std: Numbers = Numbers::All(1.0),
        padding: u8 = 0,
        crop: Option<[usize; 2]> = None,
        mirror: bool = false,
    }
    Ids { stream: String = "label".into() }
}

impl Input {
    /// `(value · scale − mean) / std`, along the last dimension.
    fn normalised<const D: usize>(&self, values: Tensor<D>) -> Result<Features, Failure>
    where
        Features: From<Tensor<D>>,
    {
        let (mean, std, width) =
            (Vec::from(self.mean.clone()), Vec::from(self.std.clone()), values.dims()[D - 1]);
        if [&mean, &std].iter().any(|numbers| ![1, width].contains(&numbers.len()))
            || !std.iter().all(|&std| std > 0.0)
        {
            return Err(format!(
                "`mean` and `std` need 1 or {width} values, and `std` positive ones"
            )
            .into());
        }
        let device = values.device();
        let row = |numbers: &[f32]| {
            Tensor::<1>::from_data(TensorData::from(numbers), &device).unsqueeze::<D>()
        };
        let scaled = if self.scale == 1.0 { values } else { values * self.scale };
        Ok(if mean == [0.0] && std == [1.0] { scaled } else { (scaled - row(&mean)) / row(&std) }
            .into())
    }
}

pub(super) fn register(registry: Registry) -> Registry {
    registry
        .layer("input", |input: Input, site| {
            let [] = site.inputs()?;
            Ok(Layer::stateless(move |_, pass| input.normalised(pass.batch.rows(&input.stream)?)))
        })
        .layer("sequence-input", |input: Input, site| {
            let [] = site.inputs()?;
            Ok(Layer::stateless(move |_, pass| {
                pass.streams = vec![Some(input.stream.clone())];
                input.normalised(pass.batch.floats(&input.stream)?)
            }))
        })
        .layer("image-input", |Images { stream, scale, mean, std, padding, crop, mirror }, site| {
            let [] = site.inputs()?;
            let (padding, crop) = (padding.into(), crop.map(Crop::Random));
            let training =
                ImageTransform { padding, crop, mirror, scale, mean: mean.into(), std: std.into() };
            let testing = training.for_evaluation();
            Ok(Layer::stateless(move |_, pass| {
                Ok(pass
                    .batch
                    .images(&stream, if pass.phase == Phase::Train { &training } else { &testing })?
                    .into())
            }))
        })
        .layer("ids-input", |Ids { stream }, site| {
            let [] = site.inputs()?;
            Ok(Layer::stateless(move |_, pass| {
                pass.streams = vec![Some(stream.clone())];
                let ids = pass.batch.ids(&stream)?;
                Ok(if pass.is_padded(&stream) {
                    ids.mask_fill(pass.batch.padding_mask(&stream)?, -1)
                } else {
                    ids
                }
                .into())
            }))
        })
        .layer("output", |Nothing {}, site| {
            let [_] = site.inputs()?;
            Ok(Layer::stateless(|inputs, pass| {
                if pass.phase == Phase::Test {
                    let rows =
                        inputs[0].ids().map(|ids| ids.float()).or_else(|_| inputs[0].rows())?;
                    pass.write(pass.fill_padding(0, rows, f32::NAN)?);
                }
                Ok(inputs[0].clone())
            }))
        })
}
