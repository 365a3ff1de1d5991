//! What a checkpoint of 26 million parameters with AdamW costs the training.

use std::{hint::black_box, sync::Arc, time::Instant};

use burn::{
    data::{dataloader::DataLoader, dataset::InMemDataset},
    train::SupervisedTraining,
};
use burn_convoy::{
    data::{BlockRandomizerConfig, DatasetSource},
    optim::{Rule, UpdaterConfig},
    train::{CheckpointConfig, Every, LocalSgdConfig, Period, ProgressRenderer},
};
use parking_lot::Mutex;

use crate::{Outcome, median, step::Parameters, timed};

const TENSORS: usize = 25;
const ELEMENTS: usize = 1 << 20;
/// Far enough apart for each to be written before the next.
const STEPS_APART: usize = 100;

pub fn milliseconds(contestant: &str) -> Outcome {
    if contestant == "two copies" {
        // The weights and two moments.
        let state = vec![vec![1.0_f32; ELEMENTS]; 3 * TENSORS];
        let copy = |mut copies: Vec<_>, ()| {
            copies.push(black_box([state.clone(), state.clone()]));
            copies
        };
        return Ok(timed(5, Vec::new(), |_| (), copy));
    }
    let (starts, workspace) = (Arc::new(Mutex::new(Vec::new())), tempfile::tempdir()?);
    let clock = starts.clone();
    let steps = DatasetSource::new(InMemDataset::new(vec![0_u8; 5 * STEPS_APART + 2]), 1);
    let loader = BlockRandomizerConfig::new(0).init(steps)?.loader_with(1, move |_, _| {
        clock.lock().push(Instant::now());
        Ok(())
    })?;
    let training = SupervisedTraining::new(&workspace, loader.clone(), loader.slice(0, 0))
        .renderer(Box::new(ProgressRenderer::silent()));
    let checkpoints =
        CheckpointConfig::new(workspace.path().into()).with_every(Every::steps(STEPS_APART));
    let strategy = LocalSgdConfig::new()
        .with_period(Period::Steps(usize::MAX))
        .init()
        .checkpointing(checkpoints);
    strategy.launch(
        training,
        Parameters::random(TENSORS, ELEMENTS),
        UpdaterConfig::new(Rule::adamw()).init()?,
        1e-3,
    )?;

    // State is copied when it is next changed, so the step after a checkpoint counts too.
    let pairs: Vec<_> = starts
        .lock()
        .array_windows()
        .map(|[first, _, third]| (*third - *first).as_secs_f64() * 1e3)
        .collect();
    let with_checkpoint =
        pairs.iter().copied().skip(STEPS_APART - 1).step_by(STEPS_APART).collect();
    Ok(median(with_checkpoint) - median(pairs))
}
