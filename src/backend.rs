//! Devices by name, for job files and command lines.

use burn::tensor::Device;

/// Why a device cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The name is not that of any backend.
    #[error("{0:?} is no device: write cpu, flex, ndarray, cuda, wgpu, or such as cuda:1")]
    Unknown(String),
    /// The backend is not compiled in.
    #[error("this device needs burn-convoy's `{0}` feature")]
    NotBuilt(String),
}

/// The device of a name: `flex`, `ndarray`, `cuda` or `wgpu`, each with the feature of that name, or
/// `cpu` for the first two. `cuda:1` and `wgpu:1` are the second GPU.
///
/// # Errors
/// If there is no such device, or its feature is off.
pub fn open_device(name: &str) -> Result<Device, DeviceError> {
    let unknown = || DeviceError::Unknown(name.into());
    let (backend, index) = match name.split_once(':') {
        Some((backend, index)) => {
            (backend, Some(index.trim().parse::<u16>().map_err(|_| unknown())?))
        }
        None => (name, None),
    };
    match (&*backend.trim().to_lowercase(), index) {
        #[cfg(feature = "flex")]
        ("cpu" | "flex", None) => Ok(Device::flex()),
        #[cfg(feature = "ndarray")]
        #[allow(deprecated, unreachable_patterns, reason = "Burn 0.22 still ships it")]
        ("cpu" | "ndarray", None) => Ok(Device::ndarray()),
        #[cfg(feature = "cuda")]
        ("cuda", index) => Ok(Device::cuda(usize::from(index.unwrap_or(0)))),
        #[cfg(feature = "wgpu")]
        ("wgpu", index) => {
            Ok(Device::wgpu(index.map_or(burn::tensor::DeviceKind::DefaultDevice, |index| {
                burn::tensor::DeviceKind::DiscreteGpu(index.into())
            })))
        }
        #[allow(unreachable_patterns)]
        ("cpu", None) => Err(DeviceError::NotBuilt("flex".into())),
        #[allow(unreachable_patterns)]
        (backend @ ("flex" | "ndarray"), None) | (backend @ ("cuda" | "wgpu"), _) => {
            Err(DeviceError::NotBuilt(backend.into()))
        }
        _ => Err(unknown()),
    }
}
