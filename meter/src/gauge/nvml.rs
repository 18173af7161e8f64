//! The NVIDIA driver's own figures.

use burn::tensor::PciAddress;
use nvml_wrapper::{Nvml, enums::device::UsedGpuMemory};

pub(super) struct Card {
    nvml: Nvml,
    address: String,
}

impl Card {
    /// By PCI address, because NVML may number the cards differently from CUDA.
    pub fn at(address: PciAddress) -> Option<Self> {
        Some(Self { nvml: Nvml::init().ok()?, address: address.to_string() })
    }

    pub fn driver(&self) -> Option<String> {
        Some(format!("NVIDIA {}", self.nvml.sys_driver_version().ok()?))
    }

    /// What `nvidia-smi` shows for this process. Unknown in a container that hides process ids.
    pub fn process_bytes(&self) -> Option<u64> {
        let card = self.nvml.device_by_pci_bus_id(self.address.as_str()).ok()?;
        let processes = card.running_compute_processes().ok()?;
        match processes.iter().find(|process| process.pid == std::process::id())?.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(bytes),
            UsedGpuMemory::Unavailable => None,
        }
    }
}
