//! Resuming on another number of workers, and runs that are not the same.

use std::sync::Mutex;

use burn::{
    data::{dataloader::DataLoaderBuilder, dataset::InMemDataset},
    nn::Embedding,
    optim::{AdamConfig, AdamWConfig},
    tensor::DType,
};
use burn_convoy::{
    optim::SparseEmbedding,
    train::{SyncMethod, Topology},
};
use tempfile::tempdir;

use super::{
    resume::{fit, id_loader},
    *,
};
use crate::{optim::sparse::Scorer, training::*};

#[test]
fn no_record_is_lost_or_repeated() {
    for method in [
        SyncMethod::block_momentum(),
        SyncMethod::Servers(Topology::hogwild().with_server_groups(1)),
    ] {
        let (workspace, seen) = (tempdir().unwrap(), Arc::new(Mutex::new(Vec::new())));
        let watcher = seen.clone();
        let watched = move || -> Arc<dyn DataLoader<Batch>> {
            let watcher = watcher.clone();
            watched_loader(101, 6, move |ids| watcher.lock().unwrap().extend_from_slice(ids))
        };
        let run = Run {
            loader: Arc::new(watched),
            model: || Net::new(0, &devices()[0]),
            epochs: 1,
            ..Run::new(local_sgd(4, 4), 0)
        };
        let on = |workers| {
            Run { config: local_sgd(workers, 4).with_method(method.clone()), ..run.clone() }
                .launch(workspace.path())
                .unwrap()
        };
        on(4);
        // One worker reads the records in the order of the epoch.
        drop(train(local_sgd(1, 1), Net::new(0, &devices()[0]), Rule::sgd(), (run.loader)(), 1));

        let order = seen.lock().unwrap().split_off(101);
        for (step, workers) in [(1, 3), (2, 1), (3, 5)] {
            rewind(workspace.path(), step);
            seen.lock().unwrap().clear();
            let trained = on(workers);
            let (mut rest, mut expected) =
                (seen.lock().unwrap().clone(), order[24 * step..].to_vec());
            rest.sort_unstable();
            expected.sort_unstable();
            assert_eq!(
                (rest, trained.samples_seen, steps(workspace.path())),
                (expected, 101, vec![1, 2, 3, 4, 5])
            );
            assert!(
                trained.resumed.changes[0].contains("global batch of 24"),
                "{}",
                trained.resumed
            );
        }
    }
}

#[test]
fn steps_on_the_whole_batch_go_on_as_they_would_have() {
    for method in [SyncMethod::AllReduce, SyncMethod::Servers(Topology::all_reduce())] {
        let (workspace, run) = (
            tempdir().unwrap(),
            Run { model: || Net::new(0, &devices()[0]), ..Run::new(local_sgd(1, 1), 60) },
        );
        let on = |workers| {
            let trained =
                Run { config: local_sgd(workers, 1).with_method(method.clone()), ..run.clone() }
                    .launch(workspace.path())
                    .unwrap();
            [weights(&trained.model), weights(&trained.averaged.unwrap())].concat()
        };
        let unbroken = on(3);
        for (step, workers) in [(7, 2), (5, 4), (3, 1)] {
            rewind(workspace.path(), step);
            assert_close(&on(workers), &unbroken, 1e-4);
        }
    }
}

#[test]
fn an_open_round_is_closed_by_the_mean_of_weights_and_moments() {
    // Velocities are linear, so the mean of two workers' steps is one worker's step on both batches.
    let (workspace, momentum) = (tempdir().unwrap(), updater(Rule::sgd_with_momentum(0.9)));
    let run = Run {
        model: || Net::new(0, &devices()[0]),
        updater: momentum,
        ..Run::new(local_sgd(2, 100), 30)
    };
    run.launch(workspace.path()).unwrap();
    rewind(workspace.path(), 1);
    let resumed =
        Run { config: local_sgd(1, 100), ..run.clone() }.launch(workspace.path()).unwrap();
    let alone = Run { config: local_sgd(1, 100), loader: Arc::new(|| loader(30, 8)), ..run }
        .launch(tempdir().unwrap().path())
        .unwrap();
    assert_close(&weights(&resumed.model), &weights(&alone.model), 1e-5);
}

