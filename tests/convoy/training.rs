use std::{
    fs,
    sync::{Arc, Mutex},
};

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderBuilder},
        dataset::InMemDataset,
    },
    nn::BatchNormConfig,
    optim::{AdamWConfig, SgdConfig, lr_scheduler::exponential::ExponentialLrSchedulerConfig},
    prelude::*,
    train::{
        Interrupter, Learner, MetricEarlyStoppingStrategy, StoppingCondition, TrainStep,
        metric::{
            LossMetric,
            store::{Aggregate, Direction, Split},
        },
    },
};
use burn_convoy::{
    data::{BlockRandomizerConfig, DataError},
    optim::{Rule, Updater, UpdaterConfig},
    train::{LocalSgdConfig, Period, TrainError, Trained},
    weights_hash,
};
use tempfile::tempdir;

use crate::{data::Scripted, support::*};

const LR: f64 = 0.02;

pub fn updater(rule: Rule) -> Updater {
    UpdaterConfig::new(rule).init().unwrap()
}

pub fn local_sgd(workers: usize, sync_every: usize) -> LocalSgdConfig {
    LocalSgdConfig::new().with_workers(workers).with_period(Period::Steps(sync_every))
}

pub fn train(
    config: LocalSgdConfig,
    model: Net,
    rule: Rule,
    loader: Arc<dyn DataLoader<Batch>>,
    epochs: usize,
) -> Result<Trained<Net>, TrainError> {
    let folder = tempdir().unwrap();
    config.launch(training(&folder, loader, epochs), model, updater(rule), LR)
}

/// Stock Burn on one thread, with plain SGD.
pub fn large_batch_sgd(mut model: Net, loader: &dyn DataLoader<Batch>, epochs: usize) -> Net {
    let loader = loader.to_device(&model.devices()[0]);
    let mut optimizer = SgdConfig::new().init();
    for batch in (0..epochs).flat_map(|_| loader.iter()) {
        let grads = model.step(batch.unwrap()).grads;
        model = optimizer.step(LR, model, grads);
    }
    model
}

#[test]
fn averaging_every_step_with_plain_sgd_is_large_batch_sgd() {
    for device in devices() {
        // Last steps that are even, uneven, and empty for some workers; and fewer records than workers.
        for (workers, records) in [(2, 48), (3, 52), (5, 42), (4, 3)] {
            let model = Net::new(0, &device);
            let trained =
                train(local_sgd(workers, 1), model, Rule::sgd(), loader(records, 4), 2).unwrap();
            let expected = large_batch_sgd(Net::new(0, &device), &*loader(records, 4 * workers), 2);
            assert_close(&weights(&trained.model), &weights(&expected), 1e-5);
            assert_eq!(trained.samples_seen, 2 * records as u64);
        }
    }
}

#[test]
fn rounds_match_separate_burn_runs_averaged_by_hand() {
    // The shares hold 13 and 12 records, so the rounds have 8 + 8 and 5 + 4.
    const RECORDS: usize = 25;
    for device in devices() {
        let shares =
            [0, 1].map(|worker| loader(RECORDS, 2).share(worker, 2).unwrap().to_device(&device));
        let mut epochs = shares.each_ref().map(|share| share.iter());
        let mut optimizers = [(); 2].map(|()| AdamWConfig::new().init());
        let mut expected = Net::normalized(0, &device);
        for shares in [[0.5, 0.5], [5.0 / 9.0, 4.0 / 9.0]] {
            let ends = [0, 1].map(|worker| {
                let model = epochs[worker].by_ref().take(4).fold(
                    expected.valid().train(),
                    |model, batch| {
                        let grads = model.step(batch.unwrap()).grads;
                        optimizers[worker].step(LR, model, grads)
                    },
                );
                weights(&model)
            });
            let mean = ends[0]
                .iter()
                .zip(&ends[1])
                .map(|(first, second)| shares[0] * first + shares[1] * second);
            expected = with_weights(expected, mean);
        }
        let trained = train(
            local_sgd(2, 4),
            Net::normalized(0, &device),
            Rule::adamw(),
            loader(RECORDS, 2),
            1,
        );
        assert_close(&weights(&trained.unwrap().model), &weights(&expected), 1e-4);
    }
}

#[test]
fn replicas_share_no_batch_norm_state() {
    for device in devices() {
        // From zero, three updates with momentum 1/2 weigh a worker's own batches 1/8, 1/4 and 1/2.
        let norm = BatchNormConfig::new(INPUTS).with_momentum(0.5).init(&device);
        let model = Net { norm: Some(norm), ..Net::new(0, &device) };
        let before = weights(&model);
        let stock = DataLoaderBuilder::new(Regression(|_: &[usize]| ())).batch_size(4);
        let loader = stock.build(InMemDataset::new((0..24).collect()));
        let trained = train(local_sgd(2, 100), model.clone(), Rule::sgd(), loader, 1).unwrap();

        let mut expected = (vec![0.0; INPUTS], vec![0.125; INPUTS]);
        for (batch, weight) in [0.125, 0.25, 0.5].repeat(2).into_iter().enumerate() {
            let (mean, variance) = input_statistics(4 * batch..4 * batch + 4);
            for channel in 0..INPUTS {
                expected.0[channel] += weight * mean[channel] / 2.0;
                expected.1[channel] += weight * variance[channel] / 2.0;
            }
        }
        assert_statistics(&trained.model.norm.unwrap(), &expected);
        assert_eq!(weights(&model), before, "the caller's copy must not change");
    }
}

