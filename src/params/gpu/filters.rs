//! Keeps Burn's optimizers from a layout that its fusion gets wrong.
//!
//! A convolution's gradient has its channels last in memory. If there is only one filter, of an even
//! height, fused work on it and on the packed weight pairs the wrong elements. A worker's share of a
//! split layer may be such a filter.

use burn::{
    module::{Module, ModuleVisitor, Param},
    optim::GradientsParams,
    tensor::Tensor,
};

use crate::{
    backend::is_gpu,
    params::{buffer::reshaped, flat, with_stand_ins},
};

/// Gives the gradients of single filters the layout of their weights.
pub(crate) fn pack_single_filters(
    model: &impl Module,
    mut grads: GradientsParams,
) -> GradientsParams {
    struct Packing<'a>(&'a mut GradientsParams);
    impl ModuleVisitor for Packing<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if D > 2
                && param.lazy_shape()[0] == 1
                && is_gpu(&param.lazy_device())
                && let Some(grad) = self.0.remove::<D>(param.id)
            {
                let shape = grad.shape();
                self.0.register::<D>(param.id, reshaped(flat(grad), shape));
            }
        }
    }
    with_stand_ins(|| model.visit(&mut Packing(&mut grads)));
    grads
}
