//! Opens a device on one of Burn's backends.

use crate::engine::Backend;
use anyhow::{Result, bail};
use burn::tensor::Device;

#[cfg(feature = "wgpu")]
const INSTALL_VULKAN: &str =
    "install a Vulkan driver (mesa-vulkan-drivers has one that needs no GPU)";

#[cfg_attr(
    not(any(feature = "cuda", feature = "wgpu", feature = "rocm")),
    expect(unused_variables)
)]
pub fn open(backend: Backend, index: Option<usize>) -> Result<Device> {
    match backend.base() {
        Backend::Flex => Ok(Device::flex()),
        #[cfg(feature = "cuda")]
        Backend::Cuda => pick(
            burn::tensor::DeviceType::Cuda,
            index.unwrap_or(0),
            "install the NVIDIA driver, and check `nvidia-smi`",
        ),
        #[cfg(feature = "wgpu")]
        Backend::Wgpu => {
            let chosen = pick(burn::tensor::DeviceType::Wgpu, index.unwrap_or(0), INSTALL_VULKAN)?;
            Ok(if index.is_some() { chosen } else { Device::wgpu(Default::default()) })
        }
        #[cfg(feature = "vulkan")]
        Backend::Vulkan => {
            let chosen =
                pick(burn::tensor::DeviceType::Vulkan, index.unwrap_or(0), INSTALL_VULKAN)?;
            Ok(if index.is_some() { chosen } else { Device::vulkan(Default::default()) })
        }
        #[cfg(feature = "metal")]
        Backend::Metal => {
            pick(burn::tensor::DeviceType::Metal, index.unwrap_or(0), "Metal needs macOS")
        }
        #[cfg(feature = "rocm")]
        Backend::Rocm => pick(
            burn::tensor::DeviceType::Rocm,
            index.unwrap_or(0),
            "install ROCm, and check `rocminfo`",
        ),
        _ => bail!("{backend} is not a Burn backend of this build"),
    }
}

/// Listing the devices first avoids the panic that opening a missing one gives.
#[cfg(any(feature = "cuda", feature = "wgpu", feature = "rocm"))]
fn pick(kind: burn::tensor::DeviceType, index: usize, advice: &str) -> Result<Device> {
    let devices = Device::enumerate(kind);
    match (devices.get(index), devices.len()) {
        (Some(device), _) => Ok(device.clone()),
        (None, 0) => bail!("no device was found; {advice}"),
        (None, count) => bail!("there is no --device {index}; the last is --device {}", count - 1),
    }
}