#[test]
fn the_seed_and_the_number_of_workers_decide_every_bit() {
    for device in devices() {
        let hash = |seed, workers| {
            let model = Net::normalized(seed, &device);
            weights_hash(
                &train(local_sgd(workers, 3), model, Rule::adamw(), loader(100, 4), 2)
                    .unwrap()
                    .model,
            )
        };
        assert_eq!(hash(0, 3), hash(0, 3));
        assert_ne!(hash(0, 3), hash(0, 2));
        assert_ne!(hash(0, 3), hash(1, 3));
    }
}

#[test]
fn each_epoch_trains_on_each_record_once() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let loader = watched_loader(50, 4, move |ids| log.lock().unwrap().extend_from_slice(ids));
    train(local_sgd(3, 2), Net::new(0, &devices()[0]), Rule::sgd(), loader.clone(), 2).unwrap();

    let mut seen = seen.lock().unwrap();
    seen.chunks_mut(50).for_each(<[_]>::sort);
    assert_eq!(*seen, (0..50).chain(0..50).collect::<Vec<_>>());
    assert_eq!(loader.epoch(), 2);
}

#[test]
fn one_worker_is_burns_learner_with_accumulation_and_a_schedule() {
    for device in devices() {
        let folder = tempdir().unwrap();
        let setup = || training(&folder, loader(30, 4), 2).grads_accumulation(3);
        let schedule = || ExponentialLrSchedulerConfig::new(LR, 0.8).init().unwrap();
        let model = || Net::normalized(0, &device);
        let expected =
            setup().launch(Learner::new(model(), AdamWConfig::new().init(), schedule())).model;
        let trained = local_sgd(1, 2)
            .launch(setup(), model(), AdamWConfig::new().init(), schedule())
            .unwrap();
        assert_close(&weights(&trained.model), &weights(&expected), 1e-6);
    }
}

#[test]
fn a_worker_without_a_last_batch_keeps_to_the_schedule() {
    let device = &devices()[0];
    let folder = tempdir().unwrap();
    let schedule = || ExponentialLrSchedulerConfig::new(LR, 0.8).init().unwrap();
    let learner = Learner::new(Net::new(0, device), SgdConfig::new().init(), schedule());
    let expected = training(&folder, loader(9, 4), 3).launch(learner).model;
    let setup = training(&folder, loader(9, 2), 3);
    let trained = local_sgd(2, 1)
        .launch(setup, Net::new(0, device), updater(Rule::sgd()), schedule())
        .unwrap();
    assert_close(&weights(&trained.model), &weights(&expected), 1e-5);
}

#[test]
fn frozen_layers_do_not_move_by_a_bit() {
    for device in devices() {
        let warmed =
            train(local_sgd(1, 1), Net::normalized(0, &device), Rule::sgd(), loader(20, 4), 1);
        let mut model = warmed.unwrap().model.train();
        (model.norm, model.hidden) = (model.norm.freeze(), model.hidden.freeze());
        let trained =
            train(local_sgd(7, 1), model.clone(), Rule::adamw(), loader(100, 3), 1).unwrap().model;
        assert_eq!(weights(&trained.norm), weights(&model.norm));
        assert_eq!(weights(&trained.hidden), weights(&model.hidden));
        assert_ne!(weights(&trained.output), weights(&model.output));
    }
}

#[test]
fn inference_mode_and_gradient_checkpointing_train_alike() {
    for device in devices() {
        let hash = |model| {
            weights_hash(
                &train(local_sgd(2, 2), model, Rule::adamw(), loader(40, 4), 1).unwrap().model,
            )
        };
        let expected = hash(Net::normalized(0, &device));
        assert_eq!(hash(Net::normalized(0, &device).valid()), expected);
        assert_eq!(hash(Net::normalized(0, &device.gradient_checkpointing())), expected);
    }
}

#[test]
fn burns_threaded_loader_works_even_with_empty_shares() {
    for records in [2, 41] {
        let stock = DataLoaderBuilder::new(Regression(|_: &[usize]| ()))
            .batch_size(4)
            .shuffle(1)
            .num_workers(2);
        let loader = stock.build(InMemDataset::new((0..records).collect()));
        let trained =
            train(local_sgd(3, 2), Net::new(0, &devices()[0]), Rule::sgd(), loader, 2).unwrap();
        assert_eq!(trained.samples_seen, 2 * records as u64);
    }
}

