//! Devices by name, for job files and command lines, and the GPUs of this host.

use burn::tensor::Device;

/// Why a device cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The name is not that of any backend.
    #[error("{0:?} is no device: write default, cpu, flex, ndarray, cuda, wgpu, or such as cuda:1")]
    Unknown(String),
    /// The backend is not compiled in.
    #[error("this device needs burn-convoy's `{0}` feature")]
    NotBuilt(String),
    /// The backend is compiled in, but the machine lacks the GPU or its driver.
    #[error("there is no GPU {name:?}: {backend} finds {found} on this machine")]
    Absent {
        /// The device that was asked for.
        name: String,
        /// `CUDA` or `wgpu`.
        backend: &'static str,
        /// How many the backend has of that kind.
        found: usize,
    },
}

/// The device of a name: `flex`, `ndarray`, `cuda` or `wgpu`, each with the feature of that name, or
/// `cpu` for the first two. `cuda:1` and `wgpu:1` are the second GPU. `default` is Burn's default
/// device, which is a GPU if a feature asks for one.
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
    let device = match (&*backend.trim().to_lowercase(), index) {
        ("default", None) => Ok(Device::default()),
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
    }?;
    #[cfg(feature = "gpu")]
    gpu::check(name, &device)?;
    Ok(device)
}

/// Whether our kernels run on it, and its memory is not the host's.
pub(crate) fn is_gpu(_device: &Device) -> bool {
    cfg_select! {
        feature = "gpu" => gpu::of(_device).is_some(),
        _ => false,
    }
}

/// All GPUs of its kind, if `device` is the first of several.
pub(crate) fn gpus_led_by(_device: &Device) -> Vec<Device> {
    cfg_select! {
        feature = "gpu" => gpu::led_by(_device),
        _ => Vec::new(),
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use burn::{backend::DispatchDevice, tensor::Device};
    use cubecl::{
        Device as Gpu,
        device::{DeviceUnavailable, WgpuDeviceKind},
    };

    use super::DeviceError;

    pub fn of(device: &Device) -> Option<Gpu> {
        match device.clone().inner().as_dispatch() {
            DispatchDevice::Cube(gpu) => Some(gpu.clone()),
            _ => None,
        }
    }

    /// Burn would find out only at the first tensor, with a panic on another thread.
    pub fn check(name: &str, device: &Device) -> Result<(), DeviceError> {
        let (backend, found) = match of(device) {
            Some(Gpu::Cuda(gpu)) => ("CUDA", Gpu::cuda(gpu.index)),
            Some(Gpu::Wgpu(gpu)) => ("wgpu", Gpu::wgpu(gpu.kind)),
            _ => return Ok(()),
        };
        match found {
            Err(DeviceUnavailable::NoSuchDevice { available, .. }) => {
                Err(DeviceError::Absent { name: name.into(), backend, found: available })
            }
            _ => Ok(()),
        }
    }

    pub fn led_by(device: &Device) -> Vec<Device> {
        let nth = |index| match of(device)? {
            Gpu::Cuda(gpu) if gpu.index == 0 => Gpu::cuda(index).ok(),
            Gpu::Wgpu(gpu)
                if matches!(
                    gpu.kind,
                    WgpuDeviceKind::DefaultDevice | WgpuDeviceKind::DiscreteGpu(0)
                ) =>
            {
                Gpu::wgpu(WgpuDeviceKind::DiscreteGpu(index))
                    .and_then(|found| found.on(gpu.backend))
                    .ok()
            }
            _ => None,
        };
        let others = (1..).map_while(nth).map(|gpu| Device::new(DispatchDevice::Cube(gpu)));
        // To Burn, wgpu's default device is another than the same card by its number.
        let all: Vec<_> = [device.clone().inner()].into_iter().chain(others).collect();
        if all.len() > 1 { all } else { Vec::new() }
    }
}
