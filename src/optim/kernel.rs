//! Runs a [`Formula`] over Flex storage in one pass.

use burn::tensor::Element;
use bytemuck::Pod;
use num_traits::Float;
use pulp::{Arch, Simd, WithSimd};

use super::{arithmetic::Value, formula::Formula};
use crate::params::flex::{FlexTensor, packed, padded_rows};

/// Up to this many elements, handing work to another thread costs more than it saves.
const SERIAL_ELEMENTS: usize = 1 << 16;
/// Storage without gaps is treated as rows of this many elements.
const PACKED_ROW: usize = 1 << 12;

/// A number type that the kernel runs on.
pub(super) trait Lane: Value + Float + Element + Pod {}

impl Lane for f32 {}
impl Lane for f64 {}

/// The new weight and state, in the buffers that came in wherever nobody else holds them.
pub(super) fn update<E: Lane, F: Formula<N>, const N: usize>(
    formula: F,
    weight: FlexTensor,
    grad: FlexTensor,
    state: [FlexTensor; N],
) -> (FlexTensor, [FlexTensor; N]) {
    let (mut weight, (width, pitch)) = match padded_rows(&weight).filter(|_| weight.is_unique()) {
        Some(rows) => (weight, rows),
        None => (packed(weight), (PACKED_ROW, PACKED_ROW)),
    };
    let (mut grad, mut buffers) = (packed(grad), state.map(packed));
    let state = buffers.each_mut().map(FlexTensor::storage_mut::<E>);

    if let Some(target) = weight.try_storage_mut() {
        Pass::<_, _, N, true> { formula, target, other: grad.storage(), state, width, pitch }.run();
        (weight, buffers)
    } else {
        // Burn's `Learner` holds a clone of the weight. The gradient is ours and is not needed
        // again, so it takes the new weight and nothing is copied.
        let (target, other) = (grad.storage_mut(), weight.storage());
        Pass::<_, _, N, false> { formula, target, other, state, width, pitch }.run();
        (grad, buffers)
    }
}

/// Some rows of one parameter. `target` gets the new weight; it holds the old one if `IN_PLACE`,
/// and the gradient otherwise.
struct Pass<'a, E, F, const N: usize, const IN_PLACE: bool> {
    formula: F,
    target: &'a mut [E],
    other: &'a [E],
    state: [&'a mut [E]; N],
    width: usize,
    /// The distance between the rows of `target`. The other slices have no gaps.
    pitch: usize,
}

impl<E: Lane, F: Formula<N>, const N: usize, const IN_PLACE: bool> Pass<'_, E, F, N, IN_PLACE> {
    fn run(mut self) {
        let half = self.other.len() / self.width / 2;
        if self.other.len() <= SERIAL_ELEMENTS || half == 0 || rayon::current_num_threads() == 1 {
            return Arch::new().dispatch(self);
        }
        let head = self.take_rows(half);
        rayon::join(|| head.run(), || self.run());
    }

    /// Splits off the first rows. The last row of all may be short.
    #[inline(always)]
    fn take_rows(&mut self, rows: usize) -> Self {
        const ONE_SHAPE: &str = "weight, gradient and state have one shape";
        let len = self.other.len().min(rows * self.width);
        let span = self.target.len().min(rows * self.pitch);
        Self {
            target: self.target.split_off_mut(..span).expect(ONE_SHAPE),
            other: self.other.split_off(..len).expect(ONE_SHAPE),
            state: self.state.each_mut().map(|state| state.split_off_mut(..len).expect(ONE_SHAPE)),
            ..*self
        }
    }
}

impl<E: Lane, F: Formula<N>, const N: usize, const IN_PLACE: bool> WithSimd
    for Pass<'_, E, F, N, IN_PLACE>
{
    type Output = ();

    /// Compiled once for each instruction set, and vectorized by the compiler. No operation is
    /// fused or reordered, so every instruction set and thread count gives the same bits.
    #[inline(always)]
    fn with_simd<S: Simd>(mut self, _simd: S) {
        while !self.other.is_empty() {
            let Self { formula, target, other, mut state, .. } = self.take_rows(1);
            let len = other.len();
            // Checked here, so that the loop has no bounds checks and vectorizes to its end.
            assert!(target.len() >= len);
            for state in &state {
                assert!(state.len() >= len);
            }
            for index in 0..len {
                let (weight, grad) = if IN_PLACE {
                    (target[index], other[index])
                } else {
                    (other[index], target[index])
                };
                let (weight, updated) =
                    formula.apply(weight, grad, std::array::from_fn(|slot| state[slot][index]));
                target[index] = weight;
                for (state, value) in state.iter_mut().zip(updated) {
                    // Without gradient, state decays into subnormals, which many processors are slow on.
                    state[index] =
                        if value.abs() < E::min_positive_value() { E::zero() } else { value };
                }
            }
        }
    }
}
