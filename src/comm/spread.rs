//! What becomes of a sum: of a strip of it on the host, or of a whole tensor on a GPU.

use burn::tensor::Tensor;

pub(crate) trait Spread<S: ?Sized>: Sync {
    /// Takes one stretch of a sum to the local workers, whose weights in it are given. It may change
    /// `sum` and the buffer's companions.
    fn spread(
        &self,
        sum: &mut S,
        companions: &mut [&mut S],
        workers: &mut [&mut S],
        weights: &[f64],
    );
}

/// Every worker takes the sum as it is.
pub(crate) struct Overwrite;

impl<S: Assign + ?Sized> Spread<S> for Overwrite {
    fn spread(&self, sum: &mut S, _: &mut [&mut S], workers: &mut [&mut S], _: &[f64]) {
        workers.iter_mut().for_each(|values| values.assign(sum));
    }
}

pub(crate) trait Assign {
    fn assign(&mut self, values: &Self);
}

impl<E: Copy> Assign for [E] {
    fn assign(&mut self, values: &Self) {
        self.copy_from_slice(values);
    }
}

impl Assign for Tensor<1> {
    fn assign(&mut self, values: &Self) {
        self.clone_from(values);
    }
}
