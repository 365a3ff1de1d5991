use burn::optim::{decay::WeightDecayConfig, grad_clipping::GradientClippingConfig, *};

use super::*;

/// Our settings, each with Burn's optimizer of the same.
fn pairs() -> Vec<(UpdaterConfig, ModuleOptimizer)> {
    let classical = MomentumConfig::new().with_momentum(0.8).with_dampening(0.0);
    let l2 = || Some(WeightDecayConfig::new(0.1));
    let mut pairs = vec![
        (ours(Rule::sgd()), SgdConfig::new().init()),
        (
            ours(Rule::sgd_with_momentum(0.8)),
            SgdConfig::new().with_momentum(Some(classical.clone())).init(),
        ),
        (ours(Rule::adagrad()), AdaGradConfig::new().init()),
        (
            ours(AdaGradRule::new().with_lr_decay(0.5).with_epsilon(0.1)).with_l2(0.1),
            AdaGradConfig::new()
                .with_lr_decay(0.5)
                .with_epsilon(0.1)
                .with_weight_decay(l2())
                .init(),
        ),
        (ours(Rule::rmsprop()), RmsPropConfig::new().init()),
        (ours(Rule::adam()), AdamConfig::new().init()),
        (
            ours(AdamRule::new().with_beta_2(0.5).with_amsgrad(true))
                .with_clip_value(Some(0.3))
                .with_l2(0.1),
            AdamConfig::new()
                .with_beta_2(0.5)
                .with_amsgrad(true)
                .with_grad_clipping(Some(GradientClippingConfig::Value(0.3)))
                .with_weight_decay(l2())
                .init(),
        ),
        (ours(Rule::adamw()), AdamWConfig::new().init()),
        (
            ours(
                AdamWRule::new()
                    .with_beta_1(0.5)
                    .with_beta_2(0.5)
                    .with_epsilon(0.1)
                    .with_amsgrad(true)
                    .with_weight_decay(0.3),
            ),
            AdamWConfig::new()
                .with_beta_1(0.5)
                .with_beta_2(0.5)
                .with_epsilon(0.1)
                .with_amsgrad(true)
                .with_weight_decay(0.3)
                .init(),
        ),
        (
            ours(Rule::adam()).with_decoupled_decay(0.3),
            AdamWConfig::new().with_weight_decay(0.3).init(),
        ),
    ];
    for momentum in [None, Some(MomentumConfig::new()), Some(classical.with_nesterov(true))] {
        let burn = SgdConfig::new().with_momentum(momentum.clone()).with_weight_decay(l2()).init();
        pairs.push((ours(SgdRule::new().with_momentum(momentum)).with_l2(0.1), burn));
    }
    for (centered, momentum) in [(false, 0.0), (true, 0.0), (true, 0.5)] {
        pairs.push((
            ours(
                RmsPropRule::new().with_alpha(0.8).with_centered(centered).with_momentum(momentum),
            ),
            RmsPropConfig::new()
                .with_alpha(0.8)
                .with_centered(centered)
                .with_momentum(momentum)
                .init(),
        ));
    }
    pairs
}

fn assert_matches_burn<const D: usize>(make: impl Fn(usize) -> Tensor<D>) {
    for (config, burn) in pairs() {
        assert_close(
            &values(trained(config.init().unwrap(), &make)),
            &values(trained(burn, &make)),
            2e-5,
        );
    }
}

#[test]
fn they_match_burn_at_every_length_around_vectors_tiles_and_threads() {
    for device in devices() {
        for length in [1, 3, 15, 16, 17, 63, 65, 1023, 1025, 4097, 65_537] {
            assert_matches_burn(|seed| noisy(seed, [length], &device));
        }
    }
}

#[test]
fn they_match_burn_on_views() {
    for device in devices() {
        assert_matches_burn(|seed| noisy(seed, [5, 7], &device).transpose());
        assert_matches_burn(|seed| noisy(seed, [2, 3, 4, 5], &device).swap_dims(0, 1));
        assert_matches_burn(|seed| noisy(seed, [6, 7], &device).narrow(0, 0, 4));
        assert_matches_burn(|seed| noisy(seed, [6, 7], &device).narrow(0, 1, 4));
        assert_matches_burn(|seed| noisy(seed, [6, 7], &device).narrow(1, 2, 4));
        assert_matches_burn(|seed| noisy(seed, [1, 7], &device).expand([3, 7]));
        assert_matches_burn(|seed| noisy(seed, [260, 272], &device).narrow(1, 0, 256));
    }
}

#[test]
fn they_match_burn_in_f64() {
    for device in devices() {
        let make = |seed| noisy(seed, [40], &device).cast(DType::F64) / 3.0;
        // Burn rounds its settings to f32.
        assert_matches_burn(make);
        let exact = values(trained(SgdConfig::new().init(), make));
        assert_close(&values(trained(ours(Rule::sgd()).init().unwrap(), make)), &exact, 1e-15);
    }
}

const START: [f64; 3] = [1.0, -2.0, 0.5];
const GRADS: [[f64; 3]; 3] = [[0.5, -1.0, 0.0], [-0.25, 2.0, 0.0], [1.0, 0.125, 0.0]];

