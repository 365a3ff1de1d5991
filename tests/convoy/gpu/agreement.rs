//! A GPU gives the results of Flex, and takes over its runs.

use std::sync::Mutex;

use burn::{
    module::Param,
    nn::conv::Conv2dConfig,
    optim::{AdamConfig, GradientsAccumulator, GradientsParams, OptimizerRecord},
    tensor::DType,
};
use burn_convoy::{
    optim::{IdleRows, Rule, SparseEmbedding, UpdaterConfig, WeightAverage},
    train::{CheckpointConfig, Every, LocalSgdConfig, Period, SyncMethod},
};
use tempfile::tempdir;

use super::*;
use crate::{
    checkpoint::rewind,
    optim::{
        all_rules,
        sparse::{Scorer, fit, outcome},
    },
    training::{local_sgd, updater},
    transports::on_every_transport,
};

#[test]
fn every_rule_gives_the_weights_and_averages_of_flex() {
    let window = WeightAverage::Window { fraction: 0.5, min_steps: 1, max_steps: 2 };
    for rule in all_rules() {
        let config = UpdaterConfig::new(rule).with_l1(0.1).with_l2(0.1).with_decoupled_decay(0.1);
        let config =
            config.with_clip_norm(Some(3.0)).with_clip_value(Some(0.3)).with_average(Some(window));
        let [found, expected] = [gpu(), cpu()].map(|device| {
            let mut model =
                [[3, 7], [40, 16]].map(|shape| Param::from_tensor(noisy(0, shape, &device)));
            let mut updater = config.init().unwrap();
            for step in 1..5 {
                let mut grads = GradientsParams::new();
                model.iter().for_each(|param| {
                    grads.register(param.id, noisy(step, param.dims(), &device).inner())
                });
                model = updater.step(0.05, model, grads);
            }
            outcome(&model, &updater)
        });
        assert_close(&found, &expected, 2e-5);
    }
}

#[test]
fn updates_below_the_rounding_of_16_bits_add_up() {
    for dtype in [DType::F16, DType::BF16].into_iter().filter(|&dtype| gpu().supports_dtype(dtype))
    {
        let ones = Tensor::<1>::ones([4], (&gpu(), dtype));
        let (mut updater, mut weight) =
            (UpdaterConfig::new(Rule::sgd()).init().unwrap(), Param::from_tensor(ones.clone()));
        for _ in 0..128 {
            let mut grads = GradientsParams::new();
            grads.register(weight.id, ones.clone().inner());
            weight = updater.step(1.0 / 8192.0, weight, grads);
        }
        assert_eq!(weights(&weight), [1.0 - 1.0 / 64.0; 4]);
    }
}

#[test]
fn records_keep_the_values_of_the_step_that_they_were_taken_at() {
    let config = UpdaterConfig::new(Rule::adamw());
    let mut updater = config.init().unwrap();
    let model = fit(Scorer::<burn::nn::Embedding>::new(DType::F32, &gpu()), &mut updater, 0..2);
    let (weights_record, state): (_, OptimizerRecord) =
        (model.clone().into_record(), updater.to_record());
    let model = fit(model, &mut updater, 2..4);
    let again = fit(
        model.clone().load_record(weights_record),
        &mut config.init().unwrap().load_record(state),
        2..4,
    );
    assert_eq!(weights(&again), weights(&model));
}

#[test]
fn sparse_tables_are_caught_up_as_on_flex_and_move_between_the_two() {
    let (adam, average) = (|| UpdaterConfig::new(Rule::adamw()), Some(WeightAverage::ema(0.9)));
    for config in [
        adam().with_idle_rows(IdleRows::Lazy).with_clip_norm(Some(0.5)),
        adam().with_average(average),
        adam().with_l2(0.1),
        UpdaterConfig::new(Rule::sgd_with_momentum(0.8)).with_l2(0.1).with_average(average),
        UpdaterConfig::new(Rule::adagrad()).with_l1(0.5),
    ] {
        let [found, expected] = [[gpu(), cpu(), gpu()], [cpu(), cpu(), cpu()]].map(|devices| {
            let mut updater = config.init().unwrap();
            let mut model = Scorer::<SparseEmbedding>::new(DType::F32, &devices[0]);
            for (device, steps) in devices.iter().zip([0..12, 12..60, 60..70]) {
                model = fit(model.fork(device), &mut updater, steps);
            }
            outcome(&model, &updater)
        });
        assert_close(&found, &expected, 1e-4);
    }
}

