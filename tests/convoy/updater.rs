use burn::{
    module::Param,
    optim::{
        AdamWConfig, GradientsParams, ModuleOptimizer, OptimizerRecord, SgdConfig,
        decay::WeightDecayConfig, momentum::MomentumConfig,
    },
    prelude::*,
    tensor::DType,
    train::Learner,
};
use burn_convoy::optim::{AdamWRule, Rule, SgdRule, UpdaterConfig};

use crate::support::{Net, assert_close, assert_refused, batch, devices, noisy, values, weights};

const LR: f64 = 0.05;

fn ours(rule: &Rule) -> ModuleOptimizer {
    UpdaterConfig::new(rule.clone()).init().unwrap().into()
}

/// Our rules, each with Burn's optimizer of the same settings.
fn pairs() -> Vec<(Rule, ModuleOptimizer)> {
    let classical = MomentumConfig::new().with_momentum(0.8).with_dampening(0.0);
    let mut pairs = vec![
        (Rule::sgd(), SgdConfig::new().init()),
        (
            Rule::sgd_with_momentum(0.8),
            SgdConfig::new().with_momentum(Some(classical.clone())).init(),
        ),
        (Rule::adamw(), AdamWConfig::new().init()),
        (
            AdamWRule::new()
                .with_beta_1(0.5)
                .with_beta_2(0.9)
                .with_epsilon(0.1)
                .with_weight_decay(0.3)
                .into(),
            AdamWConfig::new()
                .with_beta_1(0.5)
                .with_beta_2(0.9)
                .with_epsilon(0.1)
                .with_weight_decay(0.3)
                .init(),
        ),
    ];
    for momentum in [None, Some(MomentumConfig::new()), Some(classical.with_nesterov(true))] {
        let decay = Some(WeightDecayConfig::new(0.1));
        let burn = SgdConfig::new().with_momentum(momentum.clone()).with_weight_decay(decay).init();
        pairs.push((SgdRule::new().with_momentum(momentum).with_weight_decay(0.1).into(), burn));
    }
    pairs
}

fn step<const D: usize>(
    optimizer: &mut ModuleOptimizer,
    weight: Param<Tensor<D>>,
    grad: Tensor<D>,
) -> Param<Tensor<D>> {
    let mut grads = GradientsParams::new();
    grads.register(weight.id, grad.inner());
    optimizer.step(LR, weight, grads)
}

/// The weight after four steps. `make` gives the first weight and each gradient from a seed.
fn trained<const D: usize>(
    mut optimizer: ModuleOptimizer,
    make: impl Fn(usize) -> Tensor<D>,
) -> Tensor<D> {
    (1..=4)
        .fold(Param::from_tensor(make(0)), |weight, seed| step(&mut optimizer, weight, make(seed)))
        .val()
}

fn assert_matches_burn<const D: usize>(tolerance: f64, make: impl Fn(usize) -> Tensor<D>) {
    for (rule, burn) in pairs() {
        assert_close(
            &values(trained(ours(&rule), &make)),
            &values(trained(burn, &make)),
            tolerance,
        );
    }
}

#[test]
fn it_matches_burn_at_every_length_around_vectors_rows_and_threads() {
    for device in devices() {
        for length in [1, 3, 15, 16, 17, 63, 65, 4095, 4097, 65_537] {
            assert_matches_burn(1e-5, |seed| noisy(seed, [length], &device));
        }
    }
}

#[test]
fn it_matches_burn_on_views() {
    for device in devices() {
        assert_matches_burn(1e-5, |seed| noisy(seed, [5, 7], &device).transpose());
        assert_matches_burn(1e-5, |seed| noisy(seed, [2, 3, 4, 5], &device).swap_dims(0, 1));
        assert_matches_burn(1e-5, |seed| noisy(seed, [6, 7], &device).narrow(0, 0, 4));
        assert_matches_burn(1e-5, |seed| noisy(seed, [6, 7], &device).narrow(0, 1, 4));
        assert_matches_burn(1e-5, |seed| noisy(seed, [6, 7], &device).narrow(1, 2, 4));
        assert_matches_burn(1e-5, |seed| noisy(seed, [1, 7], &device).expand([3, 7]));
        assert_matches_burn(1e-5, |seed| noisy(seed, [301, 272], &device).narrow(1, 0, 256));
    }
}

