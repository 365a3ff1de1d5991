//! One sync of 26 million parameters, from module to module.

use std::time::Instant;

use burn::optim::{GradientsParams, SgdConfig};
use burn_convoy::train::{LocalSgdConfig, Period, SyncMethod};

use crate::{Outcome, median, step::Parameters};

const PARAMETERS: usize = 25 << 20;

pub fn milliseconds(case: &str, contestant: &str) -> Outcome {
    let workers = match contestant {
        _ if case.is_empty() => 1,
        "convoy 16 workers" => 16,
        _ => 2,
    };
    syncs(
        LocalSgdConfig::new().with_workers(workers),
        if contestant == "convoy 2000 tensors" { 2000 } else { 25 },
    )
}

/// Beyond the replicas of 16 workers.
pub fn peak_megabytes(contestant: &str) -> Outcome {
    let method =
        if contestant == "convoy diloco" { SyncMethod::diloco() } else { SyncMethod::Average };
    syncs(LocalSgdConfig::new().with_workers(16).with_method(method), 25)?;
    Ok(crate::peak_megabytes()? - (16 * PARAMETERS * size_of::<f32>()) as f64 / 1e6)
}

fn syncs(config: LocalSgdConfig, tensors: usize) -> Outcome {
    let model = Parameters::random(tensors, PARAMETERS / tensors);
    let times = config.with_period(Period::Steps(1)).run(
        model,
        SgdConfig::new().init(),
        |mut model, optimizer| {
            let mut times = Vec::new();
            for _ in 0..15 {
                // All start together. A step without gradients is only its sync.
                optimizer.sum(0.0)?;
                let start = Instant::now();
                model = optimizer.step(0.0, model, GradientsParams::new(), 1)?;
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
            Ok(median(times))
        },
    )?;
    Ok(times[0])
}
