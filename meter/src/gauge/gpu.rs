//! A CubeCL device: its name, its driver, and what the driver charges.

use super::resident;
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
        Platform {
            backend: if self.is_cuda() { "cuda" } else { "wgpu" }.to_owned(),
            device: self.name.clone(),
            driver: self.driver().unwrap_or_default(),
            memory_source: "pool-at-each-launch".to_owned(),
            runtime_config: crate::runtime_config::changed(true),
            ..host
        }
    }

    fn driver(&self) -> Option<String> {
        #[cfg(feature = "cuda")]
        if let Some(card) = &self.card {
            return card.driver();
        }
        #[cfg(feature = "wgpu")]
        if !self.is_cuda() {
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
            let now = self.card.as_ref().and_then(|card| card.process_bytes());
            return (now, now);
        }
        resident::now_and_most()
    }
}
