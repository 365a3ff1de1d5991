//! Parameter servers.

use std::{thread, time::Duration};

use burn::{
    module::{Param, ParamGroup},
    optim::{AdamConfig, GradientsParams, lr_scheduler::module_lr_scheduler::ModuleLrScheduler},
    prelude::*,
    tensor::DType,
    train::metric::LossMetric,
};
use burn_convoy::{
    Process,
    optim::{Rule, SparseEmbedding, UpdaterConfig, WeightAverage},
    train::{LocalSgdConfig, SyncMethod, Topology},
    weights_hash,
};
use tempfile::tempdir;

use crate::{faults, optim::sparse::Scorer, support::*, training::*, transports::*};

fn servers(threads: usize, topology: Topology) -> LocalSgdConfig {
    LocalSgdConfig::new().with_workers(threads).with_method(SyncMethod::Servers(topology))
}

#[test]
fn synchronous_topologies_are_one_worker_on_the_combined_batch() {
    on_every_transport(4, |threads| {
        let ranks = Process::current().unwrap().ranks;
        let apart = if ranks > 1 { 4 - threads } else { 4 };
        let topologies = [
            (Topology::all_reduce(), 4),
            (Topology::sandblaster(), apart),
            (Topology::sandblaster().with_servers_per_group(7), apart),
        ];
        for (device, (topology, trainers)) in devices().into_iter().cycle().zip(topologies) {
            let biases = || ParamGroup::from_predicate("bias");
            let config =
                UpdaterConfig::new(Rule::adamw()).with_average(Some(WeightAverage::ema(0.8)));
            let mut updater = config
                .init()
                .unwrap()
                .with_group(biases(), &UpdaterConfig::new(Rule::sgd_with_momentum(0.5)))
                .unwrap();
            let mut rates = ModuleLrScheduler::new(0.01).with_group(biases(), 0.03);
            // The last step has records for only some of the workers.
            let (folder, mut alone) = (tempdir().unwrap(), Net::new(0, &device));
            let setup = training(&folder, loader(50, 4), 2);
            let trained = servers(threads, topology)
                .launch(setup, Net::new(0, &device), updater.clone(), rates.clone())
                .unwrap();

            let whole =
                burn::data::dataloader::DataLoader::to_device(&*loader(50, 4 * trainers), &device);
            for batch in (0..2).flat_map(|_| whole.iter()) {
                let grads = burn::train::TrainStep::step(&alone, batch.unwrap()).grads;
                alone = updater.step(rates.step(), alone, grads);
            }
            assert_eq!((trained.samples_seen, trained.statistics[0].samples), (100, 100));
            assert_close(&weights(&trained.model), &weights(&alone), 1e-4);
            assert_close(
                &weights(&trained.averaged.unwrap()),
                &weights(&updater.averaged(&alone).unwrap()),
                1e-4,
            );
        }
    });
}

/// Each worker adds 1 to a weight of its own at each step, so the weights tell whose steps they
/// include. Worker `w` takes `10 + 3w` steps in each of two epochs, and worker 0 is slow.
fn assert_counts(threads: usize, topology: Topology, group_size: usize, bound: usize) {
    let device = &devices()[0];
    let model = Param::from_tensor(Tensor::<1>::zeros([8], device));
    let steps = |worker: usize| 10 + 3 * (worker / group_size);
    let ends =
        servers(threads, topology).run(model, updater(Rule::sgd()), |mut model, optimizer| {
            let (worker, workers) = (optimizer.worker(), optimizer.workers());
            for epoch in 0..2 {
                for step in 1..=if worker < workers { steps(worker) } else { 0 } {
                    thread::sleep(Duration::from_millis(if worker == 0 { 3 } else { 0 }));
                    let mut grads = GradientsParams::new();
                    let own: [f32; 8] = std::array::from_fn(|index| {
                        if index == worker { -(group_size as f32) } else { 0.0 }
                    });
                    grads.register(model.id, Tensor::<1>::from_data(own, &device.clone().inner()));
                    model = optimizer.step(1.0, model, grads, 1)?;
                    for (other, &seen) in weights(&model)[..workers].iter().enumerate() {
                        let least = if other == worker {
                            step
                        } else {
                            step.saturating_sub(bound).min(steps(other))
                        };
                        assert!(
                            seen as usize >= epoch * steps(other) + least,
                            "at step {step}, {worker} has {seen} of {other}"
                        );
                    }
                }
                model = optimizer.finish_epoch(model, || 1.0)?;
                let expected = (0..8).map(|other| {
                    if other < workers { ((epoch + 1) * steps(other)) as f64 } else { 0.0 }
                });
                assert_eq!(weights(&model), expected.collect::<Vec<_>>(), "an update was lost");
            }
            let reported = optimizer.statistics().max_staleness;
            assert!(reported <= bound as u64);
            Ok(optimizer.sum(reported as f64)?)
        });
    assert_eq!(ends.unwrap()[0] > 0.0, bound > 0, "the slow worker makes the others stale");
}