#[track_caller]
fn assert_ends_at(config: UpdaterConfig, expected: &[f64]) {
    for device in devices() {
        let mut updater = config.init().unwrap();
        let start = Param::from_tensor(doubles(&START, &device));
        let end = GRADS
            .iter()
            .fold(start, |weight, grad| step(&mut updater, weight, doubles(grad, &device)));
        assert_close(&values(end.val()), expected, 1e-11);
    }
}

/// The figures are those of `torch.optim` with the same settings.
#[test]
fn adadelta_and_adamax_match_pytorch() {
    assert_ends_at(ours(Rule::adadelta()), &[0.99973080785, -2.000061574703, 0.5]);
    let tuned = AdaDeltaRule::new().with_rho(0.5).with_epsilon(0.01);
    assert_ends_at(ours(tuned).with_l2(0.1), &[0.987551348071, -2.001307862972, 0.492804247141]);
    assert_ends_at(ours(Rule::adamax()), &[0.917691931074, -1.974769958721, 0.5]);
    let tuned = AdamaxRule::new().with_beta_1(0.5).with_beta_2(0.8).with_epsilon(0.01);
    assert_ends_at(ours(tuned).with_l2(0.1), &[0.910719851004, -1.982976992893, 0.373401109831]);
}

#[test]
fn decayed_adagrad_is_paddles() {
    let by_hand = |at: usize| {
        let (mut weight, mut square, mut velocity) = (START[at], GRADS[0][at].powi(2), 0.0);
        for grad in GRADS.map(|grad| grad[at]) {
            square = 0.95 * square + 0.05 * grad * grad;
            velocity = 0.5 * velocity - LR * (grad + 0.001 * weight) / (square + 1e-6).sqrt();
            weight += velocity;
        }
        weight
    };
    assert_ends_at(
        ours(DecayedAdaGradRule::new().with_momentum(0.5).with_weight_decay(0.001)),
        &[0, 1, 2].map(by_hand),
    );
}

#[test]
fn l1_stops_at_zero_and_clipping_may_be_lopsided() {
    // Each step shrinks by 0.2.
    assert_ends_at(ours(Rule::sgd()).with_l1(4.0), &[0.3375, -1.45625, 0.0]);
    assert_ends_at(
        ours(Rule::sgd()).with_clip_value(Some(0.75)).with_clip_below(Some(0.0)),
        &[0.9375, -2.04375, 0.5],
    );
}

#[test]
fn a_rule_of_the_users_own_runs_like_a_built_in_one() {
    #[derive(Clone, Copy)]
    struct SignOfBlend(f64);
    impl Formula<1> for SignOfBlend {
        fn apply<V: Value>(self, weight: V, grad: V, [mean]: [V; 1]) -> (V, [V; 1]) {
            (
                weight - mean.clone().blend(0.9, grad.clone()).signed_unit().times(self.0),
                [mean.blend(0.99, grad)],
            )
        }
    }
    for device in devices() {
        let make = |seed| noisy(seed, [100], &device);
        let lion = ours(Rule::custom("lion", |_, rate| SignOfBlend(rate))).init().unwrap();
        assert_close(
            &values(trained(lion, make)),
            &values(trained(LionConfig::new().init(), make)),
            1e-6,
        );
    }
}

#[test]
fn a_steady_gradient_keeps_centred_rmsprop_finite() {
    for device in devices() {
        let mut updater =
            ours(RmsPropRule::new().with_alpha(0.5).with_centered(true)).init().unwrap();
        let grad = noisy(0, [64], &device);
        let end = (0..40).fold(Param::from_tensor(grad.clone()), |weight, _| {
            step(&mut updater, weight, grad.clone())
        });
        assert!(values(end.val()).iter().all(|value| value.is_finite()));
    }
}

#[test]
fn settings_out_of_range_are_refused() {
    let sgd = || ours(Rule::sgd());
    for (config, setting) in [
        (ours(Rule::sgd_with_momentum(1.0)), "momentum"),
        (ours(AdamWRule::new().with_beta_2(f32::NAN)), "beta_2"),
        (ours(AdamaxRule::new().with_epsilon(0.0)), "epsilon"),
        (ours(AdaGradRule::new().with_lr_decay(-1.0)), "lr_decay"),
        (ours(AdaDeltaRule::new().with_rho(1.5)), "rho"),
        (ours(RmsPropRule::new().with_alpha(-0.1)), "alpha"),
        (sgd().with_l2(-1.0), "l2"),
        (sgd().with_clip_norm(Some(0.0)), "clip_norm"),
        (sgd().with_clip_below(Some(1.0)), "clip_below"),
        (sgd().with_average(Some(WeightAverage::ema(1.0))), "decay"),
        (
            sgd().with_average(Some(WeightAverage::Window {
                fraction: 1.0,
                min_steps: 3,
                max_steps: 2,
            })),
            "min_steps",
        ),
    ] {
        assert_refused(config.init(), &[setting]);
    }
    let whole = sgd().with_clip_norm(Some(1.0));
    assert_refused(whole.build(), &["clip_norm", "Updater::learner"]);
    assert_refused(ModuleOptimizer::try_from(whole.init().unwrap()), &["clip_norm"]);
}
