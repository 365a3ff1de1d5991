use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use proptest::prelude::*;

use super::*;
use crate::support::assert_refused;

#[test]
fn a_bad_chunk_is_an_error_and_the_next_iterator_tries_it_again() {
    let attempt = Arc::new(AtomicUsize::new(0));
    let current = attempt.clone();
    let read = move |ids: Range<usize>| match current.load(SeqCst) {
        0 if ids.contains(&50) => Err(DataError::Source("disk on fire".into())),
        1 if ids.contains(&50) => Ok(Records::default()),
        2 if ids.contains(&50) => panic!("cursed decoder"),
        _ => Ok(ids.collect()),
    };
    let loader =
        config(1, 4).init(Scripted { records: 100, read }).unwrap().loader(AsIs, 10).unwrap();
    let mut delivered = Vec::new();
    for phrases in [&["disk on fire"][..], &["0 records", "48..56"], &["cursed decoder", "48..56"]]
    {
        assert_refused(
            loader.iter().try_for_each(|batch| batch.map(|ids| delivered.extend(ids))),
            phrases,
        );
        attempt.fetch_add(1, SeqCst);
    }
    delivered.extend(epoch(&*loader).concat());
    assert_eq!(sorted(delivered), all(100));
}

#[test]
fn invalid_records_are_skipped_up_to_a_budget_that_a_resume_keeps() {
    let loader = |budget| {
        let read = |ids: Range<usize>| {
            let mut records = Records::default();
            ids.for_each(|id| {
                records.push(if id < 3 { Err(DataError::Source("smudged".into())) } else { Ok(id) })
            });
            Ok(records)
        };
        let config = BlockRandomizerConfig::unshuffled().with_max_invalid(budget);
        config.init(Scripted { records: 6, read }).unwrap().loader(AsIs, 2).unwrap()
    };
    let generous = loader(3);
    assert_eq!(
        [epoch(&*generous), epoch(&*generous)],
        [[vec![3], vec![4, 5]], [vec![3], vec![4, 5]]]
    );
    assert_refused(loader(0).iter().next().unwrap(), &["smudged", "max_invalid"]);

    let (strict, resumed) = (loader(2), loader(2));
    assert_refused(strict.iter().next().unwrap(), &["smudged", "2 such records"]);
    resumed.load_state(&strict.state()).unwrap();
    assert_refused(resumed.iter().next().unwrap(), &["smudged"]);
}

#[test]
fn a_file_that_is_cut_swapped_or_deleted_while_open_is_named() {
    let damages: [fn(&Path, &Path) -> std::io::Result<()>; 3] = [
        |_, victim| fs::write(victim, "3,5\n"),
        |other, victim| fs::copy(other, victim).map(drop),
        |_, victim| fs::remove_file(victim),
    ];
    for damage in damages {
        let folder = Folder::new();
        let files =
            [folder.write("first.csv", "1,5\n2,7\n"), folder.write("second.csv", "3,5\n4,7\n")];
        // As if it had been written long ago: clocks of file systems are coarse.
        fs::File::open(&files[1]).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        let source = CsvConfig::new().open(&files).unwrap();
        damage(&files[0], &files[1]).unwrap();
        assert_refused(read(source), &["second.csv"]);
    }
}

#[test]
fn several_readers_leave_nothing_beside_the_data() {
    let folder = Folder::new();
    let file = folder.write("data.csv.gz", gzip(b"1,5\n2,7\n"));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert_eq!(read(CsvConfig::new().open([&file]).unwrap()).unwrap().len(), 2)
            });
        }
    });
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

/// `original` with a few bytes overwritten, inserted or cut off.
fn mutations(original: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), prop::sample::select(&b"019|:#,;\"\t\r\n .-e()'"[..])];
    prop::collection::vec((0..original.len(), 0..8, byte), 1..5).prop_map(move |edits| {
        let mut bytes = original.clone();
        for (at, edit, byte) in edits {
            let at = at.min(bytes.len());
            match edit {
                0 => bytes.truncate(at),
                1 | 2 => bytes.insert(at, byte),
                _ => bytes.get_mut(at).into_iter().for_each(|old| *old = byte),
            }
        }
        bytes
    })
}

/// Any content gives all the records that were announced, or an error that names the file.
fn assert_read_or_named(content: &[u8], open: impl Fn(PathBuf) -> Result<FileSource, DataError>) {
    let folder = Folder::new();
    let outcome: Outcome<()> =
        open(folder.write("fuzzed", content)).map_err(Into::into).and_then(|source| {
            let (announced, streams) = (source.extent().records(), source.streams().to_vec());
            let sequences = read(source)?;
            streams
                .iter()
                .for_each(|stream| assert_eq!(column(&sequences, &stream.name).len(), announced));
            Ok(())
        });
    if let Err(error) = outcome.map_err(|error| error.to_string()) {
        assert!(error.contains("fuzzed") && !error.contains("panicked"), "{error}");
    }
}

proptest! {
    // `PROPTEST_CASES` turns this into a long run.
    #![proptest_config(seeded(400))]

    #[test]
    fn fuzzed_csv(content in mutations(b"label,a,b\r\n1,2.5,-3e2\r\n\r\n\"4\", 5 ,.6\r\n7,8,9".into())) {
        assert_read_or_named(&content, |path| CsvConfig::new().open([path]));
    }

    #[test]
    fn fuzzed_ctf(content in mutations(b"0 |a 1 2 |b 3:1 |# note\n0 |a 3.5\n|a 1 1\n1\t|b 0:2 4:-1|a 5 6\n2 |a |b".into())) {
        let streams = vec![StreamConfig::dense("a", 2), StreamConfig::sparse("b", 5)];
        assert_read_or_named(&content, |path| CtfConfig::new(streams.clone()).open([path]));
    }

    #[test]
    fn fuzzed_npy(content in mutations(fs::read(fixture("fortran.npy")).unwrap())) {
        assert_read_or_named(&content, |path| FileSource::npy([("x", path)]));
    }

    #[test]
    fn fuzzed_idx(content in mutations(b"\0\0\x0b\x02\0\0\0\x02\0\0\0\x01abcd".into())) {
        assert_read_or_named(&content, |path| FileSource::idx([("x", path)]));
    }
}
