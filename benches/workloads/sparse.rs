//! A whole step on a table of a million rows of 64: 512 bags of 8 random ids, and a linear head.

use burn::{
    nn::{Embedding, Linear, LinearConfig},
    optim::{AdaGradConfig, AdamConfig},
    prelude::*,
    train::{InferenceStep, TrainOutput, TrainStep},
};
use burn_convoy::optim::{IdleRows, Rule, SparseEmbedding, Updater, UpdaterConfig};
use xxhash_rust::xxh3::xxh3_64;

use crate::timing::{Outcome, Stage};

const LR: f64 = 1e-3;
const WIDTH: usize = 64;
const IDS: [usize; 2] = [512, 8];

#[derive(Module, Debug)]
enum Table {
    Dense(Embedding),
    Sparse(SparseEmbedding),
}

#[derive(Module, Debug)]
struct Bags {
    table: Table,
    head: Linear,
    rows: usize,
}

impl TrainStep for Bags {
    type Input = usize;
    type Output = ();

    fn step(&self, step: usize) -> TrainOutput<()> {
        let id =
            |index: usize| (xxh3_64(&(step << 12 | index).to_le_bytes()) % self.rows as u64) as i32;
        let ids = TensorData::new((0..IDS[0] * IDS[1]).map(id).collect(), IDS);
        let ids = Tensor::from_data(ids, &self.head.weight.device());
        let rows = match &self.table {
            Table::Dense(table) => table.forward(ids),
            Table::Sparse(table) => table.forward(ids),
        };
        let loss = self.head.forward(rows.mean_dim(1).squeeze_dim::<2>(1)).square().mean();
        TrainOutput::new(self, loss.backward(), ())
    }
}

impl InferenceStep for Bags {
    type Input = ();
    type Output = ();

    fn step(&self, (): ()) {}
}

pub fn milliseconds(case: &str, contestant: &str, stage: Stage) -> Outcome {
    let rows = if contestant.ends_with(" 10x") { 10_000_000 } else { 1_000_000 } / stage.shrink;
    let device = &stage.device;
    let table = burn::nn::EmbeddingConfig::new(rows, WIDTH).init(device);
    let (rule, burn) = if case == "adagrad" {
        (Rule::adagrad(), AdaGradConfig::new().init())
    } else {
        (Rule::adam(), AdamConfig::new().init())
    };
    let config = UpdaterConfig::new(rule).with_idle_rows(if case == "adam" {
        IdleRows::Lazy
    } else {
        IdleRows::Exact
    });
    let (table, mut updater, first, repeats): (_, Updater, _, _) = match contestant {
        "burn" | "burn 10x" => (Table::Dense(table), burn.into(), 0, 5),
        _ => (
            Table::Sparse(table.into()),
            config.init()?,
            if case == "adam-exact" { 2000 } else { 0 },
            500,
        ),
    };
    let model = Bags { table, head: LinearConfig::new(WIDTH, 1).init(device), rows };

    Ok(if contestant == "convoy learner" {
        after(&stage, first, repeats, updater.learner(model, LR), |mut learner, step| {
            learner.lr_step();
            learner.optimizer_step(learner.train_step(step).grads);
            learner
        })
    } else {
        after(&stage, first, repeats, model, |model, step| {
            let grads = TrainStep::step(&model, step).grads;
            updater.step(LR, model, grads)
        })
    })
}

/// Times the steps that follow the `first`.
fn after<T>(
    stage: &Stage,
    first: usize,
    repeats: usize,
    subject: T,
    mut step: impl FnMut(T, usize) -> T,
) -> f64 {
    let subject = (0..first).fold(subject, &mut step);
    stage.timed(
        repeats,
        (subject, first),
        |_| (),
        |(subject, number), ()| (step(subject, number), number + 1),
    )
}
