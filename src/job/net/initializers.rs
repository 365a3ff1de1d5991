//! SINGA's six initializers, by name.

use burn::{
    nn::Initializer,
    tensor::{Device, Tensor},
};

use super::settings::settings;

use crate::{comm::Failure, job::Registry, nn::FanIn, optim::Limit};

settings! {
    Constant { value: f64 = 1.0 }
    Gaussian { mean: f64 = 0.0, std: f64 = 1.0 }
    Uniform { low: f64 = -1.0, high: f64 = 1.0 }
}

pub(in crate::job) fn register(registry: Registry) -> Registry {
    registry
        .initializer("constant", |Constant { value }, shape, device| {
            draw(Initializer::Constant { value }, shape, device)
        })
        .initializer("gaussian", |Gaussian { mean, std }, shape, device| {
            draw(Initializer::Normal { mean, std }, shape, device)
        })
        .initializer("uniform", |Uniform { low, high }, shape, device| {
            draw(Initializer::Uniform { min: low, max: high }, shape, device)
        })
        .initializer("gaussian-sqrt-fan-in", |Gaussian { mean, std }, shape, device| {
            scaled(FanIn::Gaussian { mean, std }, shape, device)
        })
        .initializer("uniform-sqrt-fan-in", |Uniform { low, high }, shape, device| {
            scaled(FanIn::Uniform { low, high }, shape, device)
        })
        .initializer("uniform-sqrt-fan-in-out", |Uniform { low, high }, shape, device| {
            scaled(FanIn::UniformInOut { low, high }, shape, device)
        })
}

fn scaled(fan_in: FanIn, shape: &[usize], device: &Device) -> Result<Tensor<1>, Failure> {
    let initializer = match *shape {
        [] | [_] => return Err("an initializer by fan-in needs a matrix or a kernel".into()),
        [inputs, outputs] => fan_in.init(inputs, outputs),
        [outputs, ref kernel @ ..] => fan_in.init(kernel.iter().product(), outputs),
    };
    draw(initializer, shape, device)
}

fn draw(initializer: Initializer, shape: &[usize], device: &Device) -> Result<Tensor<1>, Failure> {
    match initializer {
        Initializer::Normal { mean, std } => Limit::NotNegative
            .check("std", std)
            .and(Limit::NotNegative.check("mean", mean.abs()))?,
        Initializer::Uniform { min, max } => {
            Limit::Positive.check("`high` minus `low`", (max - min) as f32)?
        }
        _ => {}
    }
    Ok(initializer.init::<1, _>([shape.iter().product::<usize>()], device).val())
}
