//! One optimizer step, including the freeing of the gradients that it consumes.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use burn::{
    module::Param,
    optim::{momentum::MomentumConfig, *},
    prelude::*,
    tensor::Distribution,
    train::{InferenceStep, Learner, TrainOutput, TrainStep},
};
use burn_convoy::optim::{AdamRule, Rule, UpdaterConfig, WeightAverage};
use rayon::prelude::*;

use crate::timing::{Outcome, Stage, timed};

const LR: f64 = 1e-3;
const REPEATS: usize = 15;

#[derive(Module, Debug)]
pub struct Parameters {
    tensors: Vec<Param<Tensor<1>>>,
}

impl Parameters {
    pub fn random(count: usize, size: usize) -> Self {
        Self::random_on(count, size, &Device::flex().autodiff())
    }

    fn random_on(count: usize, size: usize, device: &Device) -> Self {
        let random = |_| Param::from_tensor(Tensor::random([size], Distribution::Default, device));
        Self { tensors: (0..count).map(random).collect() }
    }

    /// Written anew for each step, as a backward pass would.
    pub fn gradients(&self, scale: f64) -> GradientsParams {
        let mut grads = GradientsParams::new();
        self.tensors.iter().for_each(|param| grads.register(param.id, param.val().inner() * scale));
        grads
    }
}

impl TrainStep for Parameters {
    type Input = ();
    type Output = ();

    fn step(&self, (): ()) -> TrainOutput<()> {
        TrainOutput { grads: self.gradients(0.5), item: () }
    }
}

impl InferenceStep for Parameters {
    type Input = ();
    type Output = ();

    fn step(&self, (): ()) {}
}

/// Our rule, its buffers of state, and Burn's optimizer if it has one.
fn rule(name: &str) -> Result<(Rule, usize, Option<ModuleOptimizer>), String> {
    let momentum = MomentumConfig::new().with_dampening(0.0);
    Ok(match name {
        "sgd" => (Rule::sgd(), 0, Some(SgdConfig::new().init())),
        "momentum" => (
            Rule::sgd_with_momentum(0.9),
            1,
            Some(SgdConfig::new().with_momentum(Some(momentum)).init()),
        ),
        "adagrad" => (Rule::adagrad(), 1, Some(AdaGradConfig::new().init())),
        "decayed" => (Rule::decayed_adagrad(), 1, None),
        "rmsprop" => (Rule::rmsprop(), 2, Some(RmsPropConfig::new().init())),
        "adadelta" => (Rule::adadelta(), 2, None),
        "adam" => (Rule::adam(), 2, Some(AdamConfig::new().init())),
        "adamw" => (Rule::adamw(), 2, Some(AdamWConfig::new().init())),
        "adamax" => (Rule::adamax(), 2, None),
        _ => return Err(format!("unknown rule {name}")),
    })
}

/// `case` is `SIZE`, `SIZE-RULE` or `clip-ema`.
pub fn milliseconds(case: &str, contestant: &str, stage: Stage) -> Outcome {
    let (size, name) =
        case.split_once('-').filter(|_| case != "clip-ema").unwrap_or((case, "adamw"));
    let (count, size) = match size {
        "small" => (200, 4096),
        "single" => (1, 25 << 20),
        "billion" => (60, 1 << 24),
        _ => (25, 1 << 20),
    };
    let (size, (rule, slots, burn)) = (size / stage.shrink, rule(name)?);
    let model = Parameters::random_on(count, size, &stage.device);
    let mut config = UpdaterConfig::new(rule);
    if case == "clip-ema" {
        config = config.with_clip_norm(Some(1.0)).with_average(Some(WeightAverage::ema(0.999)));
    }
    let by_hand = |model, mut updater: burn_convoy::optim::Updater| {
        stage.timed(
            REPEATS,
            model,
            |model: &Parameters| model.gradients(0.5),
            |model, grads| updater.step(LR, model, grads),
        )
    };

    // Our updater is made for no other, who would gain from the allocator settings that come with it.
    Ok(match (contestant, burn) {
        ("convoy", _) => by_hand(model, config.init()?),
        ("burn", Some(burn)) => by_hand(model, burn.into()),
        ("convoy learner", _) => {
            let step = |mut learner: Learner<_>, grads| {
                learner.lr_step();
                learner.optimizer_step(grads);
                learner
            };
            stage.timed(
                REPEATS,
                config.init()?.learner(model, LR),
                |learner| learner.train_step(()).grads,
                step,
            )
        }
        ("bandwidth", _) => bare_pass(count * size, slots),
        ("copy", _) => {
            // One tensor far above any cache. A step reads the gradient, and reads and writes all else.
            let (len, accesses) = ((1 << 28) / stage.shrink, count * size * (3 + 2 * slots));
            let source =
                Tensor::<1>::random([len], Distribution::Default, &stage.device.clone().inner());
            stage.timed(REPEATS, source.clone(), |_| (), |_, ()| source.clone() + 1.0)
                * accesses as f64
                / (2 * len) as f64
        }
        _ => return Err(format!("unknown contestant {contestant}").into()),
    })
}

/// The least that a step must do, on all cores: read a gradient, and read and write all else.
fn bare_pass(len: usize, slots: usize) -> f64 {
    const STRIP: usize = 1 << 16;
    let pass = |mut buffers: Vec<Vec<f32>>, ()| {
        let mut strips: Vec<Vec<_>> = (0..len.div_ceil(STRIP)).map(|_| Vec::new()).collect();
        for buffer in &mut buffers {
            strips
                .iter_mut()
                .zip(buffer.chunks_mut(STRIP))
                .for_each(|(strip, part)| strip.push(part));
        }
        strips.par_iter_mut().for_each(|strip| match &mut strip[..] {
            [grad, a] => a.iter_mut().zip(&**grad).for_each(|(a, grad)| *a += grad),
            [grad, a, b] => a
                .iter_mut()
                .zip(&mut **b)
                .zip(&**grad)
                .for_each(|((a, b), grad)| (*a, *b) = (*a + grad, *b + grad)),
            [grad, a, b, c] => a.iter_mut().zip(&mut **b).zip(&mut **c).zip(&**grad).for_each(
                |(((a, b), c), grad)| {
                    (*a, *b, *c) = (*a + grad, *b + grad, *c + grad);
                },
            ),
            _ => unreachable!("no rule has more state"),
        });
        black_box(buffers)
    };
    timed(REPEATS, vec![vec![1.0; len]; 2 + slots], |_| (), pass)
}

/// The mean of 1,200 Adam steps, in which the moments decay through the subnormal range, or do not.
pub fn underflow_milliseconds(contestant: &str) -> Outcome {
    const STEPS: u32 = 1200;
    let mut updater = UpdaterConfig::new(AdamRule::new().with_beta_2(0.9).into()).init()?;
    let (mut model, mut total) = (Parameters::random(20, 1 << 15), Duration::ZERO);
    for step in 0..STEPS {
        let grads = model.gradients(if contestant == "convoy" && step > 0 { 0.0 } else { 1.0 });
        let start = Instant::now();
        model = updater.step(1e-6, model, grads);
        total += start.elapsed();
    }
    Ok((total / STEPS).as_secs_f64() * 1e3)
}
