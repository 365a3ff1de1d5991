//! The Rust contestants of `benches/gpu-bundle`. One run times one of them once, in milliseconds.

#![allow(dead_code, reason = "the cases are shared with the CPU's, which has more")]

#[path = "workloads/sparse.rs"]
mod sparse;
#[path = "workloads/step.rs"]
mod step;
#[path = "workloads/timing.rs"]
mod timing;

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [device, shrink, case, contestant] = &arguments[..] else {
        println!(
            "Run benches/gpu-bundle, which calls this program with DEVICE SHRINK CASE CONTESTANT."
        );
        return Ok(());
    };
    let device = burn_convoy::open_device(device).map_err(|error| error.to_string())?;
    let stage = timing::Stage { device: device.autodiff(), shrink: shrink.parse()? };
    let figure = match case.split_once('-') {
        Some(("step", case)) => step::milliseconds(case, contestant, stage),
        Some(("sparse", case)) => sparse::milliseconds(case, contestant, stage),
        _ => Err(format!("unknown case {case}").into()),
    }?;
    println!("{figure:.3}");
    Ok(())
}