#[test]
fn asynchronous_groups_lose_no_update_and_keep_to_the_bound() {
    on_every_transport(4, |threads| {
        assert_counts(threads, Topology::downpour(), 1, 1);
        assert_counts(threads, Topology::hogwild().with_max_staleness(4), 1, 4);
        for bound in [0, 2] {
            let copies = |groups| {
                Topology::hogwild()
                    .with_server_groups(groups)
                    .with_max_staleness(bound)
                    .with_reconcile_every(bound + 1)
            };
            assert_counts(threads, copies(4), 1, bound);
            assert_counts(threads, copies(2).with_servers_per_group(3), 1, bound);
            assert_counts(threads, copies(2).with_worker_groups(2), 2, bound);
        }
        if threads == 1 {
            assert_counts(1, Topology::downpour().with_server_ranks(2).with_server_groups(2), 1, 1);
        }
    });
}

#[test]
fn all_end_with_one_model_whose_statistics_fit_the_data() {
    on_every_transport(4, |threads| {
        let config = servers(threads, Topology::hogwild().with_server_groups(2));
        let trained = train(
            config.clone(),
            Net::normalized(0, &devices()[0]),
            Rule::adamw(),
            loader(1600, 16),
            3,
        )
        .unwrap();
        let norm = trained.model.norm.as_ref().unwrap();
        let (mean, variance) = input_statistics(0..1600);
        assert_close(&values(norm.running_mean.value()), &mean, 0.15);
        assert_close(&values(norm.running_var.value()), &variance, 0.1);
        let hash = (weights_hash(&trained.model) >> 16) as f64;
        let sums = local_sgd(1, 1).run(trained.model, updater(Rule::sgd()), |_, optimizer| {
            Ok(optimizer.sum(hash)? / optimizer.workers() as f64)
        });
        assert_eq!(sums.unwrap(), [hash]);
    });
}

#[test]
fn workers_take_the_listed_devices_in_turn() {
    for method in [SyncMethod::AllReduce, SyncMethod::Servers(Topology::all_reduce())] {
        let (folder, used) =
            (tempdir().unwrap(), std::sync::Arc::new(parking_lot::Mutex::new(Vec::new())));
        let log = used.clone();
        let randomizer = burn_convoy::data::BlockRandomizerConfig::new(7).init(Ids(12)).unwrap();
        let logging = randomizer.loader_with(4, move |ids, device| {
            log.lock().push((ids.clone(), device.clone()));
            Ok(batch(&ids, device))
        });

        let strategy = local_sgd(3, 1).with_method(method).init().on(devices().into_iter().rev());
        let trained = strategy.launch(
            training(&folder, logging.unwrap(), 1),
            Net::new(0, &devices()[0]),
            updater(Rule::sgd()),
            0.02,
        );
        let expected = large_batch_sgd(Net::new(0, &devices()[0]), &*loader(12, 12), 1);
        assert_close(&weights(&trained.unwrap().model), &weights(&expected), 1e-5);
        for (worker, device) in devices().into_iter().rev().cycle().take(3).enumerate() {
            let order = burn_convoy::data::BlockRandomizerConfig::new(7).init(Ids(12)).unwrap();
            let share = order.loader_with(4, |ids, _| Ok(ids)).unwrap().share(worker, 3).unwrap();
            let ids = burn::data::dataloader::DataLoader::iter(&*share).next().unwrap().unwrap();
            assert!(used.lock().contains(&(ids, device)));
        }
    }
}

fn beside(threads: usize) -> LocalSgdConfig {
    servers(threads, Topology::hogwild())
}

