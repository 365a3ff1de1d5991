//! The L2 norm of all of a model's gradients, in one read.

use burn::{
    module::{Module, ModuleVisitor, Param},
    optim::GradientsParams,
    tensor::{Device, Tensor},
};
use pulp::Arch;

use super::{kernel::Lane, parallel, sparse};
use crate::params::precision;
use crate::params::with_stand_ins;

pub(super) fn global_norm(model: &impl Module, grads: &mut GradientsParams) -> f64 {
    let mut squares = Squares { grads, on_host: 0.0, on_devices: Vec::new() };
    with_stand_ins(|| model.visit(&mut squares));
    let read_back = squares.on_devices.into_iter().map(|(_, sum)| sum.into_scalar::<f64>());
    (squares.on_host + read_back.sum::<f64>()).sqrt()
}

struct Squares<'a> {
    grads: &'a mut GradientsParams,
    on_host: f64,
    /// Summed where they are, so that each device is waited for once.
    on_devices: Vec<(Device, Tensor<1>)>,
}

impl ModuleVisitor for Squares<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Some(grad) = self.grads.get::<D>(param.id) else { return };
        if let Some(table) = sparse::offered() {
            let (sum, ticket) = table.sum_of_squares(&grad.to_data());
            self.grads
                .register(param.id, Tensor::<D>::from_data(ticket, (&grad.device(), grad.dtype())));
            self.on_host += sum;
            return;
        }
        let (device, dtype) = (grad.device(), precision(grad.dtype()));
        let grad = grad.cast(dtype);
        #[cfg(feature = "flex")]
        if crate::params::flex::holds(&device) {
            let storage = crate::params::flex::packed(crate::params::flex::into_storage(grad));
            self.on_host +=
                super::kernel::with_lane!(dtype, E => sum_of_squares::<E>(storage.storage()));
            return;
        }
        let sum = grad.square().sum();
        match self
            .on_devices
            .iter_mut()
            .find(|(other, total)| *other == device && total.dtype() == dtype)
        {
            Some((_, total)) => *total = total.clone() + sum,
            None => self.on_devices.push((device, sum)),
        }
    }
}

/// The order of addition is fixed, so no number of threads or width of vectors changes a bit.
pub(super) fn sum_of_squares<E: Lane>(values: &[E]) -> f64 {
    const STRIP: usize = 1 << 16;
    if values.len() > STRIP {
        let mut sums = vec![0.0; values.len().div_ceil(STRIP)];
        parallel::for_each(values.chunks(STRIP).zip(&mut sums), |(strip, sum)| {
            *sum = sum_of_squares(strip)
        });
        return sums.iter().sum();
    }
    let (rounds, rest) = values.as_chunks::<64>();
    let sums = Arch::new().dispatch(
        #[inline(always)]
        || {
            let mut sums = [E::zero(); 64];
            for round in rounds {
                for lane in 0..64 {
                    sums[lane] = sums[lane] + round[lane].squared();
                }
            }
            sums
        },
    );
    sums.into_iter()
        .chain(rest.iter().map(|value| value.squared()))
        .map(|sum| sum.elem::<f64>())
        .sum()
}
