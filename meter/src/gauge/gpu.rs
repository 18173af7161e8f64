//! A CubeCL device: its name, its driver, and what the driver charges.

use super::resident;
use crate::card::Card;
use crate::event::Platform;
use burn::backend::DispatchDevice;
use burn::cubecl::{self, RuntimeId, client::Client};
use burn::tensor::Device;

pub(crate) struct Gpu {
    device: cubecl::Device,
    name: String,
    #[cfg(feature = "cuda")]
    card: Option<super::nvml::Card>,
}

impl Gpu {
    pub fn of(device: &Device) -> Option<Self> {
        let device = device.clone().without_autodiff();
        let DispatchDevice::Cube(cube) = device.as_dispatch() else { return None };
        let identity = device.identity()?;
        Some(Self {
            #[cfg(feature = "cuda")]
            card: (cube.runtime() == RuntimeId::Cuda)
                .then(|| super::nvml::Card::at(identity.physical?.pci_address?))
                .flatten(),
            device: cube.clone(),
            name: identity.name,
        })
    }

    pub fn client(&self) -> Client {
        self.device.client()
    }

    pub fn is_cuda(&self) -> bool {
        self.device.runtime() == RuntimeId::Cuda
    }

    pub fn describe(&self, host: Platform) -> Platform {
        let is_unfused = burn::runtime_config().fusion().beam_search.max_explorations == Some(0);
        Platform {
            backend: self.backend_name().to_owned() + if is_unfused { ":unfused" } else { "" },
            card: Some(self.memory()),
            device: self.name.clone(),
            driver: self.driver().unwrap_or_default(),
            memory_source: "pool-at-each-launch".to_owned(),
            runtime_config: crate::runtime_config::changed(true),
            ..host
        }
    }

    /// Vulkan and Metal are wgpu with another compiler, which the device names.
    fn backend_name(&self) -> &'static str {
        #[cfg(feature = "wgpu")]
        if let cubecl::Device::Wgpu(device) = &self.device {
            use burn::backend::wgpu::WgpuBackend;
            match device.backend {
                WgpuBackend::Vulkan => return "vulkan",
                WgpuBackend::Metal => return "metal",
                _ => {}
            }
        }
        backend_name(self.device.runtime())
    }

    fn memory(&self) -> Card {
        let client = self.client();
        let limits = &client.properties().memory;
        Card {
            bytes: limits.max_memory().unwrap_or(Card::ASSUMED_WGPU.bytes),
            measured_context: self.context_bytes(),
            adapter_buffer_limit: (self.device.runtime() == RuntimeId::Wgpu)
                .then_some(limits.max_page_size),
        }
    }

    /// What the card holds apart from CubeCL's pages and other training jobs: the driver's context,
    /// and a desktop's share if it drives a screen. Only CUDA tells.
    fn context_bytes(&self) -> Option<u64> {
        #[cfg(feature = "cuda")]
        if let cubecl::Device::Cuda(device) = &self.device {
            let report = self.client().memory_report(cubecl::MemoryScope::Device);
            let others = self.card.as_ref().and_then(|card| Some(card.own_and_other_bytes()?.1));
            let used = super::context::used_bytes(device.index.try_into().ok()?)?;
            return used.checked_sub(report.usage().bytes_reserved + others.unwrap_or(0));
        }
        None
    }

    fn driver(&self) -> Option<String> {
        #[cfg(feature = "cuda")]
        if let Some(card) = &self.card {
            return card.driver();
        }
        #[cfg(feature = "wgpu")]
        if self.device.runtime() == RuntimeId::Wgpu {
            use burn::backend::wgpu::wgpu::{Backends, Instance};
            let instance = Instance::default();
            let adapters = burn::tensor::read_sync(instance.enumerate_adapters(Backends::PRIMARY));
            let info = adapters.iter().map(|a| a.get_info()).find(|info| info.name == self.name)?;
            return Some(format!("{} {} {}", info.backend, info.driver, info.driver_info));
        }
        None
    }

    /// What this process is charged now, and the most where the system tracks it.
    pub fn process_bytes(&self) -> (Option<u64>, Option<u64>) {
        #[cfg(feature = "cuda")]
        if self.is_cuda() {
            let now = self.card.as_ref().and_then(|card| Some(card.own_and_other_bytes()?.0));
            return (now, now);
        }
        resident::now_and_most()
    }
}

/// As Burn's features name it.
fn backend_name(runtime: RuntimeId) -> &'static str {
    match runtime {
        RuntimeId::Cuda => "cuda",
        RuntimeId::Hip => "rocm",
        RuntimeId::Metal => "metal",
        RuntimeId::Wgpu => "wgpu",
        RuntimeId::Cpu => "cpu",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_wgpu_is_logged_as_wgpu() {
        let others = [RuntimeId::Hip, RuntimeId::Metal, RuntimeId::Cpu];
        assert_eq!(others.map(backend_name), ["rocm", "metal", "cpu"]);
    }
}
