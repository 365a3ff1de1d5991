//! How many threads a process may run without taking cores from the other ranks on its host.

use std::{fs, num::NonZero, thread};

use xxhash_rust::xxh3::xxh3_64;

use super::world::World;

/// The threads that each of this process's `workers` gets. All ranks call it together.
pub(super) fn threads_per_worker(world: &dyn World, workers: usize) -> usize {
    let allowed = thread::available_parallelism().map_or(1, NonZero::get);

    // Without `/proc` all ranks look alike, which errs towards fewer threads.
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let status = read("/proc/self/status");
    let binding =
        status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap_or_default();
    let seat =
        [read("/proc/sys/kernel/hostname").as_str(), binding].map(|text| xxh3_64(text.as_bytes()));
    let seats = world.all_gather(&seat);
    let seats = seats.as_chunks().0;
    let sharing = seats.iter().filter(|&&other| other == seat).count();

    #[cfg(feature = "mpi")]
    if world.ranks() > 1 && seats.iter().position(|other| other[0] == seat[0]) == Some(world.rank())
    {
        let neighbours = seats.iter().filter(|other| other[0] == seat[0]).count();
        warn_if_starved(workers, allowed, super::mpi::host_cores(), neighbours);
    }

    // Rayon's own count follows `RAYON_NUM_THREADS`, or the pool that the caller is in.
    let cores = (allowed / sharing).min(rayon::current_num_threads());
    (cores / workers).max(1)
}

/// Tells the user, once for each host, when `mpirun`'s binding is what holds the threads back.
#[cfg(feature = "mpi")]
fn warn_if_starved(workers: usize, allowed: usize, host_cores: usize, ranks_on_host: usize) {
    static WARNED: std::sync::Once = std::sync::Once::new();
    let crowded = workers > allowed && allowed < host_cores;
    let leaves_cores_idle = allowed == 1 && host_cores >= 2 * ranks_on_host;
    if crowded || leaves_cores_idle {
        WARNED.call_once(|| {
            // Not through the log, which Burn sends to a file.
            eprintln!(
                "warning: this rank is bound to {allowed} of the host's {host_cores} cores, which starves \
                 the threads of its {workers} worker(s). Give mpirun `--bind-to none`, or \
                 `--map-by slot:PE=N` for N cores a rank."
            );
        });
    }
}