fn adam() -> burn_convoy::optim::Updater {
    UpdaterConfig::new(Rule::adamw()).with_average(Some(WeightAverage::ema(0.9))).init().unwrap()
}

#[test]
fn every_sync_method_gives_the_weights_of_flex_even_with_workers_on_both() {
    on_every_transport(2, |threads| {
        for method in [
            SyncMethod::Average,
            SyncMethod::diloco(),
            SyncMethod::elastic(),
            SyncMethod::AllReduce,
        ] {
            let config = LocalSgdConfig::new()
                .with_workers(threads)
                .with_method(method)
                .with_period(Period::Steps(2));
            let [expected, on_gpu, on_both] =
                [vec![cpu()], vec![gpu()], vec![cpu(), gpu()]].map(|devices| {
                    let folder = tempdir().unwrap();
                    let (setup, model) =
                        (training(&folder, loader(22, 4), 1), Net::normalized(0, &devices[0]));
                    weights(
                        &config
                            .init()
                            .on(devices)
                            .launch(setup, model, adam(), 0.02)
                            .unwrap()
                            .model,
                    )
                });
            assert_close(&on_gpu, &expected, 1e-4);
            assert_close(&on_both, &expected, 1e-4);
        }
    });
}

#[test]
fn a_checkpoint_of_one_backend_resumes_on_the_other() {
    let config = LocalSgdConfig::new()
        .with_workers(2)
        .with_method(SyncMethod::diloco())
        .with_period(Period::Steps(2));
    for [first, second] in [[cpu(), gpu()], [gpu(), cpu()]] {
        let folder = tempdir().unwrap();
        let launch = |device: &Device| {
            let checkpoints = CheckpointConfig::new(folder.path().into())
                .with_every(Every::steps(3))
                .with_keep(9);
            let (setup, model) = (training(&folder, loader(48, 4), 1), Net::normalized(0, device));
            config.init().checkpointing(checkpoints).launch(setup, model, adam(), 0.02).unwrap()
        };
        let whole = launch(&first);
        rewind(folder.path(), 3);
        let resumed = launch(&second);
        assert_eq!((resumed.resumed.step, resumed.model.devices()), (3, vec![second]));
        assert_close(&weights(&resumed.model), &weights(&whole.model), 1e-4);
        assert_close(
            &weights(&resumed.averaged.unwrap()),
            &weights(&whole.averaged.unwrap()),
            1e-4,
        );
    }
}

#[test]
fn what_one_thread_writes_in_place_the_next_one_reads() {
    let device = gpu().inner();
    // Each thread gets the only handle to memory that the first has allocated.
    let relay = Mutex::new(Some(Tensor::<1>::from_data([1.0; 8], &device)));
    let pass_on = || {
        let mut held = relay.lock().unwrap();
        *held = held.take().map(|values| values * 2.0 + 1.0);
    };
    local_sgd(2, 1)
        .run(Net::new(0, &cpu()), updater(Rule::sgd()), |_, _| {
            pass_on();
            Ok(())
        })
        .unwrap();
    pass_on();
    let values = relay.into_inner().unwrap().unwrap().into_data();
    assert_close(&values.iter().collect::<Vec<f64>>(), &[15.0; 8], 0.0);
}

#[test]
fn burns_optimizers_train_a_convolution_with_one_filter() {
    let trained = |device: Device| {
        let start = (0..).map(|index| 0.4 * f64::from(noise(9, index)));
        let conv = with_weights(Conv2dConfig::new([3, 1], [4, 4]).init(&device), start);
        let step = local_sgd(1, 1).run(conv, AdamConfig::new().init(), |conv, optimizer| {
            let mut sum = GradientsAccumulator::new();
            for batch in 0..3 {
                let pixels = (0..150).map(|index| noise(batch, index)).collect();
                let images = Tensor::from_data(TensorData::new(pixels, [2, 3, 5, 5]), &device);
                let grads = conv.forward(images).square().mean().backward();
                // As a metric or a split layer does, which decides what Burn fuses.
                device.sync()?;
                sum.accumulate(&conv, GradientsParams::from_grads(grads, &conv));
            }
            device.sync()?;
            Ok(weights(&optimizer.step(0.05, conv, sum.grads(), 6)?))
        });
        step.unwrap().remove(0)
    };
    assert_close(&trained(gpu()), &trained(cpu()), 1e-4);
}
