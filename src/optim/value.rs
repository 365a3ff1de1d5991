use std::ops::{Add, Div, Mul, Sub};

use burn::tensor::Tensor;

/// What a [`Formula`](super::Formula) computes with: one number in a CPU kernel, or a whole tensor.
pub trait Value:
    sealed::Sealed
    + Clone
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    /// `self · factor`
    fn times(self, factor: f64) -> Self;

    /// `self + term`
    fn plus(self, term: f64) -> Self;

    /// `√self`
    fn root(self) -> Self;

    /// `|self|`
    fn magnitude(self) -> Self;

    /// -1, 0 or 1.
    fn signed_unit(self) -> Self;

    /// The greater of the two.
    fn at_least(self, other: Self) -> Self;

    /// The nearest value in `low..=high`.
    fn within(self, low: f64, high: f64) -> Self;

    /// `keep · self + (1 − keep) · new`: one step of a moving average.
    #[inline(always)]
    fn blend(self, keep: f64, new: Self) -> Self {
        self.times(keep) + new.times(1.0 - keep)
    }

    /// `self²`
    #[inline(always)]
    fn squared(self) -> Self {
        self.clone() * self
    }
}

pub(super) mod sealed {
    pub trait Sealed {}
}

// Comparisons instead of `max` and `clamp`, whose handling of NaN does not vectorize as well.
macro_rules! impl_value_for_float {
    ($($float:ty),*) => {$(
        impl sealed::Sealed for $float {}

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

            #[inline(always)]
            fn magnitude(self) -> Self {
                self.abs()
            }

            #[inline(always)]
            fn signed_unit(self) -> Self {
                if self == 0.0 { self } else { self.signum() }
            }

            #[inline(always)]
            fn at_least(self, other: Self) -> Self {
                if self < other { other } else { self }
            }

            #[inline(always)]
            fn within(self, low: f64, high: f64) -> Self {
                if self > high as Self { high as Self } else { self.at_least(low as Self) }
            }
        }
    )*};
}

impl_value_for_float!(f32, f64);

impl sealed::Sealed for Tensor<1> {}

impl Value for Tensor<1> {
    fn times(self, factor: f64) -> Self {
        if factor == 1.0 { self } else { self.mul_scalar(factor) }
    }

    fn plus(self, term: f64) -> Self {
        self.add_scalar(term)
    }

    fn root(self) -> Self {
        self.sqrt()
    }

    fn magnitude(self) -> Self {
        self.abs()
    }

    fn signed_unit(self) -> Self {
        self.sign()
    }

    fn at_least(self, other: Self) -> Self {
        self.max_pair(other)
    }

    fn within(self, low: f64, high: f64) -> Self {
        match (low.is_finite(), high.is_finite()) {
            (true, true) => self.clamp(low, high),
            (true, false) => self.clamp_min(low),
            (false, true) => self.clamp_max(high),
            (false, false) => self,
        }
    }
}
