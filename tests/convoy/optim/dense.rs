use burn::{
    module::ParamGroup,
    optim::{
        AdamWConfig, ModuleOptimizer, SgdConfig,
        lr_scheduler::module_lr_scheduler::ModuleLrScheduler,
    },
    train::{Learner, TrainStep},
};

use super::*;

fn everything(rule: Rule) -> UpdaterConfig {
    let average = WeightAverage::Window { fraction: 1.0, min_steps: 2, max_steps: 2 };
    ours(rule)
        .with_clip_norm(Some(0.5))
        .with_clip_value(Some(0.05))
        .with_l1(0.01)
        .with_l2(0.01)
        .with_average(Some(average))
}

#[test]
fn under_a_learner_it_gives_the_bits_of_a_hand_written_loop() {
    for device in devices() {
        for config in
            all_rules().into_iter().flat_map(|rule| [ours(rule.clone()), everything(rule)])
        {
            let mut updater = config.init().unwrap();
            let mut learner = updater.clone().learner(Net::normalized(0, &device), LR);
            let mut model = Net::normalized(0, &device);
            let kept = (model.hidden.clone(), weights(&model.hidden));
            for ids in [[0, 1], [2, 3], [4, 5]] {
                let grads = model.step(batch(&ids, &device)).grads;
                model = updater.step(LR, model, grads);
                learner.lr_step();
                learner.optimizer_step(learner.train_step(batch(&ids, &device)).grads);
            }
            assert_eq!(weights(&learner.model()), weights(&model));
            assert_eq!(
                learner.model().averaged().as_ref().map(weights),
                updater.averaged(&model).as_ref().map(weights)
            );
            assert_eq!(weights(&kept.0), kept.1, "a clone must not train along");
        }
    }
}

#[test]
fn a_record_or_a_clone_continues_bit_for_bit() {
    for device in devices() {
        for config in all_rules().into_iter().map(everything) {
            let grad = |seed| noisy(seed, [4, 5], &device);
            let mut original = config.init().unwrap();
            let weight = (1..=3).fold(Param::from_tensor(grad(0)), |weight, seed| {
                step(&mut original, weight, grad(seed))
            });
            let restored = config.init().unwrap().load_record(through_bytes(&original));
            let results = [original.clone(), restored, original].map(|mut updater| {
                let weight = step(&mut updater, weight.clone(), grad(4));
                (weights(&weight), weights(&updater.averaged(&weight).unwrap()))
            });
            assert!(results[0] == results[2] && results[1] == results[2]);
        }
    }
}

#[test]
fn clipping_by_norm_spans_all_parameters() {
    for device in devices() {
        // The gradients' norm is 500.
        for (limit, scale) in [(50.0, 0.1), (501.0, 1.0)] {
            let model =
                [10_000, 160_000].map(|len| Param::from_tensor(Tensor::<1>::zeros([len], &device)));
            let mut grads = GradientsParams::new();
            for (param, value) in model.iter().zip([3.0, -1.0]) {
                grads.register(param.id, param.val().inner() + value);
            }
            let model = ours(Rule::sgd())
                .with_clip_norm(Some(limit))
                .init()
                .unwrap()
                .step(1.0, model, grads);
            assert_close(
                &weights(&model),
                &[vec![-3.0 * scale; 10_000], vec![scale; 160_000]].concat(),
                1e-6,
            );
        }
    }
}

#[test]
fn groups_have_their_own_rate_momentum_and_decay() {
    let device = &devices()[0];
    let group = || ParamGroup::from_predicate("hidden");
    let end = |optimizer: ModuleOptimizer| {
        let mut learner = Learner::new(
            Net::new(0, device),
            optimizer,
            ModuleLrScheduler::new(LR).with_group(group(), 0.2),
        );
        for ids in [[0, 1], [2, 3]] {
            learner.lr_step();
            learner.optimizer_step(learner.train_step(batch(&ids, device)).grads);
        }
        weights(&learner.model())
    };
    let momentum = Some(MomentumConfig::new());
    let special = ours(SgdRule::new().with_momentum(momentum.clone())).with_l2(0.1);
    let updater = ours(Rule::adamw()).init().unwrap().with_group(group(), &special).unwrap();
    let special = SgdConfig::new()
        .with_momentum(momentum)
        .with_weight_decay(Some(burn::optim::decay::WeightDecayConfig::new(0.1)));
    let expected = end(AdamWConfig::new().init().with_group(group(), special.build(), None));
    assert_close(&end(updater.try_into().unwrap()), &expected, 1e-5);
}

#[test]
fn a_model_may_span_devices() {
    let run = |devices: Vec<Device>| {
        let model: Vec<_> =
            devices.iter().map(|device| Param::from_tensor(noisy(0, [70], device))).collect();
        let mut grads = GradientsParams::new();
        model.iter().for_each(|param| grads.register(param.id, param.val().inner().sin()));
        let mut updater = everything(Rule::adam()).init().unwrap();
        let model = updater.step(LR, model, grads);
        assert!(model.iter().map(|param| param.device()).eq(devices));
        weights(&updater.averaged(&model).unwrap())
    };
    assert_close(&run(devices()), &run(vec![devices()[0].clone(); devices().len()]), 1e-6);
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
        let mut optimizer = everything(Rule::adamw()).init().unwrap();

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
                values(trained(everything(Rule::adamw()).init().unwrap(), |seed| {
                    noisy(seed, [150_001], &device)
                }))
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
        let half = trained(ours(Rule::adamw()).init().unwrap(), |seed| make(seed).cast(DType::F16));
        assert_eq!(half.dtype(), DType::F16);
        assert_close(&values(half), &values(trained(AdamWConfig::new().init(), make)), 5e-3);
    }

    #[test]
    fn ten_thousand_updates_below_the_rounding_of_16_bits_add_up() {
        for dtype in [DType::F16, DType::BF16] {
            let ones = Tensor::<1>::ones([3], (&Device::flex().autodiff(), dtype));
            let config = ours(Rule::sgd()).with_average(Some(WeightAverage::Mean { skip: 0 }));
            let (mut updater, mut weight) =
                (config.init().unwrap(), Param::from_tensor(ones.clone()));
            for count in 0..10_000 {
                weight = step(&mut updater, weight, ones.clone() / 1024.0);
                if count % 1000 == 0 {
                    updater = config.init().unwrap().load_record(through_bytes(&updater));
                }
            }
            let moved = 10_000.0 * LR / 1024.0;
            assert_close(&weights(&weight), &[1.0 - moved; 3], 3e-3);
            assert_close(
                &weights(&updater.averaged(&weight).unwrap()),
                &[1.0 - moved / 2.0; 3],
                3e-3,
            );
        }
    }

    #[test]
    fn an_empty_parameter_stays_empty() {
        let empty = trained(ours(Rule::adamw()).init().unwrap(), |_| {
            Tensor::<2>::zeros([0, 3], &Device::flex().autodiff())
        });
        assert_eq!(empty.dims(), [0, 3]);
    }
}
