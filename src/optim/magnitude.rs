//! Clipping by the L2 norm of all of a model's gradients, which takes one read of them.

use burn::{
    module::{Module, ModuleVisitor, Param},
    optim::GradientsParams,
    tensor::Tensor,
};
use pulp::Arch;

use super::{
    kernel::{Lane, with_lane},
    parallel, sparse,
};
use crate::params::{Buffer, with_stand_ins};

/// What the gradients are multiplied by.
#[derive(Clone)]
pub(super) enum Scale {
    Known(f64),
    /// For a model that is all on GPUs, so that a step never waits for them.
    #[cfg(feature = "gpu")]
    OnGpu(std::sync::Arc<Tensor<1>>),
}

impl Scale {
    /// That which leaves the gradients with a norm of at most `limit`.
    pub fn to_norm(limit: f64, model: &impl Module, grads: &mut GradientsParams) -> Self {
        let mut squares = Squares {
            grads,
            on_host: None,
            #[cfg(feature = "gpu")]
            on_gpus: Default::default(),
        };
        with_stand_ins(|| model.visit(&mut squares));
        #[cfg(feature = "gpu")]
        match (squares.on_gpus.sum(1.0), &mut squares.on_host) {
            (Some(sum), None) => {
                return Self::OnGpu((sum.sqrt().recip() * limit).clamp_max(1.0).into());
            }
            (Some(sum), Some(on_host)) => *on_host += sum.into_scalar::<f64>(),
            (None, _) => {}
        }
        Self::Known((limit / squares.on_host.unwrap_or(0.0).sqrt()).min(1.0))
    }
}

struct Squares<'a> {
    grads: &'a mut GradientsParams,
    on_host: Option<f64>,
    #[cfg(feature = "gpu")]
    on_gpus: crate::params::gpu::Squares,
}

impl Squares<'_> {
    fn add<const D: usize>(&mut self, grad: Tensor<D>) {
        #[cfg(feature = "gpu")]
        if crate::backend::is_gpu(&grad.device()) {
            return self.on_gpus.add(grad);
        }
        let dtype = crate::params::precision(grad.dtype());
        let grad = crate::params::cast(grad, dtype);
        #[cfg(feature = "flex")]
        if crate::params::flex::holds(&grad.device()) {
            let storage = crate::params::flex::packed(crate::params::flex::into_storage(grad));
            *self.on_host.get_or_insert(0.0) +=
                with_lane!(dtype, E => sum_of_squares::<E>(storage.storage()));
            return;
        }
        *self.on_host.get_or_insert(0.0) += grad.square().sum().into_scalar::<f64>();
    }
}

impl ModuleVisitor for Squares<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Some(grad) = self.grads.get::<D>(param.id) else { return };
        let Some(table) = sparse::offered() else { return self.add(grad) };
        match table.peek_gradient(&grad.into_data()) {
            Buffer::Gpu { values, .. } => self.add(values),
            Buffer::Host(sums) => {
                *self.on_host.get_or_insert(0.0) +=
                    with_lane!(sums.dtype(), E => sum_of_squares::<E>(sparse::lanes(&sums)));
            }
        }
    }
}

/// The order of addition is fixed, so no number of threads or width of vectors changes a bit.
fn sum_of_squares<E: Lane>(values: &[E]) -> f64 {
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
