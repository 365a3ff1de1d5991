//! Runs a [`Step`] over a whole parameter.

use burn::tensor::{DType, Tensor};

use super::{average::Tally, step::Step};

/// What is kept for a dense parameter. Buffers are flat, in `f64` for such weights and else in `f32`.
#[derive(Clone, Default)]
pub(super) struct Dense {
    pub tally: Tally,
    pub buffers: Vec<Tensor<1>>,
    /// For 16-bit weights, what rounding has taken off the `f32` master weight. Kept in its place,
    /// it follows a weight that is loaded or synced between steps.
    pub residual: Option<Tensor<1>>,
}

pub(super) fn precision(stored: DType) -> DType {
    if stored == DType::F64 { DType::F64 } else { DType::F32 }
}

fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype { tensor } else { tensor.cast(dtype) }
}

impl Dense {
    /// Whether this is the state of such a weight, with so many buffers.
    pub fn suits<const D: usize>(&self, weight: &Tensor<D>, buffers: usize) -> bool {
        let len = weight.shape().num_elements();
        self.buffers.len() == buffers
            && self
                .buffers
                .first()
                .or(self.residual.as_ref())
                .is_none_or(|buffer| buffer.dims() == [len])
    }

    pub fn zeros<const D: usize>(weight: &Tensor<D>, buffers: usize) -> Self {
        let zeros = |_| {
            Tensor::zeros(
                [weight.shape().num_elements()],
                (&weight.device(), precision(weight.dtype())),
            )
        };
        Self { buffers: (0..buffers).map(zeros).collect(), ..Self::default() }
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
        let grad = cast(grad, precision);
        if stored == precision {
            return self.run(step, weight, grad);
        }
        let mut master = weight.cast(precision);
        if let Some(residual) = self.residual.take() {
            master = master + residual.reshape(shape);
        }
        let master = self.run(step, master, grad);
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
        let shape = weight.shape();
        step.run_tensors(flat(weight), flat(grad), &mut self.buffers).reshape(shape)
    }
}

fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let len = tensor.shape().num_elements();
    tensor.reshape([len])
}

#[cfg(feature = "flex")]
mod on_flex {
    use crate::{
        optim::{kernel::Lane, step::Step},
        params::flex::{FlexTensor, packed, padded_rows},
    };

    /// Up to this many elements, handing work to another thread costs more than it saves.
    const SERIAL_ELEMENTS: usize = 1 << 16;
    /// Storage without gaps is treated as rows of this many elements.
    const PACKED_ROW: usize = 1 << 12;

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
            None => (packed(weight), (PACKED_ROW, PACKED_ROW)),
        };
        let mut grad = packed(grad);
        let state = buffers.iter_mut().map(FlexTensor::storage_mut::<E>).collect();

        if let Some(target) = weight.try_storage_mut() {
            Pass { step, target, other: grad.storage(), in_place: true, state, width, pitch }.run();
            weight
        } else {
            // Burn's `Learner` holds a clone of the weight. The gradient is ours and is not needed
            // again, so it takes the new weight and nothing is copied.
            let (target, other) = (grad.storage_mut(), weight.storage());
            Pass { step, target, other, in_place: false, state, width, pitch }.run();
            grad
        }
    }

    /// Some rows of one parameter. The last of all may be short.
    struct Pass<'a, E> {
        step: &'a Step,
        target: &'a mut [E],
        other: &'a [E],
        in_place: bool,
        state: Vec<&'a mut [E]>,
        width: usize,
        /// The distance between the rows of `target`. The other slices have no gaps.
        pitch: usize,
    }

    impl<E: Lane> Pass<'_, E> {
        fn run(mut self) {
            let half = self.other.len() / self.width / 2;
            if self.other.len() <= SERIAL_ELEMENTS || half == 0 || rayon::current_num_threads() == 1
            {
                let rows = self.target.chunks_mut(self.pitch).zip(self.other.chunks(self.width));
                for (row, (target, other)) in rows.enumerate() {
                    self.step.run(
                        &mut target[..other.len()],
                        other,
                        self.in_place,
                        &mut self.state,
                        row * self.width,
                    );
                }
                return;
            }
            const ONE_SHAPE: &str = "weight, gradient and state have one shape";
            let len = half * self.width;
            let head = Self {
                target: self.target.split_off_mut(..half * self.pitch).expect(ONE_SHAPE),
                other: self.other.split_off(..len).expect(ONE_SHAPE),
                state: self
                    .state
                    .iter_mut()
                    .map(|state| state.split_off_mut(..len).expect(ONE_SHAPE))
                    .collect(),
                ..self
            };
            rayon::join(|| head.run(), || self.run());
        }
    }
}
