//! A push and a pull of 26 million parameters with AdamW, between a worker's rank and a server's.

use std::{error::Error, time::Instant};

use burn_convoy::{
    optim::{Rule, UpdaterConfig},
    train::{LocalSgdConfig, SyncMethod, Topology},
};
use mpi::traits::*;

use crate::{median, step::Parameters, timed};

const TENSORS: usize = 25;
const ELEMENTS: usize = 1 << 20;
const REPEATS: usize = 15;

pub fn print_milliseconds(contestant: &str) -> Result<(), Box<dyn Error>> {
    let (model, mut updater) =
        (Parameters::random(TENSORS, ELEMENTS), UpdaterConfig::new(Rule::adamw()).init()?);
    if contestant == "convoy" {
        let config =
            LocalSgdConfig::new().with_method(SyncMethod::Servers(Topology::sandblaster()));
        config.run(model, updater, |mut model, optimizer| {
            let mut times = Vec::new();
            while optimizer.worker() == 0 && times.len() < REPEATS {
                let (grads, start) = (model.gradients(0.5), Instant::now());
                model = optimizer.step(1e-3, model, grads, 1)?;
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
            if !times.is_empty() {
                println!("{}", median(times));
            }
            Ok(optimizer.finish_epoch(model, || 1e-3)?)
        })?;
        return Ok(());
    }

    let universe = mpi::initialize().ok_or("MPI is already initialized")?;
    let (world, mut buffers) = (universe.world(), vec![vec![1.0_f32; ELEMENTS]; TENSORS]);
    let other = world.process_at_rank(1 - world.rank());
    let there_and_back = |(), ()| {
        for sender in [0, 1] {
            for buffer in &mut buffers {
                if world.rank() == sender {
                    other.send(&buffer[..]);
                } else {
                    other.receive_into(&mut buffer[..]);
                }
            }
        }
    };
    let transfers = timed(REPEATS, (), |()| world.barrier(), there_and_back);
    if world.rank() == 0 {
        let step = timed(
            REPEATS,
            model,
            |model| model.gradients(0.5),
            |model, grads| updater.step(1e-3, model, grads),
        );
        println!("{}", transfers + step);
    }
    Ok(())
}
