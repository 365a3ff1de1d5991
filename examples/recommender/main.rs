//! Trains two large embedding tables on generated clicks, beside Burn's own `Embedding` and `Adam`.
//!
//! ```sh
//! cargo run --release --example recommender -- --help
//! ```

mod clicks;
mod model;

use std::{error::Error, num::NonZero, time::Instant};

use burn::{
    nn::Embedding,
    optim::{AdamConfig, GradientsParams},
    prelude::*,
};
use burn_convoy::optim::{IdleRows, Rule, SparseEmbedding, Updater, UpdaterConfig};
use clap::Parser;
use clicks::Clicks;
use model::{Recommender, Table};

const LR: f64 = 0.01;
/// Burn's steps are slow, so the comparison is of the first few.
const FIRST_STEPS: usize = 10;

/// Trains a recommender with sparse tables, and shows its step time beside Burn's.
#[derive(Parser)]
struct Options {
    /// The users, and the items
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..=i32::MAX as i64))]
    rows: u32,
    /// The numbers in each of their vectors
    #[arg(long, default_value = "32")]
    width: NonZero<usize>,
    /// The clicks of a step
    #[arg(long, default_value = "1024")]
    batch_size: NonZero<usize>,
    /// The steps that the sparse tables take after the comparison
    #[arg(long, default_value_t = 1000)]
    steps: usize,
}

fn main() -> Result<(), Box<dyn Error>> {
    let (options, device) = (Options::parse(), burn_convoy::open_device("default")?.autodiff());
    let adam = UpdaterConfig::new(Rule::adam());
    let all_steps = FIRST_STEPS + options.steps;
    println!("{:<30}{:>8}{:>10}{:>12}", "", "steps", "loss", "ms a step");
    train::<Embedding>(
        "Burn's Embedding and Adam",
        AdamConfig::new().init().into(),
        FIRST_STEPS,
        &options,
        &device,
    );
    train::<SparseEmbedding>("SparseEmbedding, exact", adam.init()?, all_steps, &options, &device);
    train::<SparseEmbedding>(
        "SparseEmbedding, lazy",
        adam.with_idle_rows(IdleRows::Lazy).init()?,
        all_steps,
        &options,
        &device,
    );
    Ok(())
}

/// Prints the loss on unseen clicks and the median step time, after the first steps and at the end.
fn train<T: Table>(
    name: &str,
    mut updater: Updater,
    steps: usize,
    options: &Options,
    device: &Device,
) {
    let rows = options.rows as usize;
    device.seed(0);
    let (mut model, mut times) =
        (Recommender::<T>::new(rows, options.width.get(), device), Vec::new());
    for step in 1..=steps {
        let (clicks, start) =
            (Clicks::generate(step, options.batch_size.get(), rows, device), Instant::now());
        let grads = GradientsParams::from_grads(model.loss(clicks).backward(), &model);
        model = updater.step(LR, model, grads);
        times.push(start.elapsed());

        if step == FIRST_STEPS || step == steps {
            let unseen =
                Clicks::generate(0, options.batch_size.get(), rows, &device.clone().inner());
            let loss: f32 = model.valid().loss(unseen).into_scalar();
            times.sort();
            println!(
                "{name:<30}{step:>8}{loss:>10.5}{:>12.2}",
                1e3 * times[step / 2].as_secs_f64()
            );
        }
    }
}
