//! Nets that job files describe.

mod algorithms;
mod graph;
mod layers;
mod registry;

use std::{fs, path::Path};

use burn::prelude::*;
use burn_convoy::{
    data::SequenceBatch,
    job::{Job, JobError, Net},
};

use crate::{job::load, support::*, transports::on_first_rank};

const RECORDS: usize = 26;
const WIDTH: usize = 12;

fn features(record: usize) -> Vec<f64> {
    (0..WIDTH)
        .map(|column| f64::from(((noise(record, column) + 1.0) * 32.0).round() / 64.0))
        .collect()
}

/// A job on a small CSV file with three classes. `rest` starts at line 6.
fn job_text(folder: &Path, rest: &str) -> String {
    let row = |record| {
        format!(
            "{},{}\n",
            record % 3,
            features(record).iter().map(f64::to_string).collect::<Vec<_>>().join(",")
        )
    };
    on_first_rank(|| {
        fs::write(folder.join("all.csv"), (0..RECORDS).map(row).collect::<String>()).unwrap()
    });
    format!(
        "workspace = 'run'\nlength.epochs = 2\ndata.global_batch_size = 8\ndata.train.csv.files = ['all.csv']\ndata.test.csv.files = ['all.csv']\n{rest}"
    )
}

fn job(folder: &Path, rest: &str) -> Result<Job, JobError> {
    load(folder, &job_text(folder, rest))
}

/// A job's net, and the first batch of its test data for training.
fn built(job: &Job) -> Result<(Net, SequenceBatch), JobError> {
    let data = job.data(|records, device| Ok(SequenceBatch::new(records, device)))?;
    let batch = data
        .test
        .as_ref()
        .unwrap()
        .to_device(&job.device()?.autodiff())
        .iter()
        .next()
        .unwrap()
        .unwrap();
    Ok((job.net(&data)?, batch))
}

/// With weights that do not come from Burn's generator, which parallel tests share.
fn repeatable<M: Module>(net: M) -> M {
    with_weights(net, (0..).map(|index| 0.4 * f64::from(noise(3, index))))
}

/// Has a job start from [`repeatable`] weights.
fn pinned(mut job: Job) -> Job {
    let (file, net) =
        (job.config.workspace.with_file_name("start.bpk"), repeatable(built(&job).unwrap().0));
    on_first_rank(|| net.save_file(&file).unwrap());
    job.config.pretrained = vec![file];
    job
}
