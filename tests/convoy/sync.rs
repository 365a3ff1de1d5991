//! The sync methods, on every transport.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use burn::{
    data::dataloader::DataLoader,
    module::Param,
    nn::Embedding,
    optim::{AdamConfig, GradientsParams, SgdConfig},
    prelude::*,
    tensor::DType,
    train::{SupervisedTraining, TrainStep, metric::LossMetric},
};
use burn_convoy::{Process, data::BlockRandomizerConfig, optim::*, train::*, weights_hash};
use tempfile::tempdir;

use crate::{
    optim::sparse::{Scorer, Table, skewed},
    support::*,
    training::*,
    transports::*,
};

pub fn all_methods() -> [SyncMethod; 5] {
    [
        SyncMethod::Average,
        SyncMethod::block_momentum(),
        SyncMethod::diloco(),
        SyncMethod::elastic(),
        SyncMethod::AllReduce,
    ]
}

/// A single weight, from 0. Each worker takes the steps that `moves` gives it, as distance and samples.
/// Gives this process's last worker, with its weight after each step and at the end of the epoch.
fn walk(
    config: LocalSgdConfig,
    moves: impl Fn(usize) -> Vec<(f64, usize)> + Sync,
) -> (usize, Vec<f64>) {
    let device = &devices()[0];
    let start = Param::from_tensor(Tensor::<1>::zeros([1], (device, DType::F64)));
    let paths = config.run(start, SgdConfig::new().init(), |mut weight, optimizer| {
        let mut path = Vec::new();
        for (distance, samples) in moves(optimizer.worker()) {
            let mut grads = GradientsParams::new();
            grads.register(weight.id, weight.val().inner().full_like(-distance));
            weight = optimizer.step(1.0, weight, grads, samples)?;
            path.extend(weights(&weight));
        }
        path.extend(weights(&optimizer.finish_epoch(weight, || 1.0)?));
        Ok((optimizer.worker(), path))
    });
    paths.unwrap().pop().unwrap()
}

#[test]
fn outer_optimizers_take_the_steps_of_their_papers() {
    let block = |form| {
        SyncMethod::BlockMomentum(
            BlockMomentumConfig::new().with_momentum(Some(0.5)).with_form(form),
        )
    };
    on_every_transport(2, |threads| {
        for (method, expected) in [
            (SyncMethod::Average, [-1.0, -2.0]),
            (block(MomentumForm::Classical), [-1.0, -2.5]),
            (block(MomentumForm::Cntk), [-1.5, -3.75]),
            (block(MomentumForm::Nesterov), [-1.5, -3.25]),
            (SyncMethod::DiLoCo { rate: 1.0, momentum: 0.0 }, [-1.0, -2.0]),
            (SyncMethod::DiLoCo { rate: 0.7, momentum: 0.9 }, [-1.33, -3.227]),
            (
                SyncMethod::Outer {
                    rule: AdamaxRule::new().with_epsilon(1e-14).into(),
                    rate: 0.25,
                },
                [-0.25, -0.5],
            ),
        ] {
            // The weighted mean of the moves is -1. The closing round is empty, and changes nothing.
            let (_, path) = walk(local_sgd(threads, 1).with_method(method), |worker| {
                vec![[(-4.0, 1), (0.0, 3)][worker]; 2]
            });
            assert_close(&path, &[expected[0], expected[1], expected[1]], 1e-12);
        }
        // The velocity is 4. A quarter of a round at that pace takes a quarter of the next step, 6.
        let config = local_sgd(threads, 4).with_method(block(MomentumForm::Classical));
        assert_close(
            &walk(config, |_| vec![(1.0, 1); 5]).1,
            &[1.0, 2.0, 3.0, 4.0, 5.0, 5.5],
            1e-12,
        );
        // Two steps on the mean gradient come first, and momentum starts after them.
        let config =
            local_sgd(threads, 1).with_method(block(MomentumForm::Classical)).with_warm_up_steps(2);
        assert_close(
            &walk(config, |worker| vec![(2.0 * worker as f64, 1); 4]).1,
            &[1.0, 2.0, 3.0, 4.5, 4.5],
            1e-12,
        );
    });
}