#[test]
fn a_panic_in_burns_threaded_loader_is_not_a_short_epoch() {
    let batcher = Regression(|ids: &[usize]| assert!(!ids.contains(&9)));
    let stock = DataLoaderBuilder::new(batcher).batch_size(4).num_workers(2);
    let loader = stock.build(InMemDataset::new((0..40).collect()));
    let result = train(local_sgd(2, 2), Net::new(0, &devices()[0]), Rule::sgd(), loader, 1);
    assert_refused(result, &["the loader ended after"]);
}

pub fn stop_when_loss_stalls() -> MetricEarlyStoppingStrategy {
    let stalled = StoppingCondition::NoImprovementSince { n_epochs: 2 };
    MetricEarlyStoppingStrategy::new(
        &LossMetric::new(),
        Aggregate::Mean,
        Direction::Lowest,
        Split::Train,
        stalled,
    )
}

#[test]
fn burns_metrics_see_every_batch_and_can_stop_the_run() {
    let folder = tempdir().unwrap();
    // With no learning and one batch for all data, the loss never improves on the first epoch's.
    let stock = DataLoaderBuilder::new(Regression(|_: &[usize]| ())).batch_size(4);
    let setup = training(&folder, stock.build(InMemDataset::new((0..8).collect())), 50)
        .metrics((LossMetric::new(),))
        .early_stopping(stop_when_loss_stalls());
    let trained = local_sgd(2, 1)
        .launch(setup, Net::new(0, &devices()[0]), updater(Rule::sgd()), 0.0)
        .unwrap();
    assert_eq!(trained.samples_seen, 3 * 8);

    // A line for each batch, and one for the epoch.
    let lines = |log| fs::read_to_string(folder.path().join(log)).unwrap().lines().count();
    assert_eq!((lines("train/epoch-1/Loss.log"), lines("valid/epoch-1/Loss.log")), (2 + 1, 6 + 1));
}

#[test]
fn burns_checkpoints_resume_the_optimizer_schedule_and_order() {
    let device = &devices()[0];
    let folder = tempdir().unwrap();
    let run = |setup: burn::train::SupervisedTraining<Net>, seed| {
        let schedule = ExponentialLrSchedulerConfig::new(LR, 0.9).init().unwrap();
        let setup = setup.metrics((LossMetric::new(),)).with_default_checkpointers();
        local_sgd(1, 2)
            .launch(setup, Net::normalized(seed, device), updater(Rule::adamw()), schedule)
            .unwrap()
    };
    let unbroken = run(training(&folder, loader(30, 4), 3), 0);
    let resumed = run(training(&folder, loader(30, 4), 3).checkpoint(2), 1);
    assert_eq!(resumed.samples_seen, 30);
    assert_eq!(weights(&resumed.model), weights(&unbroken.model));
}

#[test]
fn an_interrupt_ends_the_run_with_a_model() {
    let (folder, interrupter) = (tempdir().unwrap(), Interrupter::new());
    let button = interrupter.clone();
    let loader = watched_loader(4000, 4, move |_| button.stop(Some("enough")));
    let setup = training(&folder, loader, 5).with_interrupter(interrupter);
    let trained = local_sgd(2, 100)
        .launch(setup, Net::new(0, &devices()[0]), updater(Rule::sgd()), LR)
        .unwrap();
    assert_eq!(
        (trained.samples_seen, trained.interrupted.unwrap().reason.unwrap()),
        (8, "enough".into())
    );
}

#[test]
fn a_panic_in_one_worker_ends_all_with_its_message() {
    let loader = watched_loader(400, 4, |ids| assert!(!ids.contains(&123), "record 123 is cursed"));
    let result = train(local_sgd(3, 2), Net::new(0, &devices()[0]), Rule::sgd(), loader, 1000);
    assert_refused(result, &["panicked", "record 123 is cursed"]);
}

#[test]
fn a_read_error_ends_the_run_with_its_cause() {
    let unreadable =
        Scripted { records: 100, read: |_| Err(DataError::Source("disk on fire".into())) };
    let randomizer = BlockRandomizerConfig::new(0).init(unreadable).unwrap();
    let loader = randomizer.loader(Regression(|_: &[usize]| ()), 4).unwrap();
    assert_refused(
        train(local_sgd(2, 2), Net::new(0, &devices()[0]), Rule::sgd(), loader, 1),
        &["disk on fire"],
    );
}

#[test]
fn workers_divide_the_cores() {
    let cores =
        std::thread::available_parallelism().unwrap().get().min(rayon::current_num_threads());
    for workers in [1, 2, 3] {
        let expected = (cores / workers).max(1);
        let loader =
            watched_loader(12, 4, move |_| assert_eq!(rayon::current_num_threads(), expected));
        train(local_sgd(workers, 2), Net::new(0, &devices()[0]), Rule::sgd(), loader, 1).unwrap();
    }
}

#[test]
fn settings_out_of_range_are_refused() {
    let launch = |config| train(config, Net::new(0, &devices()[0]), Rule::sgd(), loader(8, 4), 1);
    assert_refused(launch(local_sgd(0, 1)), &["not 0"]);
    assert_refused(launch(local_sgd(100_000, 1)), &["1024"]);
    assert_refused(launch(local_sgd(1, 0)), &["period"]);
}
