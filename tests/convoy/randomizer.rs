use std::{
    collections::HashSet,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    time::Duration,
};

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher, split::split_dataloader},
        dataset::Dataset,
    },
    tensor::Device,
};
use burn_convoy::data::{
    BlockLoader, BlockRandomizer, BlockRandomizerConfig, ChunkSource, DataError,
};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::support::{assert_refused, devices};

const CHUNK_BYTES: usize = 64 << 10;
const CHUNK_RECORDS: usize = 8;

/// A source with eight records to a chunk, whose reading a test supplies.
struct Scripted<F> {
    records: usize,
    read: F,
}

impl<T, F> ChunkSource for Scripted<F>
where
    T: Clone + Send + Sync + 'static,
    F: Fn(Range<usize>) -> Result<Vec<T>, DataError> + Send + Sync + 'static,
{
    type Item = T;

    fn records(&self) -> usize {
        self.records
    }

    fn record_bytes(&self) -> usize {
        CHUNK_BYTES / CHUNK_RECORDS
    }

    fn read(&self, records: Range<usize>) -> Result<Vec<T>, DataError> {
        (self.read)(records)
    }
}

struct AsIs;

impl<T> Batcher<T, Vec<T>> for AsIs {
    fn batch(&self, items: Vec<T>, _device: &Device) -> Vec<T> {
        items
    }
}

fn config(seed: u64, window_chunks: usize) -> BlockRandomizerConfig {
    BlockRandomizerConfig::new(seed).with_window_bytes(window_chunks * CHUNK_BYTES)
}

fn ids(
    seed: u64,
    records: usize,
    window_chunks: usize,
) -> BlockRandomizer<impl ChunkSource<Item = usize>> {
    config(seed, window_chunks)
        .init(Scripted { records, read: |ids: Range<usize>| Ok(ids.collect()) })
        .unwrap()
}

/// A loader, and the number of records that its source has been asked for.
fn counted(
    records: usize,
    window_chunks: usize,
    batch_size: usize,
) -> (Arc<BlockLoader<Vec<usize>>>, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    let read = move |ids: Range<usize>| {
        counter.fetch_add(ids.len(), SeqCst);
        Ok(ids.collect())
    };
    let randomizer = config(1, window_chunks).init(Scripted { records, read }).unwrap();
    (randomizer.loader(AsIs, batch_size).unwrap(), count)
}

fn epoch(loader: &dyn DataLoader<Vec<usize>>) -> Vec<Vec<usize>> {
    loader.iter().map(Result::unwrap).collect()
}

fn sorted(mut ids: Vec<usize>) -> Vec<usize> {
    ids.sort_unstable();
    ids
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_epoch_holds_each_record_once_in_equal_shares(
        seed: u64,
        records in prop_oneof![0..20_usize, 0..5000_usize],
        window in prop_oneof![2..12_usize, 2..400_usize],
        batch_size in 1..40_usize,
        workers in 1..9_usize,
    ) {
        let randomizer = ids(seed, records, window);
        let whole = epoch(&*randomizer.loader(AsIs, batch_size * workers).unwrap());
        prop_assert_eq!(sorted(whole.concat()), (0..records).collect::<Vec<_>>());

        let loader = randomizer.loader(AsIs, batch_size).unwrap();
        let mut steps = vec![Vec::new(); whole.len()];
        for worker in 0..workers {
            let share = loader.share(worker, workers).unwrap();
            let batches = epoch(&*share);
            prop_assert_eq!(batches.concat().len(), share.num_items());
            prop_assert!((records / workers..=records.div_ceil(workers)).contains(&share.num_items()));
            for (step, batch) in steps.iter_mut().zip(batches) {
                prop_assert!((1..=batch_size).contains(&batch.len()));
                step.extend(batch);
            }
        }
        prop_assert_eq!(steps, whole);
    }
}

#[test]
fn each_epoch_and_seed_has_its_own_repeatable_order() {
    let orders = |seed| {
        let loader = ids(seed, 500, 16).loader(AsIs, 32).unwrap();
        // As in Burn's strategies, which iterate a copy.
        [(); 3].map(|()| epoch(&*loader.to_device(&devices()[0])))
    };
    assert_eq!(orders(0), orders(0));
    assert_eq!(HashSet::<_>::from_iter(orders(0).into_iter().chain(orders(1))).len(), 6);
}

#[test]
fn as_a_dataset_it_is_the_current_sweep() {
    let randomizer = ids(3, 2000, 128);
    randomizer.set_sweep(2);
    let expected = epoch(&*randomizer.loader(AsIs, 1).unwrap()).concat();
    for index in (0..2000).rev().step_by(37) {
        assert_eq!(randomizer.get(index).unwrap(), expected[index]);
    }
    assert_eq!(
        epoch(&*DataLoaderBuilder::new(AsIs).batch_size(50).build(randomizer)).concat(),
        expected
    );
}

