use std::ops::{Add, Div, Mul, Sub};

use burn::tensor::Tensor;

/// What an update formula computes with: one number in a CPU kernel, or a whole Burn tensor.
pub(super) trait Value:
    Clone + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn times(self, factor: f64) -> Self;

    fn plus(self, term: f64) -> Self;

    fn root(self) -> Self;
}

macro_rules! impl_value_for_float {
    ($($float:ty),*) => {$(
        impl Value for $float {
            #[inline(always)]
            fn times(self, factor: f64) -> Self {
                self * factor as Self
            }

            #[inline(always)]
            fn plus(self, term: f64) -> Self {
                self + term as Self
            }

            #[inline(always)]
            fn root(self) -> Self {
                self.sqrt()
            }
        }
    )*};
}

impl_value_for_float!(f32, f64);

impl<const D: usize> Value for Tensor<D> {
    fn times(self, factor: f64) -> Self {
        if factor == 1.0 { self } else { self.mul_scalar(factor) }
    }

    fn plus(self, term: f64) -> Self {
        self.add_scalar(term)
    }

    fn root(self) -> Self {
        self.sqrt()
    }
}
