use std::ops::Range;

use num_traits::AsPrimitive;
use pulp::{Arch, Simd, WithSimd};

/// Numbers in a type that holds the stored ones exactly, so that bytes stay bytes in the window.
#[derive(Debug)]
pub(in crate::data) enum Numbers {
    U8(Vec<u8>),
    I32(Vec<i32>),
    I64(Vec<i64>),
    F32(Vec<f32>),
    F64(Vec<f64>),
}

macro_rules! with_vec {
    ($numbers:expr, $vec:ident => $body:expr) => {
        match $numbers {
            Numbers::U8($vec) => $body,
            Numbers::I32($vec) => $body,
            Numbers::I64($vec) => $body,
            Numbers::F32($vec) => $body,
            Numbers::F64($vec) => $body,
        }
    };
}

impl Numbers {
    /// Appends some of the numbers to `out`, converted as by `as`.
    pub fn append<T: Copy + 'static>(&self, range: Range<usize>, out: &mut Vec<T>)
    where
        u8: AsPrimitive<T>,
        i32: AsPrimitive<T>,
        i64: AsPrimitive<T>,
        f32: AsPrimitive<T>,
        f64: AsPrimitive<T>,
    {
        with_vec!(self, numbers => Arch::new().dispatch(Convert(&numbers[range], out)));
    }

    pub fn fetch(&self, range: Range<usize>) {
        with_vec!(self, numbers => crate::cache::fetch(&numbers[range]));
    }

    /// The first of some numbers that is not an integer.
    pub fn first_fraction(&self, range: Range<usize>) -> Option<f64> {
        let is_fraction = |number: &f64| number.fract() != 0.0;
        match self {
            Self::F32(numbers) => {
                numbers[range].iter().map(|&number| number.into()).find(is_fraction)
            }
            Self::F64(numbers) => numbers[range].iter().copied().find(is_fraction),
            _ => None,
        }
    }

    /// Gives back the room that a growing vector has left over, which the window does not count.
    pub fn shrink_to_fit(&mut self) {
        with_vec!(self, numbers => numbers.shrink_to_fit());
    }
}

/// A conversion loop that is compiled for each instruction set.
struct Convert<'a, From, To>(&'a [From], &'a mut Vec<To>);

impl<From: AsPrimitive<To>, To: Copy + 'static> WithSimd for Convert<'_, From, To> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _simd: S) {
        self.1.extend(self.0.iter().map(|number| number.as_()));
    }
}
