//! Zero-copy access to the storage of Flex tensors.

pub(crate) use burn::backend::flex::FlexTensor;
use burn::{
    backend::{DispatchDevice, Flex},
    tensor::Tensor,
};

/// Whether [`into_storage`] can open this tensor.
pub(crate) fn is_plain<const D: usize>(tensor: &Tensor<D>) -> bool {
    matches!(tensor.device().as_dispatch(), DispatchDevice::Flex(_)) && tensor.dtype().is_float()
}

/// The tensor's storage, holding exactly its elements in row-major order. Only a view is copied.
pub(crate) fn into_storage<const D: usize>(tensor: Tensor<D>) -> FlexTensor {
    tensor.try_into_primitive::<Flex>().expect("the caller checked `is_plain`").to_contiguous()
}

pub(crate) fn from_storage<const D: usize>(storage: FlexTensor) -> Tensor<D> {
    Tensor::from_primitive::<Flex>(storage)
}
