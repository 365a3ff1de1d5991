use burn::tensor::{DType, Device, Shape, Tensor, TensorData};

use super::{Place, carried, concatenated, for_other_threads, is_finite, precision};
use crate::backend::is_gpu;

/// The values of a float tensor in `f32` or `f64`, left in the memory that they are computed in.
#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "it takes the room of the tensor that it stands for")]
pub(crate) enum Buffer {
    Host(TensorData),
    Gpu {
        values: Tensor<1>,
        shape: Shape,
        /// The type that they take on the host, which may be wider.
        dtype: DType,
    },
}

pub(crate) fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype {
        tensor
    } else if tensor.shape().num_elements() == 0 {
        Tensor::empty(tensor.shape(), (&tensor.device(), dtype))
    } else {
        tensor.cast(dtype)
    }
}

/// Nothing is computed on an empty tensor, here or elsewhere: Burn may fuse that with the work on
/// a single number before it, and then does neither.
pub(crate) fn zeros(len: usize, device: &Device, dtype: DType) -> Tensor<1> {
    if len == 0 {
        Tensor::empty([0], (device, dtype))
    } else {
        Tensor::zeros([len], (device, dtype))
    }
}

pub(crate) fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let len = tensor.shape().num_elements();
    reshaped(tensor, [len].into())
}

/// To Burn's `reshape`, a size of 0 means the old size.
pub(super) fn reshaped<const OLD: usize, const D: usize>(
    tensor: Tensor<OLD>,
    shape: Shape,
) -> Tensor<D> {
    if shape.num_elements() == 0 {
        Tensor::empty(shape, (&tensor.device(), tensor.dtype()))
    } else {
        tensor.reshape(shape)
    }
}

impl Buffer {
    /// Only a view is copied.
    pub fn of<const D: usize>(tensor: Tensor<D>) -> Self {
        let (dtype, tensor) = (precision(tensor.dtype()), tensor.without_autodiff());
        if is_gpu(&tensor.device()) {
            Self::Gpu { shape: tensor.shape(), values: flat(cast(tensor, dtype)), dtype }
        } else {
            Self::Host(tensor.into_data().convert_dtype(dtype))
        }
    }

    /// For reading a tensor of `f32` or `f64` that stays in use. On Flex, nothing is copied unless
    /// the tensor is changed while this lives.
    pub fn borrowing(tensor: &Tensor<1>) -> Self {
        #[cfg(feature = "flex")]
        if super::flex::holds(&tensor.device()) {
            let storage = super::flex::packed(super::flex::into_storage(tensor.clone()));
            let bytes = super::borrowed(storage.data_arc(), |bytes| bytes);
            return Self::Host(TensorData::from_bytes(bytes, tensor.shape(), tensor.dtype()));
        }
        Self::of(tensor.clone())
    }

    /// In `f64` whenever it is on the host.
    pub fn widened(self) -> Self {
        match self {
            Self::Host(data) => Self::Host(data.convert_dtype(DType::F64)),
            Self::Gpu { values, shape, .. } => Self::Gpu { values, shape, dtype: DType::F64 },
        }
    }

    pub fn shape(&self) -> &Shape {
        match self {
            Self::Host(data) => data.shape(),
            Self::Gpu { shape, .. } => shape,
        }
    }

