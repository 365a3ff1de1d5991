use burn::train::TrainStep;

use super::*;

/// The average after each step of a weight that SGD takes through the given values.
fn averages(average: WeightAverage, path: impl Iterator<Item = f64>, device: &Device) -> Vec<f64> {
    let mut updater = ours(Rule::sgd()).with_average(Some(average)).init().unwrap();
    let mut weight = Param::from_tensor(Tensor::<1>::zeros([1], device));
    let after_step = |goal| {
        weight = step(&mut updater, weight.clone(), (weight.val() - goal) / LR);
        weights(&updater.averaged(&weight).unwrap())[0]
    };
    path.map(after_step).collect()
}

#[test]
fn each_kind_averages_the_steps_that_it_should() {
    for device in devices() {
        for (average, expected) in [
            (
                WeightAverage::Window { fraction: 1.0, min_steps: 2, max_steps: 2 },
                [1.0, 1.5, 2.0, 3.5, 4.0],
            ),
            (WeightAverage::window(0.5), [1.0, 2.0, 3.0, 3.5, 4.5]),
            (WeightAverage::Mean { skip: 0 }, [1.0, 1.5, 2.0, 2.5, 3.0]),
            (WeightAverage::Mean { skip: 2 }, [1.0, 2.0, 3.0, 3.5, 4.0]),
            (WeightAverage::Ema { decay: 0.5, warm_up: 0 }, [1.0, 1.5, 2.25, 3.125, 4.0625]),
            // It keeps 1/4, 2/5, and then a half.
            (WeightAverage::Ema { decay: 0.5, warm_up: 3 }, [1.0, 1.75, 2.5, 3.25, 4.125]),
        ] {
            assert_close(&averages(average, (1..=5).map(f64::from), &device), &expected, 1e-6);
        }
    }
}

#[test]
fn a_long_mean_survives_its_merges() {
    let path: Vec<_> = (0..2500).map(|step| 100.0 + f64::from(noise(0, step))).collect();
    let found = averages(WeightAverage::Mean { skip: 0 }, path.iter().copied(), &devices()[0]);
    for steps in [1023, 1024, 1025, 2500] {
        assert_close(
            &[found[steps - 1]],
            &[path[..steps].iter().sum::<f64>() / steps as f64],
            2e-6,
        );
    }
}

fn fit(mut model: Net, updater: &mut Updater, steps: std::ops::Range<usize>) -> Net {
    for step in steps {
        let grads =
            model.step(batch(&[3 * step, 3 * step + 1, 3 * step + 2], &model.devices()[0])).grads;
        model = updater.step(LR, model, grads);
    }
    model
}

#[test]
fn the_averaged_model_is_a_copy_with_its_own_batch_norm_statistics() {
    for device in devices() {
        let mut updater =
            ours(Rule::adam()).with_average(Some(WeightAverage::Mean { skip: 0 })).init().unwrap();
        let (mut model, mut path) = (Net::normalized(0, &device), Vec::new());
        assert_eq!(weights(&updater.averaged(&model).unwrap()), weights(&model));
        for step in 0..4 {
            model = fit(model, &mut updater, step..step + 1);
            path.push(weights(&model));
        }
        let averaged = updater.averaged(&model).unwrap();
        assert_close(&weights(&averaged), &column_statistics(&path).0, 1e-6);

        fit(averaged.clone().train(), &mut ours(Rule::sgd()).init().unwrap(), 0..2);
        assert_eq!(weights(&model), path[3]);
        fit(model, &mut updater, 4..6);
        assert_close(&weights(&averaged), &column_statistics(&path).0, 1e-6);
    }
}

#[test]
fn it_resumes_in_a_new_model_during_and_after_its_warm_up() {
    let device = &devices()[0];
    let config =
        ours(Rule::adam()).with_average(Some(WeightAverage::Ema { decay: 0.5, warm_up: 3 }));
    let mut unbroken = config.init().unwrap();
    let model = fit(Net::normalized(0, device), &mut unbroken, 0..8);
    for stop in [1, 2, 6] {
        let mut first = config.init().unwrap();
        let record = fit(Net::normalized(0, device), &mut first, 0..stop).valid().into_record();
        let mut second = config.init().unwrap().load_record(through_bytes(&first));
        let resumed = fit(Net::normalized(1, device).load_record(record), &mut second, stop..8);
        assert_eq!(
            weights(&second.averaged(&resumed).unwrap()),
            weights(&unbroken.averaged(&model).unwrap())
        );
    }
}

#[test]
fn steps_without_a_gradient_count_in_the_average() {
    for device in devices() {
        let mut updater =
            ours(Rule::sgd()).with_average(Some(WeightAverage::Mean { skip: 1 })).init().unwrap();
        let mut weight = Param::from_tensor(Tensor::<1>::ones([1], &device));
        // After the first step, it is 1 twice, and then 6 three times.
        for number in 0..6 {
            weight = match number {
                3 => step(&mut updater, weight, Tensor::full([1], -5.0 / LR, &device)),
                _ => updater.step(LR, weight, GradientsParams::new()),
            };
        }
        assert_close(&weights(&updater.averaged(&weight).unwrap()), &[4.0], 1e-6);
    }
}

#[test]
fn a_kept_copy_of_a_learners_model_keeps_its_average() {
    let device = &devices()[0];
    let updater = ours(Rule::sgd()).with_average(Some(WeightAverage::ema(0.9))).init().unwrap();
    let (mut learner, mut kept) = (updater.learner(Net::new(0, device), LR), Vec::new());
    for id in 0..3 {
        learner.lr_step();
        learner.optimizer_step(learner.train_step(batch(&[id], device)).grads);
        kept.push((weights(&learner.model().averaged()), learner.model()));
    }
    assert!(
        kept.iter().all(|(then, model)| !then.is_empty() && *then == weights(&model.averaged()))
    );
}
