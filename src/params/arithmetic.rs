//! Arithmetic on host buffers.

use burn::tensor::{DType, Device, Element, Tensor, TensorData};
use bytemuck::{Pod, cast_slice_mut};
use num_traits::Float;
use pulp::Arch;

/// The type that arithmetic on a stored type is done in.
pub(crate) fn precision(stored: DType) -> DType {
    if stored == DType::F64 { DType::F64 } else { DType::F32 }
}

pub(crate) fn all_finite<E: Float>(values: &[E]) -> bool {
    Arch::new().dispatch(
        #[inline(always)]
        || values.iter().fold(true, |all, value| all & (value.abs() < E::infinity())),
    )
}

/// True also for a buffer that holds no floats.
pub(crate) fn is_finite(buffer: &TensorData) -> bool {
    match buffer.as_slice::<f32>() {
        Ok(values) => all_finite(values),
        Err(_) => !buffer.dtype().is_float() || buffer.iter().all(f64::is_finite),
    }
}

fn values<E: Element>(buffer: &mut TensorData) -> &mut [E] {
    if buffer.num_elements() == 0 {
        &mut []
    } else {
        buffer.as_mut_slice().expect("an `f32` or `f64` buffer")
    }
}

/// A tensor of the buffer's own type, where `from_data` would take the device's.
pub(crate) fn exact_tensor<const D: usize>(buffer: TensorData, device: &Device) -> Tensor<D> {
    let dtype = buffer.dtype();
    Tensor::from_data(buffer, (device, dtype))
}

/// The bytes of an `f32` or `f64` buffer.
pub(crate) fn bytes_mut(buffer: &mut TensorData) -> &mut [u8] {
    match buffer.dtype() {
        DType::F64 => cast_slice_mut(values::<f64>(buffer)),
        _ => cast_slice_mut(values::<f32>(buffer)),
    }
}

/// `target ← kept·target + added·other`, for two `f32` or two `f64` buffers.
pub(crate) fn blend(target: &mut TensorData, kept: f64, other: &TensorData, added: f64) {
    fn run<E: Element + Float + Pod>(
        target: &mut TensorData,
        kept: E,
        other: &TensorData,
        added: E,
    ) {
        for (value, &other) in
            values::<E>(target).iter_mut().zip(other.as_slice::<E>().unwrap_or(&[]))
        {
            *value = kept * *value + added * other;
        }
    }
    assert_eq!(target.dtype(), other.dtype(), "blended buffers have one type");
    match target.dtype() {
        DType::F64 => run(target, kept, other, added),
        _ => run(target, kept as f32, other, added as f32),
    }
}