#[test]
fn elastic_replicas_are_pulled_and_end_at_the_centre() {
    on_every_transport(2, |threads| {
        let config = local_sgd(threads, 1).with_method(SyncMethod::Elastic { pull: 0.5 });
        let (worker, path) = walk(config, |worker| vec![([4.0, 8.0][worker], 1); 2]);
        // The centre goes to 3, and then halfway to the mean of 7 and 14.
        assert_close(&path, &[[3.0, 6.0, 6.75], [6.0, 11.25, 6.75]][worker], 1e-12);
    });
}

#[test]
fn workers_with_little_or_no_data_keep_the_others_syncing() {
    on_every_transport(5, |threads| {
        let config = local_sgd(threads, 1).with_period(Period::Samples(100));
        let moves = |worker| match worker {
            0 => vec![(1.0, 50); 5],
            1 => vec![(3.0, 100); 4],
            _ => Vec::new(),
        };
        // The rounds have 100 + 100, 100 + 100, 50 + 100 and 0 + 100 samples.
        assert_close(
            &[*walk(config, moves).1.last().unwrap()],
            &[2.5 + 2.5 + 7.0 / 3.0 + 3.0],
            1e-12,
        );
    });
}

#[test]
fn all_reduce_and_averaging_every_step_are_one_worker_on_all_batches() {
    on_every_transport(4, |threads| {
        for device in devices() {
            // Last steps that are uneven, and empty for some workers.
            for records in [3, 38] {
                let expected = large_batch_sgd(Net::new(0, &device), &*loader(records, 4 * 3), 2);
                let trained = train(
                    local_sgd(threads, 1),
                    Net::new(0, &device),
                    Rule::sgd(),
                    loader(records, 3),
                    2,
                )
                .unwrap();
                assert_close(&weights(&trained.model), &weights(&expected), 1e-5);

                let run = |config: LocalSgdConfig, batch_size| {
                    let model = Net::new(0, &device);
                    config.with_method(SyncMethod::AllReduce).launch(
                        training(tempdir().unwrap(), loader(records, batch_size), 2),
                        model,
                        AdamConfig::new().init(),
                        0.01,
                    )
                };
                let (mut expected, mut adam) = (Net::new(0, &device), AdamConfig::new().init());
                let whole = loader(records, 4 * 3).to_device(&device);
                for batch in (0..2).flat_map(|_| whole.iter()) {
                    let grads = expected.step(batch.unwrap()).grads;
                    expected = adam.step(0.01, expected, grads);
                }
                assert_close(
                    &weights(&run(local_sgd(threads, 16), 3).unwrap().model),
                    &weights(&expected),
                    1e-4,
                );
            }
        }
    });
}

#[test]
fn all_reduce_weighs_by_the_denominator_and_takes_gradients_that_only_some_have() {
    on_every_transport(2, |threads| {
        let config = local_sgd(threads, 16).with_method(SyncMethod::AllReduce);
        let model = [(); 3].map(|()| Param::from_tensor(Tensor::<1>::ones([1], &devices()[0])));
        let decaying = UpdaterConfig::new(Rule::sgd()).with_decoupled_decay(0.5).init().unwrap();
        let ends = config.run(model, decaying, |model, optimizer| {
            let (mut grads, worker) = (GradientsParams::new(), optimizer.worker());
            model[..=worker].iter().for_each(|param| {
                grads.register(param.id, param.val().inner() * [4.0, 8.0][worker])
            });
            let model = optimizer.step(1.0, model, grads, [30, 10][worker])?;
            Ok(weights(&optimizer.finish_epoch(model, || 1.0)?))
        });
        assert!(ends.unwrap().iter().all(|end| end == &[0.5 - 5.0, 0.5 - 2.0, 1.0]));

        let strategy = config.init().counting(|batch: &Batch| 7 * batch.inputs.dims()[0]);
        let trained = strategy.launch(
            training(tempdir().unwrap(), loader(9, 2), 1),
            Net::new(0, &devices()[0]),
            updater(Rule::sgd()),
            0.01,
        );
        assert_eq!(trained.unwrap().samples_seen, 63);
    });
}

