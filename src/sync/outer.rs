//! What becomes of the mean of the weights. The first companion of a buffer is the common model,
//! and the others are the outer rule's state. Statistics have none, so they just take the mean.

use crate::{
    comm::{Overwrite, Spread},
    optim::{Lane, Step, combine, towards},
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

impl<E: Lane> Spread<E> for Outcome {
    fn spread(
        &self,
        mean: &mut [E],
        companions: &mut [&mut [E]],
        workers: &mut [&mut [E]],
        weights: &[E],
    ) {
        match *self {
            _ if companions.is_empty() => {}
            Self::Mean => {}
            Self::Outer { ref step, fraction } => {
                let before: Vec<_> = companions
                    .iter()
                    .filter(|_| fraction < 1.0)
                    .map(|values| values.to_vec())
                    .collect();
                let (anchor, state) = companions.split_at_mut(1);
                combine(mean, anchor[0], |mean, anchor| (anchor - mean).times(1.0 / fraction));
                step.run(anchor[0], mean, true, state, 0);
                for (values, before) in companions.iter_mut().zip(before) {
                    combine(values, &before, |after, before| towards(before, after, fraction));
                }
                mean.copy_from_slice(companions[0]);
            }
            Self::Elastic { pull, closes } => {
                let centre = &mut *companions[0];
                for (values, weight) in workers.iter_mut().zip(weights).filter(|_| !closes) {
                    let share = pull * weight.elem::<f64>();
                    combine(values, centre, |value, centre| towards(value, centre, share));
                }
                combine(centre, mean, |centre, mean| towards(centre, mean, pull));
                if !closes {
                    return;
                }
                mean.copy_from_slice(centre);
            }
        }
        Overwrite.spread(mean, companions, workers, weights);
    }
}
