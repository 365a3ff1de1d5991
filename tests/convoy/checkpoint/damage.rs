//! Kills, damaged files, full disks and rivals for a workspace.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tempfile::tempdir;

use super::*;
use crate::{training::*, transports::*};

fn run() -> Run {
    Run::new(local_sgd(2, 3), 24)
}

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn damage_to_any_file_falls_back_to_the_checkpoint_before() {
    let workspace = tempdir().unwrap();
    let (unbroken, newest) =
        (outcome(&run().launch(workspace.path()).unwrap()), folder(workspace.path(), 6));
    let damages: [fn(&Path, Vec<u8>); 3] = [
        |file, _| fs::remove_file(file).unwrap(),
        |file, bytes| fs::write(file, &bytes[..bytes.len() / 2]).unwrap(),
        |file, mut bytes| {
            let digit = bytes.iter().rposition(u8::is_ascii_digit).unwrap();
            bytes[digit] ^= 1;
            fs::write(file, bytes).unwrap();
        },
    ];
    for file in files(&newest) {
        for damage in damages {
            damage(&file, fs::read(&file).unwrap());
            let trained = run().launch(workspace.path()).unwrap();
            assert_eq!((trained.resumed.step, outcome(&trained)), (5, unbroken));
            assert!(
                trained.resumed.skipped[0].contains(file.to_str().unwrap()),
                "{}",
                trained.resumed
            );
        }
    }
    assert!(newest.with_extension("damaged-15").is_dir(), "damaged ones are kept");
}

#[test]
fn only_damaged_checkpoints_are_an_error_but_an_unfinished_one_is_not() {
    let workspace = tempdir().unwrap();
    run().launch(workspace.path()).unwrap();
    rewind(workspace.path(), 1);
    let (only, manifest) =
        (folder(workspace.path(), 1), folder(workspace.path(), 1).join("manifest.json"));
    fs::write(
        &manifest,
        fs::read_to_string(&manifest).unwrap().replace("\"format\": 1", "\"format\": 99"),
    )
    .unwrap();
    assert_refused(run().launch(workspace.path()), &["format 99", "upgrade"]);
    fs::remove_file(manifest).unwrap();
    assert_refused(run().launch(workspace.path()), &["no checkpoint is whole", "step-1"]);
    fs::rename(&only, only.with_extension("partial")).unwrap();
    let resumed = run().launch(workspace.path()).unwrap().resumed;
    assert!(
        resumed.step == 0 && resumed.skipped[0].contains("step-1.partial was never finished"),
        "{resumed}"
    );
}

