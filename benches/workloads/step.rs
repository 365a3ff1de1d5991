//! One AdamW step, including the freeing of the gradients that it consumes.

use std::time::Instant;

use burn::{
    module::Param,
    optim::{AdamWConfig, GradientsParams},
    prelude::*,
    tensor::Distribution,
    train::{InferenceStep, Learner, TrainOutput, TrainStep},
};
use burn_convoy::optim::{Rule, UpdaterConfig};

use crate::{Outcome, median};

const LR: f64 = 1e-3;
const REPEATS: usize = 15;

#[derive(Module, Debug)]
struct Parameters {
    tensors: Vec<Param<Tensor<1>>>,
}

impl Parameters {
    fn random_gradients(&self) -> GradientsParams {
        let mut grads = GradientsParams::new();
        for param in &self.tensors {
            grads.register(param.id, param.val().inner().random_like(Distribution::Default));
        }
        grads
    }
}

impl TrainStep for Parameters {
    type Input = ();
    type Output = ();

    fn step(&self, (): ()) -> TrainOutput<()> {
        TrainOutput { grads: self.random_gradients(), item: () }
    }
}

impl InferenceStep for Parameters {
    type Input = ();
    type Output = ();

    fn step(&self, (): ()) {}
}

pub fn milliseconds(count: usize, size: usize, contestant: &str) -> Outcome {
    let device = Device::flex().autodiff();
    let random = |_| Param::from_tensor(Tensor::random([size], Distribution::Default, &device));
    let model = Parameters { tensors: (0..count).map(random).collect() };
    // Not made for stock Burn, which would gain from the allocator settings that come with it.
    let updater = || UpdaterConfig::new(Rule::adamw()).init();

    Ok(match contestant {
        "convoy" => {
            let mut updater = updater()?;
            timed(model, Parameters::random_gradients, |model, grads| {
                updater.step(LR, model, grads)
            })
        }
        "convoy learner" => {
            let step = |mut learner: Learner<_>, grads| {
                learner.lr_step();
                learner.optimizer_step(grads);
                learner
            };
            timed(updater()?.learner(model, LR), |learner| learner.train_step(()).grads, step)
        }
        "burn" => {
            let mut optimizer = AdamWConfig::new().init();
            timed(model, Parameters::random_gradients, |model, grads| {
                optimizer.step(LR, model, grads)
            })
        }
        _ => return Err(format!("unknown contestant {contestant}").into()),
    })
}

fn timed<T>(
    mut subject: T,
    gradients: impl Fn(&T) -> GradientsParams,
    mut step: impl FnMut(T, GradientsParams) -> T,
) -> f64 {
    let mut times = Vec::new();
    for _ in 0..REPEATS {
        let grads = gradients(&subject);
        let start = Instant::now();
        subject = step(subject, grads);
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    median(times)
}
