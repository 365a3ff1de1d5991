//! What all kernels need before a launch.

use burn::{
    backend::{
        TensorMetadata,
        ops::{FloatTensorOps, IntTensorOps},
    },
    tensor::{DType, Shape, TensorData},
};
pub(crate) use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, ops::numeric::empty_device_contiguous_dtype};
use cubecl::{calculate_cube_count_elemwise, prelude::*, tensor_vector_size_parallel};

/// A unit for each of `units` pieces of work.
pub(crate) fn grid(client: &Client, units: usize) -> (CubeCount, CubeDim) {
    let dim = CubeDim::new(client, units);
    (calculate_cube_count_elemwise(client, units, dim), dim)
}

pub(crate) fn element(tensor: &CubeTensor) -> ElemType {
    burn::backend::cubecl::dtype_to_elem_type(tensor.dtype)
}

/// The narrowest that reaches every element.
pub(crate) fn addresses<'a>(tensors: impl IntoIterator<Item = &'a CubeTensor>) -> AddressType {
    tensors.into_iter().map(CubeTensor::required_address_type).max().unwrap_or_default()
}

/// The most elements of a tensor that one access can take.
pub(crate) fn vector_size(tensor: &CubeTensor) -> usize {
    let sizes = tensor.client.io_optimized_vector_sizes(tensor.dtype.size().max(4));
    if tensor.is_contiguous() {
        return tensor_vector_size_parallel(
            sizes,
            &[tensor.meta.num_elements()].into(),
            &[1].into(),
            0,
        );
    }
    tensor_vector_size_parallel(
        sizes,
        tensor.meta.shape(),
        tensor.meta.strides(),
        tensor.rank() - 1,
    )
}

/// Uninitialized, on the device of `beside`.
pub(crate) fn empty(beside: &CubeTensor, shape: Shape, dtype: DType) -> CubeTensor {
    empty_device_contiguous_dtype(beside.client.clone(), beside.device.clone(), shape, dtype)
}

/// A flat tensor that may be written to. It is copied only if someone else holds it.
pub(crate) fn owned(tensor: CubeTensor) -> CubeTensor {
    if tensor.can_mut() && tensor.is_contiguous() { tensor } else { tensor.copy() }
}

/// A buffer is never empty, because a kernel cannot be given such a one.
pub(crate) fn upload_indices(beside: &CubeTensor, mut indices: Vec<u32>) -> BufferArg {
    indices.push(0);
    let len = indices.len();
    CubeBackend::int_from_data(TensorData::new(indices, [len]), &beside.device).into_buffer_arg()
}

/// In the type of `beside`.
pub(crate) fn upload_numbers(beside: &CubeTensor, mut numbers: Vec<f64>) -> BufferArg {
    numbers.push(0.0);
    let len = numbers.len();
    let data = TensorData::new(numbers, [len]).convert_dtype(beside.dtype);
    CubeBackend::float_from_data(data, &beside.device).into_buffer_arg()
}
