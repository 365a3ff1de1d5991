//! What becomes of the mean of the weights. The first companion of a buffer is the common model,
//! and the others are the outer rule's state. Statistics have none, so they just take the mean.

use std::borrow::Borrow;

use burn::tensor::Tensor;

use crate::{
    comm::{Assign, Overwrite, Spread},
    optim::{Lane, Step, Value, combine, towards},
};

pub(super) enum Outcome {
    Mean,
    /// A round that was cut to a `fraction` of a whole one takes that fraction of the step that
    /// one would have led to, so that momentum does not run ahead of the data.
    Outer {
        step: Step,
        fraction: f64,
    },
    Elastic {
        pull: f64,
        closes: bool,
    },
}

impl<S: Stretch + ?Sized> Spread<S> for Outcome {
    fn spread(
        &self,
        mean: &mut S,
        companions: &mut [&mut S],
        workers: &mut [&mut S],
        weights: &[f64],
    ) {
        match *self {
            _ if companions.is_empty() => {}
            Self::Mean => {}
            Self::Outer { ref step, fraction } => {
                let before: Vec<_> = companions
                    .iter()
                    .filter(|_| fraction < 1.0)
                    .map(|values| S::to_owned(values))
                    .collect();
                let (anchor, state) = companions.split_at_mut(1);
                mean.combine(anchor[0], |mean, anchor| (anchor - mean).times(1.0 / fraction));
                anchor[0].descend(step, mean, state);
                for (values, before) in companions.iter_mut().zip(before) {
                    values
                        .combine(before.borrow(), |after, before| towards(before, after, fraction));
                }
                mean.assign(companions[0]);
            }
            Self::Elastic { pull, closes } => {
                let centre = &mut *companions[0];
                for (values, weight) in workers.iter_mut().zip(weights).filter(|_| !closes) {
                    values.combine(centre, |value, centre| towards(value, centre, pull * weight));
                }
                centre.combine(mean, |centre, mean| towards(centre, mean, pull));
                if !closes {
                    return;
                }
                mean.assign(centre);
            }
        }
        Overwrite.spread(mean, companions, workers, weights);
    }
}

/// Weights that are worked on together: a strip on the host, or a tensor on a GPU.
trait Stretch: Assign + ToOwned {
    type Value: Value;

    fn combine(&mut self, other: &Self, change: impl Fn(Self::Value, Self::Value) -> Self::Value);

    fn descend(&mut self, step: &Step, grad: &Self, state: &mut [&mut Self]);
}

impl<E: Lane> Stretch for [E] {
    type Value = E;

    #[inline(always)]
    fn combine(&mut self, other: &Self, change: impl Fn(E, E) -> E) {
        combine(self, other, change);
    }

    fn descend(&mut self, step: &Step, grad: &Self, state: &mut [&mut Self]) {
        step.run(self, grad, true, state, 0);
    }
}

impl Stretch for Tensor<1> {
    type Value = Self;

    fn combine(&mut self, other: &Self, change: impl Fn(Self, Self) -> Self) {
        *self = change(self.clone(), other.clone());
    }

    fn descend(&mut self, step: &Step, grad: &Self, state: &mut [&mut Self]) {
        let mut buffers = state.iter().map(|buffer| Self::clone(buffer)).collect();
        *self = step.run_whole(self.clone(), grad.clone(), &mut buffers);
        state.iter_mut().zip(buffers).for_each(|(old, new)| **old = new);
    }
}
