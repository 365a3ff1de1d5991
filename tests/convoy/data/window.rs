use std::{collections::HashSet, sync::mpsc, thread, time::Duration};

use burn::data::dataset::Dataset;

use super::*;

/// Each record holds a reference to the token, so its count is the records in memory.
struct Tokens(Arc<()>);

impl ChunkSource for Tokens {
    type Item = Arc<()>;

    fn extent(&self) -> Extent {
        counting(20_000).extent()
    }

    fn read(&self, records: Range<usize>) -> Result<Records<Arc<()>>, DataError> {
        Ok(records.map(|_| self.0.clone()).collect())
    }
}

#[test]
fn memory_stays_within_a_window_of_any_unit() {
    const CHUNKS: usize = 128;
    for window in [
        Window::Bytes(CHUNKS * CHUNK_BYTES),
        Window::Chunks(CHUNKS),
        Window::Samples(CHUNKS * CHUNK_RECORDS),
    ] {
        let token = Arc::new(());
        let config =
            BlockRandomizerConfig::new(1).with_window(window).with_prefetch_threads(Some(2));
        let loader = config.init(Tokens(token.clone())).unwrap().loader(AsIs, 16).unwrap();
        let held = (0..2).flat_map(|_| loader.iter()).map(|_batch| Arc::strong_count(&token));
        let peak = held.max().unwrap() / CHUNK_RECORDS;
        assert!((CHUNKS / 3..=CHUNKS + 4).contains(&peak), "{peak} chunks in {window:?}");
    }
}

#[test]
fn a_rank_reads_only_its_part_of_the_data() {
    for (workers, at_most) in [(2, 1.02), (3, 1.2), (4, 1.02), (6, 1.35), (8, 1.03), (16, 1.05)] {
        for worker in [0, workers / 2] {
            let config = config(1, 2048).with_prefetch_threads(Some(0));
            let loader = config.init(counting(40_000)).unwrap().loader(AsIs, 32).unwrap();
            epoch(&*loader.share(worker, workers).unwrap());
            let shares = (loader.statistics().records_loaded * workers) as f64 / 40_000.0;
            assert!((0.99..at_most).contains(&shares), "{shares} shares on one of {workers} ranks");
        }
    }
}

#[test]
fn threads_in_step_share_their_chunks() {
    let config = config(1, 8).with_prefetch_threads(Some(0));
    let loader = config.init(counting(800)).unwrap().loader(AsIs, 2).unwrap();
    let shares = [0, 1, 2, 3].map(|worker| loader.share(worker, 4).unwrap());
    let mut epochs = shares.each_ref().map(|share| share.iter());
    while epochs.iter_mut().filter_map(Iterator::next).count() > 0 {}
    assert_eq!(loader.statistics().chunks_loaded, 100);
}

#[test]
fn data_that_fits_the_window_is_read_once() {
    let loader = ids(1, 1000, 128).loader(AsIs, 16).unwrap();
    for worker in [0, 1, 0, 1] {
        epoch(&*loader.share(worker, 2).unwrap());
    }
    assert_eq!(loader.statistics().records_loaded, 1000);
}

#[test]
fn the_next_chunks_are_read_ahead() {
    let (sender, reads) = mpsc::channel();
    let read = move |ids: Range<usize>| {
        sender.send(ids.start).ok();
        Ok(ids.collect())
    };
    let randomizer = config(1, 8).init(Scripted { records: 800, read }).unwrap();
    randomizer.get(0).unwrap();
    // One record was asked for, and the whole window arrives.
    let chunks: HashSet<_> =
        (0..8).map(|_| reads.recv_timeout(Duration::from_secs(30)).unwrap()).collect();
    assert_eq!(chunks.len(), 8);
}

#[test]
fn time_spent_waiting_for_chunks_is_counted() {
    const DELAY: Duration = Duration::from_millis(2);
    let read = |ids: Range<usize>| {
        thread::sleep(DELAY);
        Ok(ids.collect())
    };
    let config = config(1, 4).with_prefetch_threads(Some(0));
    let loader = config.init(Scripted { records: 80, read }).unwrap().loader(AsIs, 8).unwrap();
    epoch(&*loader);
    assert!(loader.statistics().waiting >= 10 * DELAY);
}

#[test]
fn ten_billion_records_start_and_resume_by_reading_a_few_chunks() {
    let open = || {
        let config = BlockRandomizerConfig::new(0).with_prefetch_threads(Some(0));
        config
            .with_epoch_size(EpochSize::Samples(1_000_000_000))
            .init(counting(10_000_000_000))
            .unwrap()
    };
    let loader = open().loader(AsIs, 64).unwrap();
    loader.set_epoch(9);
    let batch = loader.iter().next().unwrap().unwrap();
    assert!(batch.iter().any(|&id| id > 1 << 32));
    assert!(loader.statistics().chunks_loaded <= 64);
}
