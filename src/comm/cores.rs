//! How many threads a process may run without taking cores from the other ranks on its host.

use std::{fs, num::NonZero, sync::Once, thread};

use xxhash_rust::xxh3::xxh3_64;

use super::world::{Link, announced_ranks};

/// What a process has of its host.
pub(super) struct Seating {
    pub threads_per_worker: usize,
    /// The ranks before this one on the same host.
    pub rank_on_host: usize,
}

/// All ranks call it together.
pub(super) fn seating(link: Link, workers: usize) -> Seating {
    // Without `/proc` all ranks look alike, which errs towards fewer threads.
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let status = read("/proc/self/status");
    let mask =
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed:")).unwrap_or_default();
    let seat =
        [read("/proc/sys/kernel/hostname").as_str(), mask].map(|text| xxh3_64(text.as_bytes()));
    let seats = link.all_gather(&seat);
    let seats = seats.as_chunks().0;

    let on_this_host = |other: &[u64; 2]| other[0] == seat[0];
    let rank_on_host = seats[..link.rank()].iter().filter(|other| on_this_host(other)).count();
    if announced_ranks().is_some() && rank_on_host == 0 {
        let bound =
            mask.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum::<u32>();
        // One line for each core, after one for their total.
        let host_cores =
            read("/proc/stat").lines().filter(|line| line.starts_with("cpu")).skip(1).count();
        let ranks = seats.iter().filter(|other| on_this_host(other)).count();
        warn_if_starved(workers, bound as usize, host_cores, ranks);
    }

    let allowed = thread::available_parallelism().map_or(1, NonZero::get);
    let sharing = seats.iter().filter(|&&other| other == seat).count();
    // Rayon's own count follows `RAYON_NUM_THREADS`, or the pool that the caller is in.
    let cores = (allowed / sharing).min(rayon::current_num_threads());
    Seating { threads_per_worker: (cores / workers).max(1), rank_on_host }
}

/// Tells the user when `mpirun`'s binding is what holds the threads back.
fn warn_if_starved(workers: usize, bound: usize, host_cores: usize, ranks_on_host: usize) {
    static WARNED: Once = Once::new();
    let crowded = workers > bound && bound < host_cores;
    let leaves_cores_idle = bound == 1 && host_cores >= 2 * ranks_on_host;
    if crowded || leaves_cores_idle {
        // Not through the log, which Burn sends to a file.
        WARNED.call_once(|| {
            eprintln!(
                "warning: this rank is bound to {bound} of the host's {host_cores} cores, which \
                 starves the threads of its {workers} worker(s). Give mpirun `--bind-to none`, or \
                 `--map-by slot:PE=N` for N cores a rank; give srun `--cpus-per-task`."
            );
        });
    }
}