#[test]
fn every_method_ends_each_epoch_on_equal_bits_that_launch_gives_too() {
    on_every_transport(4, |threads| {
        let device = &devices()[0];
        // Each rank draws other weights, and only rank 0's count.
        let model = || Net::normalized(Process::current().unwrap().rank, device);
        for method in all_methods() {
            let (config, data) =
                (local_sgd(threads, 2).with_method(method).with_warm_up_steps(1), loader(62, 3));
            let hashes = config.run(model(), updater(Rule::adamw()), |mut model, optimizer| {
                let share = optimizer.share(&*data)?;
                for _ in 0..2 {
                    for batch in share.iter() {
                        let batch = batch?;
                        let (samples, grads) = (batch.inputs.dims()[0], model.step(batch).grads);
                        model = optimizer.step(0.02, model, grads, samples)?;
                    }
                    model = optimizer.finish_epoch(model, || 0.02)?;
                    let mine = f64::from(weights_hash(&model) as u32);
                    assert_eq!(optimizer.sum(mine)?, 4.0 * mine);
                }
                assert_eq!(optimizer.statistics().samples, 124);
                Ok(weights_hash(&model))
            });
            let trained = train(config, model(), Rule::adamw(), data, 2).unwrap();
            assert_eq!(hashes.unwrap()[0], weights_hash(&trained.model));
        }
    });
}

#[test]
fn batch_norm_statistics_are_merged_and_never_go_through_momentum() {
    on_every_transport(2, |threads| {
        let device = &devices()[0];
        for method in all_methods() {
            let norm = burn::nn::BatchNormConfig::new(1).with_momentum(0.5).init(device);
            let ends = local_sgd(threads, 1).with_method(method).run(
                norm,
                updater(Rule::sgd()),
                |mut norm, optimizer| {
                    for _ in 0..3 {
                        let loss = norm
                            .forward(Tensor::<2>::full(
                                [2, 1],
                                [-5.0, 13.0][optimizer.worker()],
                                device,
                            ))
                            .sum();
                        let grads = GradientsParams::from_grads(loss.backward(), &norm);
                        norm = optimizer.step(0.1, norm, grads, 2)?;
                    }
                    Ok(optimizer.finish_epoch(norm, || 0.1)?)
                },
            );
            ends.unwrap()
                .iter()
                .for_each(|norm| assert_statistics(norm, &(vec![3.5], vec![0.125])));
        }
    });
}

#[test]
fn a_reset_zeroes_the_momentum_and_keeps_second_moments() {
    let device = &devices()[0];
    let config = local_sgd(2, 1).with_reset_momentum(true);
    let rule = RmsPropRule::new().with_alpha(0.5).with_epsilon(1e-12).into();
    let ends = config.run(
        Param::from_tensor(Tensor::<1>::zeros([1], device)),
        updater(rule),
        |mut weight, optimizer| {
            for _ in 0..2 {
                let grads = GradientsParams::from_grads(weight.val().sum().backward(), &weight);
                weight = optimizer.step(1.0, weight, grads, 1)?;
            }
            Ok(weights(&weight))
        },
    );
    assert_close(&ends.unwrap()[0], &[-0.5_f64.sqrt().recip() - 0.75_f64.sqrt().recip()], 1e-6);
    assert_refused(
        config.run(Net::new(0, device), AdamConfig::new().init(), |_, _| Ok(())),
        &["reset_momentum"],
    );
}

fn train_table<T: Table>(config: &LocalSgdConfig, updater: &UpdaterConfig) -> Vec<f64> {
    // The last step of each epoch has records for two of the workers.
    let loader = |records| {
        BlockRandomizerConfig::new(0)
            .init(Ids(records))
            .unwrap()
            .loader_with(1, |ids, device| Ok(skewed(&ids, device)))
            .unwrap()
    };
    let setup = SupervisedTraining::new(tempdir().unwrap(), loader(34), loader(4))
        .renderer(Box::new(ProgressRenderer::silent()))
        .with_application_logger(None)
        .num_epochs(2);
    let trained = config
        .launch(setup, Scorer::<T>::new(DType::F64, &devices()[0]), updater.init().unwrap(), 0.02)
        .unwrap();
    [weights(&trained.model), weights(&trained.averaged)].concat()
}

