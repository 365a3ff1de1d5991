use std::sync::Mutex;

use burn::data::{
    dataloader::DataLoaderBuilder,
    dataset::{Dataset, DatasetError, InMemDataset},
};

use super::*;
use crate::support::assert_refused;

#[test]
fn get_reads_the_current_sweep() {
    let randomizer = ids(3, 2000, 128);
    randomizer.set_sweep(2);
    let loader = randomizer.loader(AsIs, 1).unwrap();
    loader.set_epoch(2);
    let expected = epoch(&*loader).concat();
    for index in (0..2000).rev().step_by(37) {
        assert_eq!(randomizer.get(index).unwrap(), expected[index]);
    }
    assert_eq!(
        epoch(&*DataLoaderBuilder::new(AsIs).batch_size(50).build(randomizer)).concat(),
        expected
    );
}

#[test]
fn burns_loader_reshuffles_and_reads_under_twice_the_data() {
    const RECORDS: usize = 8000;
    for (window, threads) in [(100, 0), (100, 1), (100, 4), (100, 8), (500, 2), (500, 8), (4, 3)] {
        let randomizer = Arc::new(ids(3, RECORDS, window));
        let loader = DataLoaderBuilder::new(AsIs)
            .batch_size(32)
            .num_workers(threads)
            .build(randomizer.clone());
        let mut epochs = [epoch(&*loader), epoch(&*loader)];
        assert!(epochs.iter().all(|epoch| sorted(epoch.concat()) == all(RECORDS)));
        epochs.iter_mut().for_each(|batches| batches.sort());
        assert_ne!(epochs[0], epochs[1]);
        let read = randomizer.statistics().records_loaded;
        assert!(
            read < 2 * 2 * RECORDS,
            "{read} records with a window of {window} and {threads} threads"
        );
    }
}

#[test]
fn burns_shuffle_on_top_is_refused_unless_all_data_fits() {
    let read_all = |window| {
        let loader =
            DataLoaderBuilder::new(AsIs).batch_size(32).shuffle(0).build(ids(3, 8000, window));
        loader.iter().collect::<Result<Vec<_>, _>>()
    };
    assert_refused(read_all(100), &["remove `.shuffle()`"]);
    assert_eq!(sorted(read_all(1000).unwrap().concat()), all(8000));
}

#[test]
fn any_burn_dataset_is_a_source_that_is_read_in_runs() {
    struct Logged(InMemDataset<usize>, Arc<Mutex<Vec<Vec<usize>>>>);
    impl Dataset<usize> for Logged {
        fn get(&self, _index: usize) -> Result<usize, DatasetError> {
            panic!("records are read in runs")
        }

        fn get_many(&self, indexes: Vec<usize>) -> Result<Vec<usize>, DatasetError> {
            self.1.lock().unwrap().push(indexes.clone());
            self.0.get_many(indexes)
        }

        fn len(&self) -> usize {
            self.0.len()
        }
    }
    let runs = Arc::new(Mutex::new(Vec::new()));
    let source = DatasetSource::new(Logged(InMemDataset::new(all(640)), runs.clone()), 1024);
    let loader =
        config(0, 4).with_prefetch_threads(Some(0)).init(source).unwrap().loader(AsIs, 10).unwrap();
    assert_eq!(sorted(epoch(&*loader).concat()), all(640));
    let mut runs = runs.lock().unwrap();
    runs.sort();
    assert!(runs.iter().eq(all(640).chunks(64)));
}