    /// The type that it has on the host.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(data) => data.dtype(),
            Self::Gpu { dtype, .. } => *dtype,
        }
    }

    /// The GPU that it is on, and its type there.
    pub fn gpu(&self) -> Place {
        let Self::Gpu { values, .. } = self else { return None };
        Some((values.device(), values.dtype()))
    }

    /// For another thread; see [`for_other_threads`].
    pub fn handed_over(self) -> Self {
        if self.gpu().is_some() { for_other_threads(|| self.clone()) } else { self }
    }

    pub fn zeros_like(&self) -> Self {
        match self {
            Self::Host(data) => {
                Self::Host(TensorData::full_dtype(data.shape().clone(), 0, data.dtype()))
            }
            Self::Gpu { values, shape, dtype } => Self::Gpu {
                values: zeros(shape.num_elements(), &values.device(), values.dtype()),
                shape: shape.clone(),
                dtype: *dtype,
            },
        }
    }

    /// With the same values in another shape.
    pub fn reshaped(self, shape: impl Into<Shape>) -> Self {
        match self {
            Self::Host(data) => {
                let (bytes, _, dtype) = data.into_parts();
                Self::Host(TensorData::from_bytes(bytes, shape.into(), dtype))
            }
            Self::Gpu { values, dtype, .. } => Self::Gpu { values, shape: shape.into(), dtype },
        }
    }

    /// With the values that a tensor of the type `stored` would hold.
    pub fn rounded(self, stored: DType) -> Self {
        match self {
            Self::Host(data) => {
                Self::Host(data.convert_dtype(stored).convert_dtype(precision(stored)))
            }
            Self::Gpu { values, shape, dtype } => {
                Self::Gpu { values: cast(cast(values, stored), precision(stored)), shape, dtype }
            }
        }
    }

    /// Buffers of one type end to end, on a GPU if any of them is.
    pub fn joined(parts: &[&Self]) -> Self {
        let (shape, dtype) = (
            [parts.iter().map(|part| part.shape().num_elements()).sum::<usize>()],
            parts[0].dtype(),
        );
        let parts = parts.iter().filter(|part| part.shape().num_elements() > 0);
        let Some((device, stored)) = parts.clone().find_map(|part| part.gpu()) else {
            let bytes = parts.filter_map(|part| part.as_host()).map(TensorData::as_bytes);
            return Self::Host(concatenated(bytes, shape, dtype));
        };
        let mut parts: Vec<_> =
            parts.map(|&part| part.clone().into_flat(&device, stored)).collect();
        let values = if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, 0) };
        Self::Gpu { values, shape: shape.into(), dtype }
    }

    /// The values from `start` on that fill a shape. On the host they are copied.
    pub fn part(&self, start: usize, shape: Shape) -> Self {
        let (len, dtype) = (shape.num_elements(), self.dtype());
        match self {
            Self::Host(data) => {
                let bytes = &data.as_bytes()[start * dtype.size()..][..len * dtype.size()];
                Self::Host(concatenated([bytes], shape, dtype))
            }
            Self::Gpu { values, .. } => {
                Self::Gpu { values: values.clone().narrow(0, start, len), shape, dtype }
            }
        }
    }

    fn as_host(&self) -> Option<&TensorData> {
        if let Self::Host(data) = self { Some(data) } else { None }
    }

    /// Many buffers come back faster through [`download`](super::download).
    pub fn into_data(self) -> TensorData {
        match self {
            Self::Host(data) => data,
            Self::Gpu { shape, dtype, .. } if shape.num_elements() == 0 => {
                TensorData::full_dtype(shape, 0, dtype)
            }
            Self::Gpu { .. } => super::download(vec![self]).remove(0),
        }
    }

    /// Brings it to the host, if it is not there.
    pub fn on_host(&mut self) -> &mut TensorData {
        match self {
            Self::Host(data) => data,
            Self::Gpu { .. } => {
                *self = Self::Host(self.clone().into_data());
                self.on_host()
            }
        }
    }

    /// Its values end to end, on a device without autodiff.
    pub fn into_flat(self, device: &Device, dtype: DType) -> Tensor<1> {
        match self {
            Self::Host(data) => {
                let len = data.num_elements();
                let bytes = data.convert_dtype(dtype).into_bytes();
                Tensor::from_data(TensorData::from_bytes(bytes, [len], dtype), (device, dtype))
            }
            Self::Gpu { values, .. } => cast(carried(values, device), dtype),
        }
    }

    pub fn into_tensor<const D: usize>(self, device: &Device, dtype: DType) -> Tensor<D> {
        match self {
            Self::Host(data) => Tensor::from_data(data.convert_dtype(dtype), (device, dtype)),
            Self::Gpu { ref shape, .. } => {
                let shape = shape.clone();
                let values = self.into_flat(&device.clone().inner(), dtype);
                super::in_context_of(device, reshaped(values, shape))
            }
        }
    }

    /// Whether none has a NaN or an infinity. One number comes back from the GPUs for all.
    pub fn are_finite<'a>(buffers: impl IntoIterator<Item = &'a Self>) -> bool {
        let buffers: Vec<_> = buffers.into_iter().collect();
        #[cfg(feature = "gpu")]
        {
            let mut squares = super::gpu::Squares::default();
            for buffer in &buffers {
                if let Self::Gpu { values, .. } = buffer {
                    squares.add(values.clone());
                }
            }
            // Zero times a finite value is zero, and times any other NaN.
            if squares.sum(0.0).is_some_and(|sum| sum.into_scalar::<f64>() != 0.0) {
                return false;
            }
        }
        buffers.into_iter().filter_map(Self::as_host).all(is_finite)
    }
}
