//! The Rust contestants of `benches/compare`. One run times one of them once, and prints the figure.

mod load;
#[path = "../../examples/fashion_mnist/model.rs"]
mod model;
mod step;
mod train;

use std::{error::Error, path::Path};

use burn_convoy::Process;
use model::Architecture;

type Outcome = Result<f64, Box<dyn Error>>;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [case, contestant, data] = &arguments[..] else {
        println!("Run benches/compare, which calls this program with CASE CONTESTANT DATA_DIR.");
        return Ok(());
    };
    let figure = match case.as_str() {
        "train-mlp" => train::samples_per_second(Architecture::Mlp, contestant, Path::new(data)),
        "train-cnn" => train::samples_per_second(Architecture::Cnn, contestant, Path::new(data)),
        "step-large" => step::milliseconds(25, 1 << 20, contestant),
        "step-small" => step::milliseconds(200, 4096, contestant),
        "load" | "load-ceiling" | "load-parquet" | "load-ctf" | "load-csv" | "load-dataset" => {
            load::samples_per_second(case, contestant, Path::new(data))
        }
        "parse-ctf" => load::ctf_megabytes_per_second(contestant, Path::new(data)),
        "seek" => load::seek_milliseconds(contestant),
        "load-memory" => load::peak_megabytes(contestant),
        _ => Err(format!("unknown case {case}").into()),
    }?;
    if Process::current()?.rank == 0 {
        println!("{figure}");
    }
    Ok(())
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}
