//! The backends, and opening a device on Burn's.

use burn::tensor::Device;
use burn_meter::ledger::Card;
use burn_repro_model::text;
use burn_repro_plan::{Gpu, Target};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    Auto,
    Cuda,
    Wgpu,
    Flex,
    Pytorch,
    PytorchCuda,
}

impl Backend {
    pub const CONCRETE: [Self; 5] =
        [Self::Flex, Self::Cuda, Self::Wgpu, Self::Pytorch, Self::PytorchCuda];

    pub fn is_pytorch(self) -> bool {
        matches!(self, Self::Pytorch | Self::PytorchCuda)
    }

    pub fn is_cubecl(self) -> bool {
        matches!(self, Self::Cuda | Self::Wgpu)
    }

    /// `None` where `plan` has no rules. Without a `card` that a device has described, one is assumed.
    pub fn target(self, card: Option<Card>) -> Option<Target> {
        // A build with no GPU backend predicts for the features that `just` builds CUDA with.
        let has_no_gpu = !cfg!(any(feature = "cuda", feature = "wgpu"));
        let gpu = |assumed: Card| Gpu {
            card: card.unwrap_or(assumed),
            is_fused: has_no_gpu || cfg!(feature = "fusion"),
            is_tuned: has_no_gpu || cfg!(feature = "autotune"),
        };
        match self {
            Self::Flex => Some(Target::Flex),
            Self::Wgpu => Some(Target::Gpu(gpu(Card::ASSUMED_WGPU))),
            Self::Cuda => Some(Target::Gpu(gpu(Card::ASSUMED_CUDA))),
            Self::Auto | Self::Pytorch | Self::PytorchCuda => None,
        }
    }

    /// What can be told without opening a device.
    pub fn check_built(self, device: Option<usize>) -> Result<(), String> {
        if self == Self::Cuda && !cfg!(feature = "cuda")
            || self == Self::Wgpu && !cfg!(feature = "wgpu")
        {
            return Err(format!(
                "this build lacks it; build with `--features {self},fusion,autotune`"
            ));
        }
        match device {
            Some(index @ 1..) if matches!(self, Self::Flex | Self::Pytorch) => {
                Err(format!("there is no --device {index}: the CPU is --device 0"))
            }
            _ => Ok(()),
        }
    }

    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(unused_variables))]
    pub fn open(self, index: Option<usize>) -> Result<Device, String> {
        match self {
            Self::Flex => Ok(Device::flex()),
            #[cfg(feature = "cuda")]
            Self::Cuda => pick(
                burn::tensor::DeviceType::Cuda,
                index.unwrap_or(0),
                "install the NVIDIA driver, and check `nvidia-smi`",
            ),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => {
                let advice =
                    "install a Vulkan driver (mesa-vulkan-drivers has one that needs no GPU)";
                let chosen = pick(burn::tensor::DeviceType::Wgpu, index.unwrap_or(0), advice)?;
                Ok(if index.is_some() { chosen } else { Device::wgpu(Default::default()) })
            }
            _ => Err(format!("{self} is not a Burn backend of this build")),
        }
    }
}

/// Listing the devices first avoids the panic that opening a missing one gives.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn pick(kind: burn::tensor::DeviceType, index: usize, advice: &str) -> Result<Device, String> {
    let devices = Device::enumerate(kind);
    devices.get(index).cloned().ok_or_else(|| match devices.len() {
        0 => format!("no device was found; {advice}"),
        count => format!("there is no --device {index}; the last is --device {}", count - 1),
    })
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let all = || Self::CONCRETE.into_iter().chain([Self::Auto]);
        let names: Vec<String> = all().map(|backend| backend.to_string()).collect();
        all()
            .find(|backend| backend.to_string() == name.trim())
            .ok_or_else(|| text::unknown("backend", name, &names))
    }
}