#[test]
fn a_process_that_dies_at_any_step_ends_on_the_same_bits() {
    let run = Run { epochs: 3, ..run() };
    if let Some(argument) = argument() {
        let (fatal, workspace) = argument
            .split_once(' ')
            .map(|(fatal, workspace)| (fatal.parse::<usize>().unwrap(), workspace))
            .unwrap();
        static BATCHES: AtomicUsize = AtomicUsize::new(0);
        let doomed = move |_: &[usize]| {
            if BATCHES.fetch_add(1, Relaxed) == fatal {
                std::process::abort()
            }
        };
        return drop(
            Run { loader: Arc::new(move || watched_loader(24, 4, doomed)), ..run }
                .launch(Path::new(workspace)),
        );
    }
    let workspace = tempdir().unwrap();
    for fatal in [2, 5, 3, 6, 4] {
        again(&[], &format!("{fatal} {}", workspace.path().display())).unwrap_err();
    }
    let resumed = run.launch(workspace.path()).unwrap();
    assert_eq!(
        (resumed.resumed.step > 0, outcome(&resumed)),
        (true, outcome(&run.launch(tempdir().unwrap().path()).unwrap()))
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_failed_write_is_an_error_that_leaves_earlier_checkpoints_whole() {
    let full: fn(PathBuf) -> _ = |path| std::os::unix::fs::symlink("/dev/full", path);
    // Burn renames its files into place, so only a folder can be in their way.
    for (name, obstacle, cause) in [
        ("worker-0.model.bpk", fs::create_dir as fn(PathBuf) -> _, "directory"),
        ("worker-1.optimizer.bpk", fs::create_dir, "directory"),
        ("manifest.json", full, "No space left"),
    ] {
        let workspace = tempdir().unwrap();
        let partial = folder(workspace.path(), 3).with_extension("partial");
        let fill = move |_: &[usize]| {
            drop(fs::create_dir(&partial).and_then(|()| obstacle(partial.join(name))))
        };
        let filling =
            Run { loader: Arc::new(move || watched_loader(24, 4, fill.clone())), ..run() };
        assert_refused(filling.launch(workspace.path()), &[name, cause]);
        assert_eq!(steps(workspace.path()), [1, 2]);
        assert_eq!(run().launch(workspace.path()).unwrap().resumed.step, 2);
    }
}

#[test]
fn values_that_are_not_finite_stay_off_the_disk() {
    let (workspace, checkpoints) = (tempdir().unwrap(), |path: &Path| {
        CheckpointConfig::new(path.into()).with_every(Every::steps(1))
    });
    // The first step overflows, long before a sync would notice.
    let strategy = local_sgd(2, 100).init().checkpointing(checkpoints(workspace.path()));
    let launched = strategy.launch(
        training(&workspace, loader(400, 4), 1),
        Net::new(0, &devices()[0]),
        updater(Rule::sgd()),
        1e300,
    );
    assert_refused(launched, &["not finite in `hidden."]);
    assert_eq!(files(&workspace.path().join("checkpoints")), Vec::<PathBuf>::new());
}

#[test]
fn only_the_newest_are_kept() {
    let workspace = tempdir().unwrap();
    let strategy = local_sgd(2, 3).init().checkpointing(
        CheckpointConfig::new(workspace.path().into()).with_every(Every::steps(4).with_after(3)),
    );
    strategy
        .launch(
            training(&workspace, loader(40, 4), 2),
            Net::new(0, &devices()[0]),
            updater(Rule::sgd()),
            0.01,
        )
        .unwrap();
    assert_eq!(
        (steps(workspace.path()), files(&workspace.path().join("checkpoints")).len()),
        (vec![7, 10], 2)
    );
}

#[test]
fn two_runs_cannot_share_a_workspace() {
    let workspace = tempdir().unwrap();
    let (path, rival) = (workspace.path().to_owned(), std::sync::Once::new());
    let rival = Arc::new(move |_: &[usize]| {
        rival.call_once(|| assert_refused(run().launch(&path), &["another job is using"]))
    });
    let watched = move || -> Arc<dyn DataLoader<Batch>> {
        let rival = rival.clone();
        watched_loader(24, 4, move |ids| {
            std::thread::scope(|scope| drop(scope.spawn(|| rival(ids))))
        })
    };
    Run { loader: Arc::new(watched), ..run() }.launch(workspace.path()).unwrap();
}

#[test]
#[cfg(feature = "mpi")]
fn ranks_that_do_not_share_the_workspace_are_refused() {
    if as_rank().is_none() {
        return drop(mpirun(2, &[], "").unwrap());
    }
    assert_refused(run().launch(tempdir().unwrap().path()), &["shared file system"]);
}

/// `tests/fixtures/checkpoint` was written by the first release, and must never be made anew.
#[test]
fn the_first_format_opens() {
    let run = Run {
        every: Every::steps(2),
        ..Run::new(local_sgd(2, 3).with_method(burn_convoy::train::SyncMethod::diloco()), 24)
    };
    let (workspace, fixture) = (
        tempdir().unwrap(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint"),
    );
    let unbroken = run.launch(workspace.path()).unwrap();
    rewind(workspace.path(), 4);
    for file in files(&fixture) {
        fs::copy(&file, folder(workspace.path(), 4).join(file.file_name().unwrap())).unwrap();
    }
    let resumed = run.launch(workspace.path()).unwrap();
    assert_eq!(resumed.resumed.step, 4);
    assert_close(&weights(&resumed.model), &weights(&unbroken.model), 1e-3);
}
