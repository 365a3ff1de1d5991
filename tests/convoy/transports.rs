//! Runs a test on threads and, with the `mpi` feature, by starting this binary again under `mpirun`.

use std::{env, fs, path::Path, process::Command, thread};

use burn_convoy::{Process, optim::Rule, train::LocalSgdConfig};

use crate::{support::*, training::updater};

const ARGUMENT: &str = "CONVOY_TEST_ARGUMENT";
const OVER_TCP: &[&str] = &["--mca", "pml", "ob1", "--mca", "btl", "tcp,self"];

/// The argument that this process was started with, if a test started it.
pub fn argument() -> Option<String> {
    env::var(ARGUMENT).ok()
}

/// This rank and its [`argument`].
pub fn as_rank() -> Option<(usize, String)> {
    argument().map(|argument| (Process::current().unwrap().rank, argument))
}

/// Runs the calling test in a new process, with `launcher` in front. Gives all that it printed, as
/// an error if it failed.
pub fn again(launcher: &[&str], argument: &str) -> Result<String, String> {
    let output = Command::new("env")
        .args(launcher)
        .arg(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env(ARGUMENT, argument)
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(!printed.contains("time limit"), "the job hung: {printed}");
    if output.status.success() { Ok(printed) } else { Err(printed) }
}

pub fn mpirun(ranks: usize, options: &[&str], argument: &str) -> Result<String, String> {
    let launcher = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--timeout",
        "300",
        "-n",
        &ranks.to_string(),
    ];
    let loopback = ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl_tcp_if_include", "lo"];
    let binding = if options.contains(&"--bind-to") { &[][..] } else { &["--bind-to", "none"] };
    again(&[&launcher[..], &loopback, binding, options].concat(), argument)
}

/// The outcomes of the calling test on ranks over shared memory, on ranks over TCP, and on threads
/// within two ranks. Each rank's argument is its number of threads. Each process takes long to
/// start a GPU, which sees nothing of the transport, so a named device gets only one of them.
fn on_ranks(workers: usize) -> impl Iterator<Item = Result<String, String>> {
    let layouts = [(workers, &[][..]), (workers, OVER_TCP), (2, &[])].into_iter().enumerate();
    let usable = layouts.filter(move |(index, _)| {
        cfg!(feature = "mpi") && (*index < 2 || workers.is_multiple_of(2) && workers > 2)
    });
    let usable = usable.rev().take(if named_device().is_some() { 1 } else { usize::MAX });
    usable.map(move |(_, (ranks, options))| mpirun(ranks, options, &(workers / ranks).to_string()))
}

/// Runs `test` with so many workers in all on each transport. It gets the threads of its process.
pub fn on_every_transport(workers: usize, test: impl Fn(usize)) {
    if let Some((_, threads)) = as_rank() {
        return test(threads.parse().unwrap());
    }
    test(workers);
    on_ranks(workers)
        .for_each(|outcome| drop(outcome.unwrap_or_else(|printed| panic!("{printed}"))));
}

/// Checks that `job` ends its processes with a failure and these phrases on each transport.
pub fn fails_on_every_transport<T, E: std::fmt::Display>(
    workers: usize,
    phrases: &[&str],
    job: impl Fn(usize) -> Result<T, E>,
) {
    if let Some((_, threads)) = as_rank() {
        return drop(job(threads.parse().unwrap()).map_err(|error| panic!("{error}")));
    }
    for outcome in [again(&[], &workers.to_string())].into_iter().chain(on_ranks(workers)) {
        assert_refused(outcome, phrases);
    }
}

/// Runs `work` on rank 0, while the other ranks wait.
pub fn on_first_rank(work: impl FnOnce()) {
    let meet = || {
        LocalSgdConfig::new()
            .run(Net::new(0, &devices()[0]), updater(Rule::sgd()), |_, _| Ok(()))
            .unwrap()
    };
    meet();
    (Process::current().unwrap().rank == 0).then(work);
    meet();
}

/// Gives `work` a new folder, the same on all ranks.
pub fn in_shared_folder<T>(work: impl FnOnce(&Path) -> T) -> T {
    let name =
        format!("convoy-{}-{}", Process::current().unwrap().job, thread::current().name().unwrap());
    let folder = env::temp_dir().join(name.replace(':', "-"));
    on_first_rank(|| fs::create_dir(&folder).unwrap());
    let outcome = work(&folder);
    on_first_rank(|| fs::remove_dir_all(&folder).unwrap());
    outcome
}
