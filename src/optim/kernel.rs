//! A [`Formula`] compiled for CPU lanes, for tensors and for GPU kernels, behind one trait object.

use std::sync::Arc;

use burn::tensor::{Element, Tensor};
use bytemuck::Pod;
use num_traits::Float;
use pulp::{Arch, Simd, WithSimd};

#[cfg(feature = "gpu")]
use super::gpu::Symbol;
use super::{Formula, Idle, Value};

pub(crate) trait Kernel: Send + Sync {
    /// The values of state for each weight.
    fn slots(&self) -> usize;

    fn idle(&self) -> Idle;

    fn run_f32(&self, tile: Tile<f32>);

    fn run_f64(&self, tile: Tile<f64>);

    fn run_tensors(
        &self,
        weight: Tensor<1>,
        grad: Tensor<1>,
        state: &mut Vec<Tensor<1>>,
    ) -> Tensor<1>;

    #[cfg(feature = "gpu")]
    fn run_symbols(&self, weight: Symbol, grad: Symbol, state: &mut Vec<Symbol>) -> Symbol;
}

/// A [`Value`] that stands for a whole parameter.
pub(crate) trait Whole: Value {
    /// Gives the new weight. `state` is updated at its front.
    fn run(self, kernel: &dyn Kernel, grad: Self, state: &mut Vec<Self>) -> Self;
}

impl Whole for Tensor<1> {
    fn run(self, kernel: &dyn Kernel, grad: Self, state: &mut Vec<Self>) -> Self {
        kernel.run_tensors(self, grad, state)
    }
}

#[cfg(feature = "gpu")]
impl Whole for Symbol {
    fn run(self, kernel: &dyn Kernel, grad: Self, state: &mut Vec<Self>) -> Self {
        kernel.run_symbols(self, grad, state)
    }
}

pub(super) fn compile<F: Formula<N>, const N: usize>(formula: F) -> Arc<dyn Kernel> {
    Arc::new(Compiled(formula))
}

/// A number type that kernels run on.
pub(crate) trait Lane: Value + Float + Element + Pod {
    fn run(kernel: &dyn Kernel, tile: Tile<Self>);

    /// Without gradient, values decay into subnormals, which many processors are slow on. They are
    /// zeroed early enough for their products with small factors to be normal too.
    #[inline(always)]
    fn flushed(self) -> Self {
        if self.abs() < Self::min_positive_value() / Self::epsilon() { Self::zero() } else { self }
    }
}

impl Lane for f32 {
    fn run(kernel: &dyn Kernel, tile: Tile<Self>) {
        kernel.run_f32(tile);
    }
}

impl Lane for f64 {
    fn run(kernel: &dyn Kernel, tile: Tile<Self>) {
        kernel.run_f64(tile);
    }
}

/// Evaluates `$body` with `$lane` as `f64` if `$dtype` is that, and else as `f32`.
macro_rules! with_lane {
    ($dtype:expr, $lane:ident => $body:expr) => {
        if $dtype == burn::tensor::DType::F64 {
            type $lane = f64;
            $body
        } else {
            type $lane = f32;
            $body
        }
    };
}
pub(super) use with_lane;

/// Consecutive elements of one parameter.
pub(crate) struct Tile<'a, 'b, E> {
    /// Gets the new weights. It holds the old ones if `in_place`, and the gradient otherwise.
    pub target: &'a mut [E],
    pub other: &'a [E],
    pub in_place: bool,
    /// The tile's part of each buffer begins at `start`.
    pub state: &'a mut [&'b mut [E]],
    pub start: usize,
    /// What the gradient and the old weight are multiplied by first.
    pub scale: f64,
    pub retained: f64,
}

struct Compiled<F, const N: usize>(F);

impl<F: Formula<N>, const N: usize> Compiled<F, N> {
    fn run_whole<V: Value>(&self, weight: V, grad: V, state: &mut Vec<V>) -> V {
        let (weight, updated) =
            self.0.apply(weight, grad, std::array::from_fn(|_| state.remove(0)));
        state.splice(..0, updated);
        weight
    }

    fn run<E: Lane>(&self, tile: Tile<E>) {
        if tile.in_place {
            Arch::new().dispatch(Loop::<_, _, N, true>(self.0, tile));
        } else {
            Arch::new().dispatch(Loop::<_, _, N, false>(self.0, tile));
        }
    }
}

impl<F: Formula<N>, const N: usize> Kernel for Compiled<F, N> {
    fn slots(&self) -> usize {
        N
    }

    fn idle(&self) -> Idle {
        self.0.idle()
    }

    fn run_f32(&self, tile: Tile<f32>) {
        self.run(tile);
    }

    fn run_f64(&self, tile: Tile<f64>) {
        self.run(tile);
    }

    fn run_tensors(
        &self,
        weight: Tensor<1>,
        grad: Tensor<1>,
        state: &mut Vec<Tensor<1>>,
    ) -> Tensor<1> {
        self.run_whole(weight, grad, state)
    }

    #[cfg(feature = "gpu")]
    fn run_symbols(&self, weight: Symbol, grad: Symbol, state: &mut Vec<Symbol>) -> Symbol {
        self.run_whole(weight, grad, state)
    }
}

struct Loop<'a, 'b, E, F, const N: usize, const IN_PLACE: bool>(F, Tile<'a, 'b, E>);

impl<E: Lane, F: Formula<N>, const N: usize, const IN_PLACE: bool> WithSimd
    for Loop<'_, '_, E, F, N, IN_PLACE>
{
    type Output = ();

    /// Compiled once for each instruction set, and vectorized by the compiler. No operation is
    /// fused or reordered, so every instruction set and thread count gives the same bits.
    #[inline(always)]
    fn with_simd<S: Simd>(self, _simd: S) {
        let Self(formula, Tile { target, other, state, start, scale, retained, .. }) = self;
        let len = target.len();
        let state = state.first_chunk_mut::<N>().expect("there is a buffer for each slot");
        let mut state = state.each_mut().map(|buffer| &mut buffer[start..]);
        // Checked here, so that the loop has no bounds checks and vectorizes to its end.
        assert!(other.len() >= len);
        for state in &state {
            assert!(state.len() >= len);
        }
        for index in 0..len {
            let (weight, grad) = if IN_PLACE {
                (target[index], other[index])
            } else {
                (other[index], target[index])
            };
            let old = std::array::from_fn(|slot| state[slot][index]);
            let (weight, updated) = formula.apply(weight.times(retained), grad.times(scale), old);
            target[index] = weight.flushed();
            for (state, value) in state.iter_mut().zip(updated) {
                state[index] = value.flushed();
            }
        }
    }
}