#[test]
fn a_worker_that_panics_ends_the_job() {
    fails_on_every_transport(4, &["worker 3 panicked: cursed batch"], |threads| {
        faults::run(beside(threads), |_, _| panic!("cursed batch"))
    });
}

#[test]
fn a_worker_that_returns_early_ends_the_job() {
    fails_on_every_transport(4, &["worker 3 returned while"], |threads| {
        faults::run(beside(threads), |_, _| None)
    });
}

#[test]
fn a_gradient_that_is_not_finite_reaches_no_server() {
    fails_on_every_transport(4, &["worker 3", "not finite in `output.weight`"], |threads| {
        faults::run(beside(threads), faults::poison)
    });
}

#[test]
fn a_worker_that_stalls_is_named() {
    let stall = |_: &Net, _| loop {
        thread::park();
    };
    let config =
        |threads| servers(threads, Topology::all_reduce()).with_deadline(Duration::from_secs(4));
    fails_on_every_transport(4, &["workers [3]", "have stalled"], |threads| {
        faults::run(config(threads), stall)
    });
}

#[test]
fn a_server_that_fails_ends_the_job() {
    #[derive(Clone, Copy)]
    struct Unused;
    impl burn_convoy::optim::Formula<0> for Unused {
        fn apply<V: burn_convoy::optim::Value>(
            self,
            weight: V,
            _: V,
            state: [V; 0],
        ) -> (V, [V; 0]) {
            (weight, state)
        }
    }
    fails_on_every_transport(4, &["a parameter server failed: cursed step"], |threads| {
        let rule =
            Rule::custom("cursed", |step, _| if step < 5 { Unused } else { panic!("cursed step") });
        train(
            servers(threads, Topology::downpour()),
            Net::new(0, &devices()[0]),
            rule,
            loader(400, 4),
            1,
        )
    });
}

#[test]
#[cfg(feature = "mpi")]
fn a_rank_of_servers_that_is_killed_ends_the_job() {
    let Some((rank, _)) = as_rank() else { return assert_refused(mpirun(3, &[], ""), &["rank 2"]) };
    if rank == 2 {
        thread::spawn(|| {
            thread::sleep(Duration::from_secs(1));
            std::process::abort()
        });
    }
    train(
        servers(1, Topology::downpour()),
        Net::new(0, &devices()[0]),
        Rule::sgd(),
        loader(400, 4),
        usize::MAX,
    )
    .unwrap();
}

#[test]
fn what_cannot_be_laid_out_or_served_is_refused() {
    let net = || Net::new(0, &devices()[0]);
    let refused = |topology, phrases: &[&str]| {
        assert_refused(train(servers(4, topology), net(), Rule::sgd(), loader(8, 1), 1), phrases)
    };
    refused(Topology::downpour().with_worker_groups(3), &["`worker_groups`", "divides the 4"]);
    refused(
        Topology::downpour().with_worker_groups(2).with_server_groups(4),
        &["`server_groups`", "divides the 2"],
    );
    refused(Topology::downpour().with_server_groups(0), &["`server_groups`"]);
    refused(Topology::sandblaster().with_server_ranks(1), &["`server_ranks`", "mpirun"]);
    refused(Topology::sandblaster().with_servers_per_group(usize::MAX), &["at most 4096"]);
    refused(Topology::hogwild().with_reconcile_every(6), &["`max_staleness`"]);

    let config = servers(2, Topology::all_reduce());
    let clipping = UpdaterConfig::new(Rule::sgd()).with_clip_norm(Some(1.0)).init().unwrap();
    assert_refused(config.run(net(), clipping, |_, _| Ok(())), &["`clip_norm`"]);
    assert_refused(
        config.run(net(), AdamConfig::new().init(), |_, _| Ok(())),
        &["UpdaterConfig::init"],
    );
    let sparse = Scorer::<SparseEmbedding>::new(DType::F32, &devices()[0]);
    assert_refused(config.run(sparse, updater(Rule::sgd()), |_, _| Ok(())), &["SparseEmbedding"]);
    let folder = tempdir().unwrap();
    let setup = training(&folder, loader(8, 1), 1)
        .metrics((LossMetric::new(),))
        .with_default_checkpointers();
    assert_refused(config.launch(setup, net(), updater(Rule::sgd()), 0.1), &["`checkpointer`"]);
}
