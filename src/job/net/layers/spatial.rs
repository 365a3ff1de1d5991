//! Layers for images.

use burn::nn::{
    LocalResponseNormConfig, PaddingConfig2d,
    conv::Conv2dConfig,
    pool::{AvgPool2dConfig, MaxPool2dConfig},
};

use super::Size;
use crate::{
    comm::Failure,
    job::{Layer, Partition, Registry, Site, net::settings::settings},
    nn::ByUnits,
    optim::Limit,
};

settings! {
    Convolution { filters: Size, kernel: Size, stride: Size = Size(1), padding: u8 = 0, bias: bool = true }
    Pooling { kernel: Size = Size(3), stride: Size = Size(2), padding: u8 = 0 }
    Response { size: Size = Size(5), alpha: f64 = 1.0, beta: f64 = 0.75, k: f64 = 1.0 }
}

macro_rules! on_images {
    ($layer:expr) => {
        Layer::new($layer, |layer, inputs, _| Ok(layer.forward(inputs[0].images()?).into()))
    };
}

pub(super) fn register(registry: Registry) -> Registry {
    registry
        .layer("conv", |Convolution { filters, kernel, stride, padding, bias }, site| {
            let (channels, padding) = window(site, kernel, padding)?;
            let config =
                Conv2dConfig::new([channels, filters.0], [kernel.0; 2]).with_stride([stride.0; 2]);
            let layer = config.with_padding(padding).with_bias(bias).init(site.device);
            Ok(match site.partition {
                Partition::Batch => on_images!(layer),
                Partition::Units => on_images!(ByUnits::from(layer)),
            })
        })
        .layer("max-pool", |pooling: Pooling, site| {
            let (kernel, stride, padding) = pooling.check(site)?;
            Ok(on_images!(
                MaxPool2dConfig::new(kernel).with_strides(stride).with_padding(padding).init()
            ))
        })
        .layer("mean-pool", |pooling: Pooling, site| {
            let (kernel, stride, padding) = pooling.check(site)?;
            Ok(on_images!(
                AvgPool2dConfig::new(kernel).with_strides(stride).with_padding(padding).init()
            ))
        })
        .layer("lrn", |Response { size: Size(size), alpha, beta, k }, site| {
            let [_] = site.inputs()?;
            if size.is_multiple_of(2) || size > 255 {
                return Err("its `size` is odd, and at most 255".into());
            }
            Limit::NotNegative
                .check("`alpha`", alpha)
                .and(Limit::NotNegative.check("`beta`", beta))
                .and(Limit::Positive.check("`k`", k))?;
            Ok(on_images!(
                LocalResponseNormConfig::new(size)
                    .with_alpha(alpha)
                    .with_beta(beta)
                    .with_k(k)
                    .init()
            ))
        })
}

impl Pooling {
    fn check(self, site: &Site) -> Result<([usize; 2], [usize; 2], PaddingConfig2d), Failure> {
        if 2 * usize::from(self.padding) > self.kernel.0 {
            return Err("its `padding` is at most half its kernel".into());
        }
        Ok(([self.kernel.0; 2], [self.stride.0; 2], window(site, self.kernel, self.padding)?.1))
    }
}

/// The channels of the input and the padding, if the kernel fits.
fn window(
    site: &Site,
    Size(kernel): Size,
    padding: u8,
) -> Result<(usize, PaddingConfig2d), Failure> {
    let ([input], padding) = (site.inputs()?, usize::from(padding));
    let [_, channels, height, width] = input.images()?.dims();
    if height.min(width) + 2 * padding < kernel {
        return Err(format!("its `kernel` of {kernel} is larger than {input}").into());
    }
    Ok((channels, PaddingConfig2d::Explicit(padding, padding, padding, padding)))
}
