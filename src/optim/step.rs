//! All that one step does to a parameter, in one pass over memory.

use std::sync::Arc;

use burn::tensor::Tensor;
use pulp::Arch;

use super::{
    UpdaterConfig, Value,
    average::Shares,
    kernel::{Kernel, Lane, Tile, Whole},
    magnitude::Scale,
};
use crate::params::flat;

/// The elements that go through all stages together, while they are in the first-level cache.
pub(super) const TILE: usize = 1 << 10;

/// The state that it works on is a buffer for each slot of the rule, and then those of the average.
#[derive(Clone)]
pub(crate) struct Step {
    pub(super) kernel: Arc<dyn Kernel>,
    /// Whether the rule and the regularisers run. The average always does.
    pub trains: bool,
    /// What clipping by norm multiplies the gradient by.
    pub scale: f64,
    /// The same, where a GPU has computed it and the host does not wait to learn it.
    pub(super) factor: Option<Arc<Tensor<1>>>,
    pub(super) clip: [f64; 2],
    pub(super) l2: f64,
    pub(super) retained: f64,
    /// How far L1 moves a weight.
    pub shrink: f64,
    /// Also at a rate of 0, so that a GPU kernel does not depend on the rate.
    pub(super) has_l1: bool,
    pub(super) shares: Shares,
}

impl Step {
    /// Step `number`, counted from 1.
    pub fn new(config: &UpdaterConfig, number: usize, rate: f64, shares: Shares) -> Self {
        let high = config.clip_value.unwrap_or(f64::INFINITY);
        Self {
            kernel: config.rule.at(number, rate),
            trains: true,
            scale: 1.0,
            factor: None,
            has_l1: config.l1 > 0.0,
            clip: [config.clip_below.unwrap_or(-high), high],
            l2: config.l2,
            retained: 1.0 - rate * config.total_decoupled_decay(),
            shrink: rate * config.l1,
            shares,
        }
    }

    /// With its gradient clipped by norm.
    pub(super) fn scaled(self, scale: Scale) -> Self {
        match scale {
            Scale::Known(scale) => Self { scale, ..self },
            #[cfg(feature = "gpu")]
            Scale::OnGpu(factor) => Self { factor: Some(factor), ..self },
        }
    }

    /// The buffers of state that it works on.
    pub fn slots(&self) -> usize {
        self.kernel.slots() + self.shares.len()
    }

    fn conditions_gradient(&self) -> bool {
        self.l2 != 0.0 || self.clip.iter().any(|limit| limit.is_finite())
    }

    #[inline(always)]
    fn conditioned<V: Value>(&self, weight: V, grad: V) -> V {
        let clipped = grad.times(self.scale).within(self.clip[0], self.clip[1]);
        if self.l2 == 0.0 { clipped } else { weight.times(self.l2) + clipped }
    }

    /// The step on tensors: one kernel on a GPU, and else tensor operations. Gives the new weight.
    pub fn run_whole<const D: usize>(
        &self,
        weight: Tensor<D>,
        grad: Tensor<D>,
        state: &mut Vec<Tensor<1>>,
    ) -> Tensor<D> {
        #[cfg(feature = "gpu")]
        if crate::backend::is_gpu(&weight.device()) {
            return super::gpu::update(self, weight, grad, state);
        }
        debug_assert!(self.factor.is_none(), "only a model on GPUs has its norm there");
        let shape = weight.shape();
        self.apply(flat(weight), flat(grad), state).reshape(shape)
    }

    pub(super) fn apply<V: Whole>(&self, mut weight: V, grad: V, state: &mut Vec<V>) -> V {
        if self.trains {
            let grad = self.conditioned(weight.clone(), grad);
            weight = weight.times(self.retained).run(&*self.kernel, grad, state);
            if self.has_l1 {
                weight = shrunk(weight, self.shrink);
            }
        }
        let (first, mut goal) = (state.len() - self.shares.len(), weight.clone());
        for (slot, share) in (first..).zip(self.shares.iter()) {
            if share != 0.0 {
                state[slot] = towards(state[slot].clone(), goal, share);
            }
            goal = state[slot].clone();
        }
        weight
    }

    /// The step on consecutive elements, whose state begins at `start`. See [`Tile`] for the rest.
    pub fn run<E: Lane>(
        &self,
        target: &mut [E],
        other: &[E],
        in_place: bool,
        state: &mut [&mut [E]],
        start: usize,
    ) {
        for (index, (target, other)) in target.chunks_mut(TILE).zip(other.chunks(TILE)).enumerate()
        {
            let start = start + index * TILE;
            if self.trains {
                self.train(Tile {
                    target,
                    other,
                    in_place,
                    state,
                    start,
                    scale: self.scale,
                    retained: self.retained,
                });
            }
            let first = state.len() - self.shares.len();
            let mut goal = &*target;
            for (average, share) in state[first..].iter_mut().zip(self.shares.iter()) {
                let average = &mut average[start..][..goal.len()];
                if share != 0.0 {
                    combine(average, goal, |average, goal| towards(average, goal, share).flushed());
                }
                goal = average;
            }
        }
    }

    fn train<E: Lane>(
        &self,
        Tile { target, other, in_place, state, start, scale, retained }: Tile<E>,
    ) {
        let kernel = &*self.kernel;
        if self.conditions_gradient() {
            let grad = &mut [E::zero(); TILE][..target.len()];
            if in_place {
                grad.copy_from_slice(other);
            } else {
                grad.copy_from_slice(target);
                target.copy_from_slice(other);
            }
            combine(grad, target, |grad, weight| self.conditioned(weight, grad));
            E::run(
                kernel,
                Tile { target, other: grad, in_place: true, state, start, scale: 1.0, retained },
            );
        } else {
            E::run(kernel, Tile { target, other, in_place, state, start, scale, retained });
        }
        if self.shrink != 0.0 {
            combine(target, other, |weight, _| shrunk(weight, self.shrink));
        }
    }
}

#[inline(always)]
pub(super) fn shrunk<V: Value>(weight: V, distance: f64) -> V {
    weight.clone() - weight.within(-distance, distance)
}

#[inline(always)]
pub(crate) fn towards<V: Value>(average: V, goal: V, share: f64) -> V {
    average.clone() + (goal - average).times(share)
}

/// `values[i] = change(values[i], others[i])`, with the best instructions that the processor has.
#[inline(always)]
pub(crate) fn combine<E: Lane>(values: &mut [E], others: &[E], change: impl Fn(E, E) -> E) {
    Arch::new().dispatch(
        #[inline(always)]
        move || {
            for (value, &other) in values.iter_mut().zip(others) {
                *value = change(*value, other);
            }
        },
    );
}
