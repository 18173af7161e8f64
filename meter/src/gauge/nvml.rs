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

    /// What `nvidia-smi` shows for this process, and for all others that compute on the card.
    /// Unknown in a container that hides process ids.
    pub fn own_and_other_bytes(&self) -> Option<(u64, u64)> {
        let card = self.nvml.device_by_pci_bus_id(self.address.as_str()).ok()?;
        let (mut own, mut others) = (None, 0);
        for process in card.running_compute_processes().ok()? {
            match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) if process.pid == std::process::id() => {
                    own = Some(bytes)
                }
                UsedGpuMemory::Used(bytes) => others += bytes,
                UsedGpuMemory::Unavailable => {}
            }
        }
        Some((own?, others))
    }
}
