//! The Rust contestants of `benches/compare`. One run times one of them once, and prints the figure.

mod accuracy;
mod average;
mod batch_norm;
mod checkpoint;
mod growth;
mod job;
mod load;
#[path = "../../examples/fashion_mnist/model.rs"]
mod model;
#[cfg(feature = "mpi")]
mod server;
mod sparse;
mod step;
mod timing;
mod train;

use std::{error::Error, fs, path::Path};

use burn_convoy::Process;
use timing::{Outcome, Stage, median, timed};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [case, contestant, data] = &arguments[..] else {
        println!("Run benches/compare, which calls this program with CASE CONTESTANT DATA_DIR.");
        return Ok(());
    };
    let data = Path::new(data);
    if case == "accuracy" {
        println!("{:?}", accuracy::percentages(contestant, data)?);
        return Ok(());
    }
    let figure = match case.split_once('-').unwrap_or((case, "")) {
        ("train", case) => train::samples_per_second(case, contestant, data),
        ("step", "underflow") => step::underflow_milliseconds(contestant),
        ("step", case) => step::milliseconds(case, contestant, Stage::cpu()),
        ("sparse", case) => sparse::milliseconds(case, contestant, Stage::cpu()),
        ("average", "memory") => average::peak_megabytes(contestant),
        ("average", case) => average::milliseconds(case, contestant),
        ("batchnorm", "") => batch_norm::single_pass_milliseconds(contestant, data),
        ("batchnorm", "layers") => batch_norm::layers_milliseconds(contestant, data),
        ("batchnorm", "memory") => batch_norm::peak_megabytes(contestant, data),
        ("load", "memory") => load::peak_megabytes(contestant),
        ("load", _) => load::samples_per_second(case, contestant, data),
        ("parse", "ctf") => load::ctf_megabytes_per_second(contestant, data),
        ("growth", "") => growth::milliseconds(contestant, data).and_then(|milliseconds| {
            if Process::current()?.rank == 0 {
                println!("{}", peak_megabytes()?);
            }
            Ok(milliseconds)
        }),
        ("job", "") => job::samples_per_second(contestant, data),
        ("job", "net") => job::net_samples_per_second(contestant, data),
        ("checkpoint", "") => checkpoint::milliseconds(contestant),
        #[cfg(feature = "mpi")]
        ("server", "") => return server::print_milliseconds(contestant),
        ("seek", "") => load::seek_milliseconds(contestant),
        _ => Err(format!("unknown case {case}").into()),
    }?;
    if Process::current()?.rank == 0 {
        println!("{figure}");
    }
    Ok(())
}

/// The process's peak resident memory so far.
fn peak_megabytes() -> Outcome {
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(peak.ok_or("no peak in /proc/self/status")?.trim().parse::<f64>()? * 1024.0 / 1e6)
}
