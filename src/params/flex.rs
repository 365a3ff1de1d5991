//! Zero-copy access to the storage of Flex tensors.

use burn::{
    backend::{DispatchDevice, Flex},
    tensor::{Device, Tensor},
};
pub(crate) use burn_flex::FlexTensor;

/// Whether [`into_storage`] can open the float tensors of this device.
pub(crate) fn holds(device: &Device) -> bool {
    matches!(device.as_dispatch(), DispatchDevice::Flex(_))
}

pub(crate) fn into_storage<const D: usize>(tensor: Tensor<D>) -> FlexTensor {
    tensor.try_into_primitive::<Flex>().expect("the caller checked the device")
}

pub(crate) fn from_storage<const D: usize>(storage: FlexTensor) -> Tensor<D> {
    Tensor::from_primitive::<Flex>(storage)
}

/// Storage that holds exactly the tensor's elements, in row-major order. Only a view is copied.
pub(crate) fn packed(storage: FlexTensor) -> FlexTensor {
    let layout = storage.layout();
    let is_whole = storage.bytes().len() == layout.num_elements() * storage.dtype().size();
    if is_whole && layout.is_contiguous() { storage } else { storage.to_contiguous() }
}

/// The width of a matrix and the distance between its rows, if there are gaps between them.
pub(crate) fn padded_rows(storage: &FlexTensor) -> Option<(usize, usize)> {
    let (rows, width, pitch, step) = storage.layout().as_2d_strides()?;
    let pitch = usize::try_from(pitch).ok()?;
    let is_whole = storage.bytes().len() == rows * pitch * storage.dtype().size();
    let is_padded =
        step == 1 && (1..pitch).contains(&width) && storage.layout().start_offset() == 0;
    (is_whole && is_padded).then_some((width, pitch))
}