#[test]
fn f64_weights_keep_their_precision() {
    for device in devices() {
        let make = |seed| noisy(seed, [40], &device).cast(DType::F64) / 3.0;
        // Burn rounds its bias corrections to f32.
        assert_matches_burn(1e-5, make);
        let exact = values(trained(SgdConfig::new().init(), make));
        assert_close(&values(trained(ours(&Rule::sgd()), make)), &exact, 1e-15);
    }
}

#[test]
fn under_a_learner_it_gives_the_bits_of_a_hand_written_loop() {
    for device in devices() {
        for (rule, _) in pairs() {
            let mut updater = UpdaterConfig::new(rule.clone()).init().unwrap();
            let mut learner = Learner::new(Net::new(0, &device), ours(&rule), LR);
            let mut model = Net::new(0, &device);
            let kept = (model.clone(), weights(&model));
            for ids in [[0, 1], [2, 3], [4, 5]] {
                let grads = burn::train::TrainStep::step(&model, batch(&ids, &device)).grads;
                model = updater.step(LR, model, grads);
                learner.lr_step();
                learner.optimizer_step(learner.train_step(batch(&ids, &device)).grads);
            }
            assert_eq!(weights(&learner.model()), weights(&model));
            assert_eq!(weights(&kept.0), kept.1, "a clone must not train along");
        }
    }
}

#[test]
fn a_record_or_a_clone_continues_bit_for_bit() {
    for device in devices() {
        for (rule, _) in pairs() {
            let grad = |seed| noisy(seed, [4, 5], &device);
            let mut original = ours(&rule);
            let weight = step(&mut original, Param::from_tensor(grad(0)), grad(1));
            let record = OptimizerRecord::from_bytes(original.into_bytes().unwrap()).unwrap();
            let restored = UpdaterConfig::new(rule).init().unwrap().load_record(record).into();

            let results = [original.clone(), restored, original]
                .map(|mut optimizer| values(step(&mut optimizer, weight.clone(), grad(2)).val()));
            assert_eq!(results[0], results[2]);
            assert_eq!(results[1], results[2]);
        }
    }
}

#[test]
fn settings_out_of_range_are_refused() {
    let refused = |rule: Rule, setting| assert_refused(UpdaterConfig::new(rule).init(), &[setting]);
    refused(Rule::sgd_with_momentum(1.0), "momentum");
    refused(SgdRule::new().with_weight_decay(-1.0).into(), "weight_decay");
    refused(AdamWRule::new().with_beta_2(f32::NAN).into(), "beta_2");
    refused(AdamWRule::new().with_epsilon(0.0).into(), "epsilon");
}

#[cfg(feature = "flex")]
mod flex {
    use burn::backend::Flex;

    use super::*;

    fn address(tensor: Tensor<1>) -> *const u8 {
        tensor.inner().try_into_primitive::<Flex>().unwrap().bytes().as_ptr()
    }

    #[test]
    fn no_weight_is_copied_whether_or_not_a_clone_is_kept() {
        let device = Device::flex().autodiff();
        let mut optimizer = ours(&Rule::adamw());

        let weight = Param::from_tensor(noisy(0, [100], &device));
        let own_buffer = address(weight.val());
        let weight = step(&mut optimizer, weight, noisy(1, [100], &device));
        assert_eq!(address(weight.val()), own_buffer);

        let grad = noisy(2, [100], &device);
        let grad_buffer = address(grad.clone());
        assert_eq!(address(step(&mut optimizer, weight.clone(), grad).val()), grad_buffer);
    }

    #[test]
    fn the_number_of_threads_changes_no_bit() {
        let results = [1, 2, 5].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let device = Device::flex().autodiff();
            pool.install(|| {
                values(trained(ours(&Rule::adamw()), |seed| noisy(seed, [150_001], &device)))
            })
        });
        assert!(results[0] == results[1] && results[0] == results[2]);
    }

    #[test]
    fn half_precision_weights_follow_small_gradients() {
        // The squares of these gradients are zero in f16.
        let make = |seed| {
            noisy(seed, [40], &Device::flex().autodiff()) * if seed == 0 { 1.0 } else { 1e-3 }
        };
        let half = trained(ours(&Rule::adamw()), |seed| make(seed).cast(DType::F16));
        assert_eq!(half.dtype(), DType::F16);
        assert_close(&values(half), &values(trained(AdamWConfig::new().init(), make)), 5e-3);
    }

    #[test]
    fn an_empty_parameter_stays_empty() {
        let empty = trained(ours(&Rule::adamw()), |_| {
            Tensor::<2>::zeros([0, 3], &Device::flex().autodiff())
        });
        assert_eq!(empty.dims(), [0, 3]);
    }
}
