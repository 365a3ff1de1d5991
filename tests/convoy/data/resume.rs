use std::sync::Mutex;

use burn::{optim::SgdConfig, train::Learner};

use super::*;
use crate::support::{Net, assert_refused, devices, training, watched_loader};

fn through_json(state: LoaderState) -> LoaderState {
    serde_json::from_str(&serde_json::to_string(&state).unwrap()).unwrap()
}

/// Saves after each batch of two epochs, and checks that a new loader goes on to the end of the third.
fn assert_resumes_at_every_batch(open: impl Fn() -> Loader) {
    let loader = open();
    let (mut states, mut unbroken) = (vec![loader.state()], Vec::new());
    for batch in (0..3).flat_map(|_| loader.iter()) {
        unbroken.push(batch.unwrap());
        states.push(loader.state());
    }
    for (delivered, &state) in states.iter().enumerate() {
        let resumed = open();
        resumed.load_state(&through_json(state)).unwrap();
        let rest: Vec<_> = (state.epoch()..3).flat_map(|_| epoch(&*resumed)).collect();
        assert_eq!(rest, unbroken[delivered..], "after {delivered} batches");
    }
}

#[test]
fn it_resumes_at_every_batch() {
    assert_resumes_at_every_batch(|| ids(1, 203, 4).loader(AsIs, 9).unwrap());
    assert_resumes_at_every_batch(|| ids(1, 50, 100).loader(AsIs, 10).unwrap());
    assert_resumes_at_every_batch(|| {
        let config = config(1, 4).with_epoch_size(EpochSize::Samples(170)).with_cross_sweeps(true);
        let randomizer = config.init(Blocks(vec![9, 0, 14, 3, 8, 11])).unwrap();
        randomizer.loader(AsIs, BatchSize::global(30, Unit::Samples)).unwrap()
    });
}

#[test]
fn it_resumes_on_any_number_of_workers() {
    let open = || ids(1, 700, 64).loader(AsIs, BatchSize::global(24, Unit::Sequences)).unwrap();
    let unbroken = step_ids(&open(), 1);
    let share = open().share(0, 4).unwrap();
    for (step, _batch) in share.iter().enumerate().take(unbroken.len() - 1) {
        for workers in [1, 3, 5, 7] {
            let resumed = open();
            resumed.load_state(&share.state()).unwrap();
            assert_eq!(step_ids(&resumed, workers), unbroken[step + 1..]);
        }
    }
}

#[test]
fn a_state_of_another_order_is_refused() {
    let state = ids(1, 500, 8).loader(AsIs, 4).unwrap().state();
    let load = |config: BlockRandomizerConfig, records| {
        config.init(counting(records)).unwrap().loader(AsIs, 5).unwrap().load_state(&state)
    };
    load(config(1, 8), 500).unwrap();
    assert_refused(load(config(2, 8), 500), &["the seed"]);
    assert_refused(load(config(1, 8).with_shuffle(false), 500), &["the seed"]);
    assert_refused(load(config(1, 12), 500), &["the window"]);
    assert_refused(load(config(1, 8), 501), &["the data"]);
    assert_refused(
        load(config(1, 8).with_epoch_size(EpochSize::Sweeps(2)), 500),
        &["the epoch size"],
    );
}

#[test]
fn a_state_is_refused_once_a_file_is_edited_or_swapped() {
    let folder = Folder::new();
    let open = |files: [&PathBuf; 2]| {
        let source = CsvConfig::new().open(files).unwrap();
        BlockRandomizerConfig::new(0).init(source).unwrap().loader(AsIs, 1).unwrap()
    };
    let (first, second) = (folder.write("1.csv", "1,5\n2,7"), folder.write("2.csv", "3,5\n4,7"));
    let state = open([&first, &second]).state();
    open([&folder.write("moved.csv", "1,5\n2,7"), &second]).load_state(&state).unwrap();
    assert_refused(open([&second, &first]).load_state(&state), &["the data"]);
    assert_refused(
        open([&folder.write("1.csv", "1,5\n2,8"), &second]).load_state(&state),
        &["the data"],
    );
}

/// If this fails, the order or the state has changed, and users' saved states need a migration.
#[test]
fn a_saved_state_of_version_1_keeps_its_meaning() {
    const SAVED: &str = r#"{"epoch": 2, "offset": 600, "skipped_sweep": 0, "skipped": 0, "order":
        {"version": 1, "data": 528294510, "seed": 954148808, "window": 4258744824, "epochs": 1250738405}}"#;
    let loader = ids(42, 10_000, 256).loader(AsIs, 6).unwrap();
    loader.load_state(&serde_json::from_str(SAVED).unwrap()).unwrap();
    assert_eq!(loader.iter().next().unwrap().unwrap(), [5589, 5512, 3873, 1234, 3936, 664]);
}

#[test]
fn burns_learner_reshuffles_each_epoch_also_after_it_resumes() {
    let folder = Folder::new();
    let run = |checkpoint: Option<usize>| {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        let loader = watched_loader(20, 4, move |ids| log.lock().unwrap().extend_from_slice(ids));
        let mut setup = training(folder.path(), loader.clone(), 4)
            .metrics((burn::train::metric::LossMetric::new(),))
            .with_default_checkpointers()
            .with_checkpointing_strategy(burn::train::checkpoint::KeepLastNCheckpoints::new(4));
        if let Some(epoch) = checkpoint {
            loader.set_epoch(epoch);
            setup = setup.checkpoint(epoch);
        }
        setup.launch(Learner::new(Net::new(0, &devices()[0]), SgdConfig::new().init(), 0.01));
        seen.lock().unwrap().chunks(20).map(<[_]>::to_vec).collect::<Vec<_>>()
    };
    let unbroken = run(None);
    assert!(unbroken.array_windows().all(|[first, second]| first != second));
    assert_eq!(run(Some(2)), unbroken[2..]);
}