#[test]
fn workers_with_sparse_tables_equal_those_with_dense_ones() {
    on_every_transport(4, |threads| {
        let adam = || {
            UpdaterConfig::new(AdamWRule::new().with_beta_1(1e-5).into())
                .with_average(Some(WeightAverage::ema(0.9)))
        };
        let momentum = || UpdaterConfig::new(Rule::sgd_with_momentum(0.5));
        let by_mean = [
            UpdaterConfig::new(Rule::adagrad()),
            UpdaterConfig::new(Rule::sgd()).with_l1(0.1),
            momentum(),
            momentum().with_l2(0.1),
        ];
        let by_mean = by_mean.map(|updater| (local_sgd(threads, 2), updater));
        let by_all = all_methods().map(|method| {
            (local_sgd(threads, 2).with_method(method), adam().with_clip_norm(Some(1.0)))
        });
        let with_reset = (local_sgd(threads, 2).with_reset_momentum(true), momentum());
        for (config, updater) in by_mean.into_iter().chain(by_all).chain([with_reset]) {
            assert_close(
                &train_table::<SparseEmbedding>(&config, &updater),
                &train_table::<Embedding>(&config, &updater),
                1e-9,
            );
        }
    });
}

#[test]
fn a_sync_leaves_out_frozen_parameters_and_rows_that_nobody_touched() {
    // Were they sent, their values would be refused.
    let device = &devices()[0];
    let frozen = Param::from_tensor(Tensor::<1>::full([1], f32::INFINITY, device)).no_grad();
    let table = SparseEmbedding::from(Embedding {
        weight: Param::from_tensor(Tensor::from_data([[0.0], [0.0], [f32::INFINITY]], device)),
    });
    let ends = local_sgd(2, 1).run((frozen, table), updater(Rule::sgd()), |model, optimizer| {
        let loss = model.1.forward(Tensor::from_data([[optimizer.worker() as i32]], device)).sum();
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        let model = optimizer.step(1.0, model, grads, 1)?;
        Ok(weights(&optimizer.finish_epoch(model, || 1.0)?))
    });
    assert_eq!(ends.unwrap()[1], [f64::INFINITY, -0.5, -0.5, f64::INFINITY]);
}

#[test]
fn the_averaged_model_is_the_mean_over_workers_with_refitted_statistics() {
    on_every_transport(2, |threads| {
        // Each round is one step, and only the last counts.
        let updater = UpdaterConfig::new(Rule::sgd())
            .with_average(Some(WeightAverage::ema(0.0)))
            .init()
            .unwrap();
        let setup = training(tempdir().unwrap(), loader(40, 4), 1);
        let Trained { model, averaged, .. } = local_sgd(threads, 1)
            .launch(setup, Net::normalized(0, &devices()[0]), updater, 0.02)
            .unwrap();
        let averaged = averaged.unwrap();
        assert_close(&weights(&averaged.hidden), &weights(&model.hidden), 1e-6);
        assert_statistics(&averaged.norm.unwrap(), &input_statistics(0..40));
    });
}

