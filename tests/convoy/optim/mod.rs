//! Tests of `burn_convoy::optim`.

mod average;
mod dense;
mod rules;
mod schedule;
pub mod sparse;

use burn::{
    module::Param,
    optim::{GradientsParams, OptimizerRecord, momentum::MomentumConfig},
    prelude::*,
    tensor::DType,
};
use burn_convoy::optim::*;

use crate::support::*;

const LR: f64 = 0.05;

fn ours(rule: impl Into<Rule>) -> UpdaterConfig {
    UpdaterConfig::new(rule.into())
}

/// One of each formula.
pub fn all_rules() -> Vec<Rule> {
    let rmsprop = |centered, momentum| {
        RmsPropRule::new().with_centered(centered).with_momentum(momentum).into()
    };
    vec![
        Rule::sgd(),
        Rule::sgd_with_momentum(0.8),
        SgdRule::new().with_momentum(Some(MomentumConfig::new().with_nesterov(true))).into(),
        Rule::adagrad(),
        Rule::decayed_adagrad(),
        DecayedAdaGradRule::new().with_momentum(0.5).into(),
        DecayedAdaGradRule::new().with_weight_decay(0.01).into(),
        rmsprop(false, 0.0),
        rmsprop(false, 0.5),
        rmsprop(true, 0.0),
        rmsprop(true, 0.5),
        Rule::adadelta(),
        AdamRule::new().with_beta_1(0.5).into(),
        AdamRule::new().with_amsgrad(true).into(),
        AdamWRule::new().with_beta_1(0.5).with_beta_2(0.9).with_weight_decay(0.1).into(),
        AdamaxRule::new().with_beta_1(0.5).into(),
    ]
}

fn step<const D: usize>(
    updater: &mut Updater,
    weight: Param<Tensor<D>>,
    grad: Tensor<D>,
) -> Param<Tensor<D>> {
    let mut grads = GradientsParams::new();
    grads.register(weight.id, grad.inner());
    updater.step(LR, weight, grads)
}

/// The weight after four steps. `make` gives the first weight and each gradient from a seed.
fn trained<const D: usize>(
    updater: impl Into<Updater>,
    make: impl Fn(usize) -> Tensor<D>,
) -> Tensor<D> {
    let mut updater = updater.into();
    (1..=4)
        .fold(Param::from_tensor(make(0)), |weight, seed| step(&mut updater, weight, make(seed)))
        .val()
}

fn doubles(values: &[f64], device: &Device) -> Tensor<1> {
    Tensor::from_data(values, (device, DType::F64))
}

fn through_bytes(updater: &Updater) -> OptimizerRecord {
    OptimizerRecord::from_bytes(updater.to_record().into_bytes().unwrap()).unwrap()
}
