//! Takes the float tensors out of a replica, so that they can be changed in place, and puts them back.

use std::{slice, vec};

use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::{DType, Device, Tensor, TensorData},
};

use super::{Buffer, Listing, Role, staged, with_stand_ins};

/// Lets `change` work on the tensors whose role is `wanted`.
pub(crate) fn with_buffers<M: Module, E>(
    model: M,
    listings: &[Listing],
    wanted: &[Role],
    change: impl FnOnce(Vec<Buffer>) -> Result<Vec<Buffer>, E>,
) -> Result<M, E> {
    let has = |role| listings.iter().any(|listing| listing.role == role);
    if !wanted.iter().any(|&role| has(role)) {
        return change(Vec::new()).map(|_| model);
    }
    if has(Role::Statistic) {
        // Burn parks each batch's statistics, and would later write them over ours. This applies them.
        drop(model.valid());
    }
    let mut take =
        Take { listings: listings.iter(), wanted, buffers: Vec::new(), origins: Vec::new() };
    let hollow = with_stand_ins(|| model.map(&mut take));
    let mut put =
        Put { buffers: change(take.buffers)?.into_iter(), origins: take.origins.into_iter() };
    Ok(with_stand_ins(|| hollow.map(&mut put)))
}

/// As [`with_buffers`], on the host.
pub(crate) fn with_host_tensors<M: Module, E>(
    model: M,
    listings: &[Listing],
    wanted: &[Role],
    change: impl FnOnce(Vec<TensorData>) -> Result<Vec<TensorData>, E>,
) -> Result<M, E> {
    with_buffers(model, listings, wanted, |buffers| staged(buffers, change))
}

/// What a buffer needs to become its tensor again.
struct Origin {
    device: Device,
    dtype: DType,
    tracked: bool,
}

struct Take<'a> {
    listings: slice::Iter<'a, Listing>,
    wanted: &'a [Role],
    buffers: Vec<Buffer>,
    /// One entry for every float tensor; `None` for those that stayed.
    origins: Vec<Option<Origin>>,
}

impl ModuleMapper for Take<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let tracked = param.is_require_grad();
        let role = self.listings.next().map(|listing| listing.role);
        let role = role.filter(|&role| role == Role::Opaque || tracked == (role == Role::Trained));
        let role =
            role.expect("a replica must stay in training mode, with the same parameters frozen for the whole epoch");
        if !self.wanted.contains(&role) {
            self.origins.push(None);
            return param;
        }
        param.map(|tensor| {
            let (device, dtype) = (tensor.device(), tensor.dtype());
            let placeholder = Tensor::empty([1; D], &device.clone().inner());
            self.origins.push(Some(Origin { device, dtype, tracked }));
            // In f64, a mean of equal statistics rounds back to them, so frozen layers do not drift.
            let buffer = Buffer::of(tensor);
            self.buffers.push(if role == Role::Statistic { buffer.widened() } else { buffer });
            placeholder
        })
    }
}

struct Put {
    buffers: vec::IntoIter<Buffer>,
    origins: vec::IntoIter<Option<Origin>>,
}

impl ModuleMapper for Put {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(Origin { device, dtype, tracked }) = self.origins.next().flatten() else {
            return param;
        };
        let buffer = self.buffers.next().expect("every buffer that was taken comes back");
        param.map(|_| buffer.into_tensor(&device, dtype).set_require_grad(tracked))
    }
}