#[test]
fn validation_is_shared_and_counts_each_record_once() {
    on_every_transport(3, |threads| {
        let (folder, device, seen) = (tempdir().unwrap(), &devices()[0], Arc::new(Mutex::new(0)));
        let count = seen.clone();
        let valid = watched_loader(499, 5, move |ids| *count.lock().unwrap() += ids.len());
        let strategy = local_sgd(threads, 2).init();
        let setup = SupervisedTraining::new(&folder, loader(30, 2), valid)
            .metric_valid_numeric(LossMetric::new())
            .metric_train_numeric(strategy.metric(SyncFigure::Throughput))
            .renderer(Box::new(ProgressRenderer::silent()))
            .with_application_logger(None);
        let trained =
            strategy.launch(setup, Net::new(0, device), updater(Rule::sgd()), 0.0).unwrap();
        assert!(seen.lock().unwrap().abs_diff(499 * threads / 3) <= 1);

        let statistics = trained.statistics[0];
        assert_eq!((statistics.syncs, statistics.samples, statistics.own_samples), (3, 30, 10));
        assert!(statistics.waiting + statistics.communicating < statistics.elapsed);
        if Process::current().unwrap().rank == 0 {
            let logged = |name: &str| -> Vec<f64> {
                let log = fs::read_to_string(folder.path().join(name)).unwrap();
                log.lines().map(|line| line.split(',').next().unwrap().parse().unwrap()).collect()
            };
            // A line for each batch, and one for the epoch.
            let shares =
                (0..3).map(|worker| loader(499, 5).share(worker, 3).unwrap().to_device(device));
            let loss = |share: Arc<dyn DataLoader<Batch>>| {
                share
                    .iter()
                    .flat_map(|batch| values(Net::new(0, device).forward(batch.unwrap()).loss))
                    .collect::<Vec<_>>()
            };
            let (mut expected, mut found): (Vec<_>, _) =
                (shares.flat_map(loss).collect(), logged("valid/epoch-1/Loss.log"));
            found.pop();
            [&mut expected, &mut found]
                .into_iter()
                .for_each(|losses| losses.sort_by(f64::total_cmp));
            assert_close(&found, &expected, 1e-5);
            assert_close(
                &logged("train/epoch-1/Throughput.log")[15 * threads / 3..],
                &[statistics.samples_per_second()],
                1e-6,
            );
        }
    });
}

#[test]
fn long_buffers_go_in_pieces() {
    on_every_transport(3, |threads| {
        let device = &devices()[0];
        let model = [1, 140_001, 0, 5].map(|len| Param::from_tensor(noisy(len, [len], device)));
        let expected: Vec<_> = weights(&model).iter().map(|weight| 2.0 * weight).collect();
        let ends = local_sgd(threads, 1).run(model, updater(Rule::sgd()), |model, optimizer| {
            let mut grads = GradientsParams::new();
            model.iter().for_each(|param| {
                grads.register(param.id, param.val().inner() * -(optimizer.worker() as f64))
            });
            Ok(weights(&optimizer.step(1.0, model, grads, 1)?))
        });
        ends.unwrap().iter().for_each(|end| assert_close(end, &expected, 1e-6));
    });
}

#[test]
fn settings_out_of_range_are_refused() {
    let refused = |method, phrase| {
        let config = LocalSgdConfig::new().with_method(method);
        assert_refused(
            config.run(Net::new(0, &devices()[0]), updater(Rule::sgd()), |_, _| Ok(())),
            &[phrase],
        );
    };
    refused(SyncMethod::DiLoCo { rate: 0.0, momentum: 0.5 }, "outer rate");
    refused(
        SyncMethod::BlockMomentum(BlockMomentumConfig::new().with_momentum(Some(1.0))),
        "momentum",
    );
    refused(SyncMethod::Elastic { pull: 1.5 }, "pull");
}

#[test]
fn replicas_may_be_changed_and_thawed_between_epochs() {
    let device = &devices()[0];
    for method in all_methods() {
        let one = || Param::from_tensor(Tensor::<1>::ones([1], device));
        let ends = local_sgd(2, 1).with_method(method).run(
            [one(), one().no_grad()],
            updater(Rule::sgd()),
            |mut model, optimizer| {
                for _ in 0..2 {
                    model = optimizer.step(1.0, model, GradientsParams::new(), 1)?;
                    model = with_weights(
                        optimizer.finish_epoch(model, || 1.0)?.unfreeze(),
                        [0.0, 2.0].into_iter(),
                    );
                }
                model = optimizer.step(1.0, model, GradientsParams::new(), 1)?;
                Ok(weights(&optimizer.finish_epoch(model, || 1.0)?))
            },
        );
        assert_eq!(ends.unwrap()[1], [0.0, 2.0]);
    }
}
