//! What only MPI has. Each test takes its other branch under `mpirun`.

use std::{fs, thread};

use burn::train::metric::LossMetric;
use burn_convoy::{norm::BatchNormPassConfig, optim::Rule, weights_hash};
use tempfile::tempdir;

use crate::{support::*, training::*, transports::*};

#[test]
fn ranks_threads_and_both_end_on_the_same_bits() {
    let job = |seed, workers| {
        let hash = |device| {
            let model = Net::normalized(seed, &device);
            let trained =
                train(local_sgd(workers, 3), model, Rule::adamw(), loader(101, 4), 2).unwrap();
            assert_eq!(trained.samples_seen, 202);
            let pass = BatchNormPassConfig::new().with_workers(workers);
            let model = pass.run(&trained.model, loader(101, 4), Net::forward).unwrap().model;
            assert_statistics(model.norm.as_ref().unwrap(), &input_statistics(0..101));
            weights_hash(&model)
        };
        format!("{:?}", devices().into_iter().map(hash).collect::<Vec<_>>())
    };
    if let Some((rank, argument)) = as_rank() {
        let (workers, expected) = argument.split_once(' ').unwrap();
        // Each rank draws other weights, and only rank 0's count.
        return assert_eq!(job(rank, workers.parse().unwrap()), expected);
    }
    for (ranks, workers) in [(1, 2), (2, 1), (3, 1), (2, 2)] {
        mpirun(ranks, &[], &format!("{workers} {}", job(0, ranks * workers))).unwrap();
    }
}

#[test]
fn rank_0_alone_writes_files_and_decides_to_stop() {
    let Some((rank, folder)) = as_rank() else {
        let folder = tempdir().unwrap();
        mpirun(2, &[], folder.path().to_str().unwrap()).unwrap();
        assert!(folder.path().join("0/valid/epoch-3/Loss.log").exists());
        return assert!(
            fs::read_dir(folder.path().join("1")).map_or(true, |mut files| files.next().is_none())
        );
    };
    let setup = training(format!("{folder}/{rank}"), loader(1, 4), 50)
        .metrics((LossMetric::new(),))
        .early_stopping(stop_when_loss_stalls());
    let trained =
        local_sgd(1, 1).launch(setup, Net::new(0, &devices()[0]), updater(Rule::sgd()), 0.0);
    assert_eq!(trained.unwrap().samples_seen, 3);
}

#[test]
fn a_rank_that_is_killed_ends_the_others() {
    let Some((rank, _)) = as_rank() else { return assert_refused(mpirun(3, &[], ""), &["rank 1"]) };
    let loader = watched_loader(400, 4, move |_| {
        if rank == 1 {
            std::process::abort()
        }
    });
    train(local_sgd(1, 2), Net::new(0, &devices()[0]), Rule::sgd(), loader, 1000).unwrap();
}

#[test]
fn a_rank_that_leaves_early_ends_the_others() {
    match as_rank() {
        None => {
            assert_refused(mpirun(2, &[], ""), &["rank 1 exited while others were still working"])
        }
        Some((0, _)) => {
            drop(train(local_sgd(1, 2), Net::new(0, &devices()[0]), Rule::sgd(), loader(40, 4), 1))
        }
        Some(_) => {}
    }
}

#[test]
fn ranks_with_different_jobs_are_refused() {
    let Some((rank, _)) = as_rank() else { return drop(mpirun(2, &[], "").unwrap()) };
    let device = &devices()[0];
    let net = || Net::new(0, device);
    let refused = |config, model, loader, epochs, what| {
        assert_refused(
            train(config, model, Rule::sgd(), loader, epochs),
            &["rank 1 differs", what],
        );
    };
    refused(local_sgd(1 + rank, 2), net(), loader(40, 4), 1, "workers");
    refused(local_sgd(1, 2 + rank), net(), loader(40, 4), 1, "period");
    refused(local_sgd(1, 2), net(), loader(40, 4 + rank), 1, "batch size");
    refused(local_sgd(1, 2), net(), loader(40, 4), 1 + rank, "epochs");
    refused(
        local_sgd(1, 2),
        if rank == 0 { net() } else { Net::normalized(0, device) },
        loader(40, 4),
        1,
        "model",
    );
}

#[test]
fn ranks_divide_the_cores_and_say_when_binding_starves_them() {
    let cores = thread::available_parallelism().unwrap().get();
    let Some((_, workers)) = as_rank() else {
        assert!(!mpirun(2, &[], "1").unwrap().contains("--bind-to none"));
        for ranks in [1, 2] {
            let bound = mpirun(ranks, &["--bind-to", "hwthread:overload-allowed"], "2").unwrap();
            assert!(cores == 1 || bound.contains("--bind-to none"), "{bound}");
        }
        return;
    };
    let workers: usize = workers.parse().unwrap();
    let expected = (cores / 2 / workers).max(1);
    let loader = watched_loader(16, 4, move |_| assert_eq!(rayon::current_num_threads(), expected));
    train(local_sgd(workers, 2), Net::new(0, &devices()[0]), Rule::sgd(), loader, 1).unwrap();
}
