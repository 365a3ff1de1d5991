//! Runs a [`Step`] over a whole parameter.

use burn::tensor::Tensor;

use super::{WeightAverage, average::Tally, step::Step};
use crate::{
    backend::is_gpu,
    params::{cast, flat, precision, zeros},
};

/// What is kept for a dense parameter. Buffers are flat, in `f64` for such weights and else in `f32`.
#[derive(Clone, Default)]
pub(super) struct Dense {
    pub tally: Tally,
    pub buffers: Vec<Tensor<1>>,
    /// For 16-bit weights, what rounding has taken off the `f32` master weight. Kept in its place,
    /// it follows a weight that is loaded or synced between steps.
    pub residual: Option<Tensor<1>>,
}

impl Dense {
    /// A parameter that has never changed is its own average, and needs no buffers.
    pub fn is_untouched(&self) -> bool {
        self.tally.steps == 0 && self.buffers.is_empty()
    }

    /// Makes this the state of `weight`, under a rule with so many slots and the given average. What
    /// was kept for another shape, rule or average starts afresh, and the rest stays.
    pub fn fit<const D: usize>(
        &mut self,
        weight: &Tensor<D>,
        slots: usize,
        average: Option<WeightAverage>,
    ) {
        let len = weight.shape().num_elements();
        if self
            .buffers
            .first()
            .or(self.residual.as_ref())
            .is_some_and(|buffer| buffer.dims() != [len])
        {
            *self = Self::default();
        }
        let had = self.tally.averages.min(self.buffers.len());
        self.tally.keep(average);
        if (self.buffers.len() - had, had) == (slots, self.tally.averages) {
            return;
        }
        let precision = precision(weight.dtype());
        let zeros = |_| zeros(len, &weight.device(), precision);
        let mut averages = self.buffers.split_off(self.buffers.len() - had);
        if self.buffers.len() != slots {
            (self.buffers, self.tally.steps) = ((0..slots).map(zeros).collect(), 0);
        }
        if had != self.tally.averages {
            let so_far = |zeros: Tensor<1>| {
                if self.tally.held == [0; 3] {
                    zeros
                } else {
                    zeros + flat(cast(weight.clone(), precision))
                }
            };
            averages = (0..self.tally.averages).map(zeros).map(so_far).collect();
        }
        self.buffers.extend(averages);
    }

    pub fn update<const D: usize>(
        &mut self,
        step: &Step,
        weight: Tensor<D>,
        grad: Tensor<D>,
    ) -> Tensor<D> {
        let (shape, stored) = (weight.dims(), weight.dtype());
        assert_eq!(grad.dims(), shape, "a gradient has the shape of its parameter");
        let precision = precision(stored);
        if self.buffers.first().is_some_and(|buffer| buffer.dtype() != precision) {
            self.buffers = self.buffers.drain(..).map(|buffer| buffer.cast(precision)).collect();
        }
        if stored == precision {
            return self.run(step, weight, cast(grad, precision));
        }
        if is_gpu(&weight.device()) {
            // The kernel widens and rounds by itself.
            let zeros = || zeros(shape.iter().product(), &weight.device(), precision);
            self.buffers.push(self.residual.take().unwrap_or_else(zeros));
            let rounded = step.run_whole(weight, grad, &mut self.buffers);
            self.residual = self.buffers.pop();
            return rounded;
        }
        let mut master = weight.cast(precision);
        if let Some(residual) = self.residual.take() {
            master = master + residual.reshape(shape);
        }
        let master = self.run(step, master, cast(grad, precision));
        let rounded = master.clone().cast(stored);
        self.residual = Some(flat(master - rounded.clone().cast(precision)));
        rounded
    }

    /// The average, whose buffers begin at `first`, or `weight` if there is none yet.
    pub fn average<const D: usize>(&self, first: usize, weight: Tensor<D>) -> Tensor<D> {
        let terms = self
            .tally
            .weights()
            .map(|(buffer, share)| self.buffers[first + buffer].clone() * share);
        match terms.reduce(Tensor::add) {
            Some(average) => cast(average.reshape(weight.shape()), weight.dtype()),
            None => weight,
        }
    }

    fn run<const D: usize>(
        &mut self,
        step: &Step,
        weight: Tensor<D>,
        grad: Tensor<D>,
    ) -> Tensor<D> {
        #[cfg(feature = "flex")]
        {
            use crate::params::flex::{from_storage, holds, into_storage};

            if step.trains && holds(&weight.device()) {
                let mut buffers: Vec<_> = self.buffers.drain(..).map(into_storage).collect();
                let update = super::kernel::with_lane!(weight.dtype(), E => on_flex::update::<E>);
                let weight = update(step, into_storage(weight), into_storage(grad), &mut buffers);
                self.buffers.extend(buffers.into_iter().map(from_storage));
                return from_storage(weight);
            }
        }
        step.run_whole(weight, grad, &mut self.buffers)
    }
}

#[cfg(feature = "flex")]
mod on_flex {
    use crate::{
        optim::{kernel::Lane, parallel, step::Step},
        params::flex::{FlexTensor, packed, padded_rows},
    };

    /// The elements that a thread takes at a time. Fewer would cost more to hand over than they save.
    const PIECE: usize = 1 << 16;

    /// The new weight, in a buffer that came in unless others hold both.
    pub fn update<E: Lane>(
        step: &Step,
        weight: FlexTensor,
        grad: FlexTensor,
        buffers: &mut [FlexTensor],
    ) -> FlexTensor {
        let (mut weight, (width, pitch)) = match padded_rows(&weight).filter(|_| weight.is_unique())
        {
            Some(rows) => (weight, rows),
            None => (packed(weight), (PIECE, PIECE)),
        };
        let mut grad = packed(grad);
        // Burn's `Learner` holds a clone of the weight. The gradient is ours and is not needed
        // again, so it then takes the new weight and nothing is copied.
        let in_place = weight.is_unique();
        let (target, other) = if in_place {
            (weight.storage_mut::<E>(), grad.storage())
        } else {
            (grad.storage_mut(), weight.storage())
        };

        let rows = (PIECE / width).max(1);
        let mut state: Vec<_> = buffers
            .iter_mut()
            .map(|buffer| buffer.storage_mut::<E>().chunks_mut(rows * width))
            .collect();
        let pieces = target.chunks_mut(rows * pitch).zip(other.chunks(rows * width));
        let pieces = pieces
            .map(|piece| (piece, state.iter_mut().filter_map(Iterator::next).collect::<Vec<_>>()));
        parallel::for_each(pieces, |((target, other), mut state)| {
            for (row, (target, other)) in
                target.chunks_mut(pitch).zip(other.chunks(width)).enumerate()
            {
                step.run(&mut target[..other.len()], other, in_place, &mut state, row * width);
            }
        });
        if in_place { weight } else { grad }
    }
}
