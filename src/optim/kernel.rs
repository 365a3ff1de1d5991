//! Runs a [`Formula`] over Flex storage in one pass.

use burn::tensor::Element;
use bytemuck::Pod;
use num_traits::Float;
use pulp::{Arch, Simd, WithSimd};

use super::{arithmetic::Value, formula::Formula};
use crate::params::flex::FlexTensor;

/// Up to this many elements, handing work to another thread costs more than it saves.
const SERIAL_ELEMENTS: usize = 1 << 16;

/// A number type that the kernel runs on.
pub(super) trait Lane: Value + Float + Element + Pod {}

impl Lane for f32 {}
impl Lane for f64 {}

/// Updates `state` in place and returns the new weight, allocating nothing where it can be avoided.
pub(super) fn update<E, F, const N: usize>(
    formula: F,
    mut weight: FlexTensor,
    mut grad: FlexTensor,
    state: &mut [FlexTensor; N],
) -> FlexTensor
where
    E: Lane,
    F: Formula<N>,
{
    let state = state.each_mut().map(FlexTensor::storage_mut::<E>);
    if let Some(target) = weight.try_storage_mut() {
        Pass::<_, _, N, true> { formula, target, other: grad.storage(), state }.run();
        weight
    } else {
        // Burn's `Learner` holds a clone of the weight. The gradient is ours and is not needed
        // again, so it takes the new weight and nothing is copied.
        Pass::<_, _, N, false> {
            formula,
            target: grad.storage_mut(),
            other: weight.storage(),
            state,
        }
        .run();
        grad
    }
}

/// A stretch of one parameter. `target` gets the new weight; it holds the old one if `IN_PLACE`,
/// and the gradient otherwise.
struct Pass<'a, E, F, const N: usize, const IN_PLACE: bool> {
    formula: F,
    target: &'a mut [E],
    other: &'a [E],
    state: [&'a mut [E]; N],
}

impl<E, F, const N: usize, const IN_PLACE: bool> Pass<'_, E, F, N, IN_PLACE>
where
    E: Lane,
    F: Formula<N>,
{
    fn run(mut self) {
        if self.target.len() <= SERIAL_ELEMENTS || rayon::current_num_threads() == 1 {
            return Arch::new().dispatch(self);
        }
        let half = (self.target.len() / 2).next_multiple_of(64);
        const SAME_LENGTH: &str = "weight, gradient and state have one shape";
        let tail = Self {
            formula: self.formula,
            target: self.target.split_off_mut(half..).expect(SAME_LENGTH),
            other: self.other.split_off(half..).expect(SAME_LENGTH),
            state: self
                .state
                .each_mut()
                .map(|state| state.split_off_mut(half..).expect(SAME_LENGTH)),
        };
        rayon::join(|| self.run(), || tail.run());
    }
}

impl<E, F, const N: usize, const IN_PLACE: bool> WithSimd for Pass<'_, E, F, N, IN_PLACE>
where
    E: Lane,
    F: Formula<N>,
{
    type Output = ();

    /// Compiled once for each instruction set, and vectorized by the compiler. No operation is
    /// fused or reordered, so every instruction set and thread count gives the same bits.
    #[inline(always)]
    fn with_simd<S: Simd>(self, _simd: S) {
        let Self { formula, target, other, state } = self;
        let len = target.len();
        let (other, mut state) = (&other[..len], state.map(|state| &mut state[..len]));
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
                // Without gradient, state decays into subnormals, which are slow on many processors.
                state[index] =
                    if value.abs() < E::min_positive_value() { E::zero() } else { value };
            }
        }
    }
}