#[test]
fn burns_own_split_holds_each_record_once() {
    let parts = split_dataloader(
        ids(3, 1001, 16).loader(AsIs, 10).unwrap(),
        &vec![devices()[0].clone(); 3],
    );
    for _ in 0..2 {
        let all = parts.iter().flat_map(|part| epoch(&**part)).flatten().collect();
        assert_eq!(sorted(all), (0..1001).collect::<Vec<_>>());
    }
}

#[test]
fn sorted_data_is_mixed_within_each_batch() {
    // 100 classes in order. A full shuffle has 27.5 of them in a batch of 32; a window of 256
    // chunks, an eighth of the data, should lose little of that.
    for (window, at_least) in [(2048, 27.0), (256, 24.0)] {
        let batches = epoch(&*ids(5, 16_000, window).loader(AsIs, 32).unwrap());
        let classes =
            |batch: &Vec<usize>| HashSet::<_>::from_iter(batch.iter().map(|id| id / 160)).len();
        let mean = batches.iter().map(classes).sum::<usize>() as f64 / batches.len() as f64;
        assert!(mean > at_least, "{mean} classes with a window of {window}");
    }
}

#[test]
fn memory_stays_within_the_window() {
    const WINDOW: usize = 128;
    // Each record holds a reference to the token, so its count is the records in memory.
    let token = Arc::new(());
    let source_token = token.clone();
    let read = move |ids: Range<usize>| Ok(vec![source_token.clone(); ids.len()]);
    let loader = config(1, WINDOW)
        .init(Scripted { records: 20_000, read })
        .unwrap()
        .loader(AsIs, 16)
        .unwrap();

    let peak =
        (0..2).flat_map(|_| loader.iter()).map(|_batch| Arc::strong_count(&token)).max().unwrap();
    assert!(peak <= (WINDOW + 4) * CHUNK_RECORDS, "{peak} records");
}

#[test]
fn a_rank_reads_only_its_part_of_the_data() {
    for worker in 0..4 {
        let (loader, read) = counted(20_000, 128, 16);
        epoch(&*loader.share(worker, 4).unwrap());
        assert!((5000..5100).contains(&read.load(SeqCst)), "{read:?} records");
    }
}

#[test]
fn data_that_fits_the_window_is_read_once() {
    let (loader, read) = counted(1000, 128, 16);
    for worker in [0, 1, 0, 1] {
        epoch(&*loader.share(worker, 2).unwrap());
    }
    assert_eq!(read.load(SeqCst), 1000);
}

#[test]
fn the_next_chunks_are_read_ahead() {
    let (sender, reads) = mpsc::channel();
    let read = move |ids: Range<usize>| {
        sender.send(ids.start).ok();
        Ok(ids.collect())
    };
    let randomizer = config(1, 8).init(Scripted { records: 800, read }).unwrap();
    let _first: usize = randomizer.get(0).unwrap();
    // One record was asked for, and the whole window arrives.
    let chunks: HashSet<_> =
        (0..8).map(|_| reads.recv_timeout(Duration::from_secs(30)).unwrap()).collect();
    assert_eq!(chunks.len(), 8);
}

#[test]
fn a_bad_chunk_is_an_error_and_never_a_short_epoch() {
    let fault = Arc::new(Mutex::new(Some("disk on fire")));
    let current = fault.clone();
    let read = move |ids: Range<usize>| match *current.lock().unwrap() {
        Some(message) if ids.contains(&50) => Err(DataError::Source(message.into())),
        None if ids.contains(&50) => Ok(Vec::new()),
        _ => Ok(ids.collect()),
    };
    let loader =
        config(1, 4).init(Scripted { records: 100, read }).unwrap().loader(AsIs, 10).unwrap();
    assert_refused(loader.iter().collect::<Result<Vec<_>, _>>(), &["disk on fire"]);
    *fault.lock().unwrap() = None;
    assert_refused(loader.iter().collect::<Result<Vec<_>, _>>(), &["0 records", "48..56"]);
}

#[test]
fn impossible_settings_are_refused() {
    let source = Scripted { records: 100, read: |ids: Range<usize>| Ok(ids.collect()) };
    assert_refused(config(0, 1).init(source), &["window", "at least 131072"]);
    assert_refused(ids(0, 100, 4).loader(AsIs, 0), &["batch size"]);
    let loader = ids(0, 100, 4).loader(AsIs, 1).unwrap();
    assert_refused(loader.share(2, 2), &["no worker 2"]);
    assert_refused(loader.share(0, 2).unwrap().share(0, 2), &["already"]);
}