#[test]
fn sparse_tables_are_averaged_as_dense_ones() {
    let (device, workspaces) = (&devices()[0], [tempdir().unwrap(), tempdir().unwrap()]);
    let both = |workers| {
        let config = local_sgd(workers, 3);
        let sparse = fit(
            &config,
            Scorer::<SparseEmbedding>::new(DType::F32, device),
            id_loader(),
            workspaces[0].path(),
        );
        assert_close(
            &sparse,
            &fit(
                &config,
                Scorer::<Embedding>::new(DType::F32, device),
                id_loader(),
                workspaces[1].path(),
            ),
            1e-4,
        );
    };
    both(2);
    workspaces.iter().for_each(|workspace| rewind(workspace.path(), 4));
    both(3);
}

#[test]
fn settings_that_follow_from_the_workers_are_reported() {
    let workspace = tempdir().unwrap();
    let on = |workers, epochs| {
        Run {
            epochs,
            ..Run::new(local_sgd(workers, epochs).with_method(SyncMethod::block_momentum()), 16)
        }
        .launch(workspace.path())
    };
    on(2, 1).unwrap();
    let report = on(1, 2).unwrap().resumed.to_string();
    assert!(
        report.starts_with("resuming from step 2\nthe sync period steps was 1, and is 2\n")
            && report.contains("block momentum is 0 in place of 0."),
        "{report}"
    );
}

#[test]
fn another_run_is_refused_with_the_difference() {
    let (workspace, run) = (tempdir().unwrap(), Run::new(local_sgd(2, 2), 16));
    run.launch(workspace.path()).unwrap();
    let refused =
        |other: Run, phrases: &[&str]| assert_refused(other.launch(workspace.path()), phrases);
    refused(
        Run { model: || Net::new(0, &devices()[0]), ..run.clone() },
        &["the model norm.beta was \"[3] trained\", and is absent"],
    );
    refused(Run { loader: Arc::new(|| loader(17, 4)), ..run.clone() }, &["data"]);
    refused(
        Run { loader: Arc::new(|| loader(16, 5)), ..run.clone() },
        &["batch size was 4 per worker", "is 5 per worker"],
    );
    refused(
        Run { updater: updater(Rule::sgd()), ..run.clone() },
        &["rule was {\"adamw\"", "is {\"sgd\""],
    );
    refused(
        Run { config: local_sgd(2, 2).with_method(SyncMethod::diloco()), ..run.clone() },
        &["sync method was \"average\""],
    );
    assert_eq!(steps(workspace.path()), [1, 2, 3, 4]);

    let burns = |size| {
        Arc::new(move || {
            DataLoaderBuilder::new(Regression(|_: &[usize]| ()))
                .batch_size(size)
                .build(InMemDataset::new((0..16).collect()))
        })
    };
    let (workspace, run) = (
        tempdir().unwrap(),
        Run { loader: burns(4), updater: AdamConfig::new().init().into(), ..run },
    );
    run.launch(workspace.path()).unwrap();
    let refused =
        |other: Run, phrases: &[&str]| assert_refused(other.launch(workspace.path()), phrases);
    refused(Run { updater: AdamWConfig::new().init().into(), ..run.clone() }, &["optimizer"]);
    refused(Run { loader: burns(2), ..run.clone() }, &["batch size was 4, and is 2"]);
    refused(Run { config: local_sgd(3, 2), ..run }, &["there were 2 workers", "BlockLoader"]);
}

#[test]
fn an_outer_rule_may_change_its_settings_but_not_its_kind() {
    let workspace = tempdir().unwrap();
    let launch = |rule| {
        let config = local_sgd(2, 2).with_method(SyncMethod::Outer { rule, rate: 0.5 });
        Run::new(config, 32).launch(workspace.path())
    };
    launch(Rule::sgd()).unwrap();
    rewind(workspace.path(), 3);
    assert_refused(launch(Rule::adam()), &["outer rule was sgd, and is adam"]);
    let resumed = launch(Rule::sgd_with_momentum(0.5)).unwrap().resumed;
    assert!(resumed.step == 3 && resumed.changes[0].contains("momentum"), "{resumed}");
}
