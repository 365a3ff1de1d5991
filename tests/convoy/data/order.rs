use std::{collections::HashSet, thread, time::Duration};

use burn::data::dataloader::split::split_dataloader;
use proptest::prelude::*;

use super::*;
use crate::support::{assert_refused, devices};

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn an_epoch_holds_each_record_once_in_equal_shares(
        seed: u64,
        shuffle: bool,
        records in prop_oneof![0..20_usize, 0..5000_usize],
        window in prop_oneof![2..12_usize, 2..400_usize],
        batch_size in 1..40_usize,
        workers in 1..9_usize,
    ) {
        let randomizer = config(seed, window).with_shuffle(shuffle).init(counting(records)).unwrap();
        let whole = randomizer.loader(AsIs, batch_size * workers).unwrap();
        let loader = randomizer.loader(AsIs, batch_size).unwrap();
        let expected = step_ids(&whole, 1);
        prop_assert_eq!(sorted(expected.concat()), all(records));
        prop_assert_eq!(step_ids(&loader, workers), expected);

        for step in steps(&loader, workers) {
            let sizes: Vec<_> = step.iter().map(Vec::len).collect();
            prop_assert!(sizes.iter().all(|size| size.abs_diff(sizes[0]) <= 1 && *size <= batch_size));
        }
        for share in (0..workers).map(|worker| loader.share(worker, workers).unwrap()) {
            prop_assert_eq!(epoch(&*share).concat().len(), share.num_items());
            prop_assert!((records / workers..=records.div_ceil(workers)).contains(&share.num_items()));
        }
    }

    #[test]
    fn uneven_and_empty_blocks_lose_nothing(
        seed: u64,
        blocks in prop::collection::vec(prop_oneof![0..4_usize, 0..300_usize], 0..90),
        window in 2..100_usize,
        workers in 1..6_usize,
    ) {
        let records = blocks.iter().sum();
        let randomizer = config(seed, window).init(Blocks(blocks)).unwrap();
        let loader = randomizer.loader(AsIs, BatchSize::global(24, Unit::Sequences)).unwrap();
        prop_assert_eq!(sorted(step_ids(&loader, workers).concat()), all(records));
        prop_assert_eq!(step_ids(&loader, workers), step_ids(&loader, 1));
    }

    #[test]
    fn epochs_in_samples_lie_end_to_end_on_the_sweeps(
        epoch_size in 1..500_usize,
        batch_size in 1..50_usize,
        cross_sweeps: bool,
    ) {
        const RECORDS: usize = 101;
        let by_sweeps = config(4, 4).with_epoch_size(EpochSize::Sweeps(15));
        let timeline = epoch(&*by_sweeps.init(counting(RECORDS)).unwrap().loader(AsIs, 7).unwrap()).concat();
        let config = config(4, 4).with_epoch_size(EpochSize::Samples(epoch_size));
        let randomizer = config.with_cross_sweeps(cross_sweeps).init(counting(RECORDS)).unwrap();
        let loader = randomizer.loader(AsIs, batch_size).unwrap();

        let mut position = 0;
        for batch in (0..3).flat_map(|_| epoch(&*loader)) {
            let to_sweep_end = if cross_sweeps { usize::MAX } else { RECORDS - position % RECORDS };
            let size = batch_size.min(to_sweep_end).min(epoch_size - position % epoch_size);
            prop_assert_eq!(&batch, &timeline[position..position + size]);
            position += size;
        }
        prop_assert_eq!(position, 3 * epoch_size);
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
fn prefetching_and_its_timing_never_change_the_order() {
    let order = |threads| {
        let read = |ids: Range<usize>| {
            thread::sleep(Duration::from_micros(ids.start as u64 * 37 % 900));
            Ok(ids.collect())
        };
        let config = config(2, 6).with_prefetch_threads(Some(threads));
        epoch(&*config.init(Scripted { records: 101, read }).unwrap().loader(AsIs, 4).unwrap())
    };
    assert!((1..=8).all(|threads| order(threads) == order(0)));
}

#[test]
fn unshuffled_data_comes_in_stored_order_in_every_epoch() {
    let config = BlockRandomizerConfig::unshuffled().with_window(Window::Chunks(4));
    let loader = config.init(counting(499)).unwrap().loader(AsIs, 16).unwrap();
    assert_eq!([epoch(&*loader).concat(), epoch(&*loader).concat()], [all(499), all(499)]);
}

#[test]
fn nobody_starves_when_there_is_one_chunk() {
    let loader = config(0, 4).init(Blocks(vec![1000])).unwrap().loader(AsIs, 5).unwrap();
    assert!(steps(&loader, 4).iter().all(|step| step.iter().map(Vec::len).eq([5; 4])));
}

#[test]
fn burns_own_split_holds_each_record_once() {
    let loader = ids(3, 1001, 16).loader(AsIs, 10).unwrap();
    let parts = split_dataloader(loader, &vec![devices()[0].clone(); 3]);
    for _ in 0..2 {
        assert_eq!(
            sorted(parts.iter().flat_map(|part| epoch(&**part)).flatten().collect()),
            all(1001)
        );
    }
}

#[test]
fn sorted_data_is_mixed_within_each_workers_batch() {
    // 100 classes in order. A full shuffle has 27.5 of them in a batch of 32; a window of 256
    // chunks, an eighth of the data, should lose little of that.
    for (window, workers, at_least) in
        [(2048, 1, 27.0), (2048, 4, 26.0), (256, 1, 24.0), (256, 4, 19.0)]
    {
        let batches = steps(&ids(5, 16_000, window).loader(AsIs, 32).unwrap(), workers).concat();
        let classes =
            |batch: &Vec<usize>| HashSet::<_>::from_iter(batch.iter().map(|id| id / 160)).len();
        let mean = batches.iter().map(classes).sum::<usize>() as f64 / batches.len() as f64;
        assert!(mean > at_least, "{mean} classes with a window of {window} on {workers} workers");
    }
}

#[test]
fn impossible_settings_are_refused() {
    assert_refused(config(0, 1).init(counting(100)), &["window", "at least 131072"]);
    for size in [EpochSize::Samples(0), EpochSize::Sweeps(0), EpochSize::Sweeps(usize::MAX / 8)] {
        assert_refused(config(0, 4).with_epoch_size(size).init(counting(100)), &["an epoch of"]);
    }
    assert_refused(ids(0, 100, 4).loader(AsIs, 0), &["batch size"]);
    let loader = ids(0, 100, 4).loader(AsIs, BatchSize::global(3, Unit::Sequences)).unwrap();
    assert_refused(loader.share(2, 2), &["no worker 2"]);
    assert_refused(loader.share(0, 4), &["global batch size of 3", "4 workers"]);
    assert_refused(loader.share(0, 2).unwrap().share(0, 2), &["already"]);
}
