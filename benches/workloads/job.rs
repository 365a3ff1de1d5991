//! The job driver on two workers for an epoch, until the model is saved.

use std::{fs, path::Path, time::Instant};

use burn::{prelude::*, train::TrainStep};
use burn_convoy::job::{Job, Length};

use crate::{
    Outcome,
    model::{Architecture, Batch},
};

const JOB: &str = r#"
workspace = "."
length.epochs = 1
sync.workers = 2
data.train.mnist = { split = "train", shape = [28, 28], classes = 10 }
"#;

/// The `mlp`, under the driver or in a loop of our own.
pub fn samples_per_second(contestant: &str, data: &Path) -> Outcome {
    let workspace = tempfile::tempdir()?;
    fs::write(workspace.path().join("job.toml"), JOB)?;
    let mut job = Job::load(workspace.path().join("job.toml"))?;
    job.config.data.iter_mut().for_each(|config| config.folder = data.into());
    let (model, data) =
        (Architecture::Mlp.init(&Device::flex().autodiff()).valid().train(), job.data(Batch::new)?);

    let start = Instant::now();
    if contestant == "convoy" {
        job.train(model, &data)?;
    } else {
        let rate = job.config.schedule.rate;
        let mut models =
            job.config.sync.run(model, job.config.updater.init()?, |mut model, optimizer| {
                for batch in optimizer.share(&*data.train)?.iter() {
                    let batch = batch?;
                    let (samples, grads) = (batch.labels.dims()[0], model.step(batch).grads);
                    model = optimizer.step(rate, model, grads, samples)?;
                }
                Ok(optimizer.finish_epoch(model, || rate)?)
            })?;
        models.swap_remove(0).save_file(workspace.path().join("model.bpk"))?;
    }
    Ok(data.train.num_items() as f64 / start.elapsed().as_secs_f64())
}

/// The `cnn` for an epoch under the same job, described in its file or written in Rust.
pub fn net_samples_per_second(contestant: &str, data: &Path) -> Outcome {
    let (mut job, workspace) = (
        Job::load(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/jobs/cnn.toml"))?,
        tempfile::tempdir()?,
    );
    let config = &mut job.config;
    (config.workspace, config.length, config.batch_norm, config.predictions) =
        (workspace.path().into(), Length::Epochs(1), None, false);
    config.data.iter_mut().for_each(|config| (config.folder, config.test) = (data.into(), None));

    let start = Instant::now();
    let samples = match contestant {
        "convoy" => job.train_net()?.samples_seen,
        _ => {
            job.train(Architecture::Cnn.init(&Device::flex().autodiff()), &job.data(Batch::new)?)?
                .samples_seen
        }
    };
    Ok(samples as f64 / start.elapsed().as_secs_f64())
}
