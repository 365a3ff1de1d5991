//! Trains or tests the net that a job file describes.
//!
//! ```sh
//! cargo run --release --example job -- train examples/jobs/cnn.toml
//! ```

use std::{path::PathBuf, process::ExitCode};

use burn_convoy::{
    Process,
    job::{Job, JobError},
};
use clap::{Parser, ValueEnum};

/// Runs a job file. Built with `--features mpi`, it also runs under `mpirun`.
#[derive(Parser)]
struct Options {
    action: Action,
    /// The job, in TOML
    file: PathBuf,
    /// In place of the job's data folder; for a text, also a single file
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// In place of the job's workspace
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// The model file or checkpoint folder to test [default: the workspace's latest]
    #[arg(long, value_name = "PATH")]
    from: Option<PathBuf>,
    /// End with the final metrics as one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    /// Start the run, or go on with it
    Train,
    /// Run saved weights over the validation and test data
    Test,
}

fn main() -> ExitCode {
    run(Options::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(options: Options) -> Result<(), JobError> {
    let (mut job, is_first_rank) = (Job::load(&options.file)?, Process::current()?.rank == 0);
    if let Some((data, folder)) = job.config.data.as_mut().zip(options.data) {
        data.folder = folder;
    }
    job.config.workspace = options.workspace.unwrap_or(job.config.workspace);
    let metrics = match options.action {
        Action::Train => job.train_net()?.metrics,
        Action::Test => job.test_net(options.from.as_deref())?,
    };
    if is_first_rank && options.json {
        println!("{}", serde_json::json!(metrics));
    } else if let (true, Action::Test) = (is_first_rank, options.action) {
        metrics.iter().for_each(|(name, value)| println!("{} {value:.4}", name.escape_debug()));
    }
    Ok(())
}
