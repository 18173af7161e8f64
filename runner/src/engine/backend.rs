//! The table of backends, and what each can do.

use burn_meter::RunRow;
use burn_meter::ledger::Card;
use burn_repro_model::text;
use burn_repro_plan::{Gpu, Target};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
pub enum Backend {
    Flex,
    Cuda,
    Wgpu,
    Vulkan,
    Metal,
    Rocm,
    CudaUnfused,
    WgpuUnfused,
    VulkanUnfused,
    MetalUnfused,
    RocmUnfused,
    Pytorch,
    PytorchCuda,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    BurnCpu,
    /// A CubeCL backend. `plan` assumes `card` where no device describes one.
    BurnGpu {
        card: Card,
        is_built: bool,
    },
    PytorchCpu,
    PytorchGpu,
}

const CUDA: Kind = Kind::BurnGpu { card: Card::ASSUMED_CUDA, is_built: cfg!(feature = "cuda") };
const WGPU: Kind = Kind::BurnGpu { card: Card::ASSUMED_WGPU, is_built: cfg!(feature = "wgpu") };
const VULKAN: Kind = Kind::BurnGpu { card: Card::ASSUMED_WGPU, is_built: cfg!(feature = "vulkan") };
const METAL: Kind = Kind::BurnGpu { card: Card::ASSUMED_WGPU, is_built: cfg!(feature = "metal") };
const ROCM: Kind = Kind::BurnGpu { card: Card::ASSUMED_CUDA, is_built: cfg!(feature = "rocm") };
/// What ends the name of a GPU backend that runs with Burn's fusion switched off.
const UNFUSED: &str = ":unfused";

/// Each backend with its name in flags and rows. That of a GPU backend of Burn starts with its Cargo feature.
const TABLE: [(Backend, &str, Kind); 13] = [
    (Backend::Flex, "flex", Kind::BurnCpu),
    (Backend::Cuda, "cuda", CUDA),
    (Backend::Wgpu, "wgpu", WGPU),
    (Backend::Vulkan, "vulkan", VULKAN),
    (Backend::Metal, "metal", METAL),
    (Backend::Rocm, "rocm", ROCM),
    (Backend::CudaUnfused, "cuda:unfused", CUDA),
    (Backend::WgpuUnfused, "wgpu:unfused", WGPU),
    (Backend::VulkanUnfused, "vulkan:unfused", VULKAN),
    (Backend::MetalUnfused, "metal:unfused", METAL),
    (Backend::RocmUnfused, "rocm:unfused", ROCM),
    (Backend::Pytorch, "pytorch", Kind::PytorchCpu),
    (Backend::PytorchCuda, "pytorch-cuda", Kind::PytorchGpu),
];

/// Why a backend cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("this build lacks it; build with `--features {0},fusion,autotune`")]
    NotBuilt(Backend),
    #[error("there is no --device {0}: the CPU is --device 0")]
    OneCpu(usize),
    /// What a worker has said when it tried to open the device.
    #[error("{0}")]
    Refused(String),
    #[error(
        "{0}; install PyTorch (`pip install torch`), or name an interpreter that has it with --python"
    )]
    NoPytorch(String),
}

#[derive(Debug, thiserror::Error)]
#[error("{}", text::unknown("backend", .0, &Vec::from_iter(Backend::all().map(Backend::name).chain([Choice::AUTO]))))]
pub struct UnknownBackend(String);

impl Backend {
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.into_iter().map(|(backend, ..)| backend)
    }

    fn entry(self) -> (Self, &'static str, Kind) {
        TABLE
            .into_iter()
            .find(|(backend, ..)| *backend == self)
            .expect("the table has every backend")
    }

    pub fn name(self) -> &'static str {
        self.entry().1
    }

    pub fn kind(self) -> Kind {
        self.entry().2
    }

    /// What `auto` means to a command that runs nothing.
    pub fn built_for() -> Self {
        if cfg!(feature = "cuda") { Self::Cuda } else { Self::Flex }
    }

    pub fn is_unfused(self) -> bool {
        self.name().ends_with(UNFUSED)
    }

    /// The same backend as the build has it, whether this one switches fusion off or not.
    pub fn base(self) -> Self {
        self.name().trim_end_matches(UNFUSED).parse().unwrap_or(self)
    }

    /// The same backend with fusion switched off, if this one fuses.
    pub fn unfused(self) -> Option<Self> {
        format!("{self}{UNFUSED}").parse().ok().filter(|_| cfg!(feature = "fusion"))
    }

    /// Wgpu's shaders have no `f64`.
    pub fn has_f64(self) -> bool {
        !matches!(self.base(), Self::Wgpu | Self::Vulkan | Self::Metal)
    }

    /// The kind of a stored row's backend. `None` for a backend that this version does not know.
    pub fn kind_of(run: &RunRow) -> Option<Kind> {
        run.backend.parse().ok().map(Self::kind)
    }

    pub fn is_pytorch(self) -> bool {
        matches!(self.kind(), Kind::PytorchCpu | Kind::PytorchGpu)
    }

    pub fn is_cubecl(self) -> bool {
        matches!(self.kind(), Kind::BurnGpu { .. })
    }

    /// Whether this build's GPU backends have fusion, and autotune. A build with none stands for the features that
    /// `just` builds CUDA with.
    pub fn fusion_and_autotune() -> [bool; 2] {
        let has_gpu = Self::all()
            .any(|backend| matches!(backend.kind(), Kind::BurnGpu { is_built: true, .. }));
        [cfg!(feature = "fusion"), cfg!(feature = "autotune")].map(|is_on| is_on || !has_gpu)
    }

    /// The Cargo features of an exported program: Burn's defaults on a GPU, unless this build has chosen otherwise.
    pub fn features(self) -> Vec<String> {
        let [has_fusion, is_tuned] = Self::fusion_and_autotune();
        let all = [
            (self.base().name(), true),
            ("fusion", has_fusion && !self.is_unfused()),
            ("autotune", is_tuned),
        ];
        all.into_iter()
            .filter(|(_, is_on)| *is_on && self.is_cubecl())
            .map(|(name, _)| name.to_owned())
            .collect()
    }

    /// What `plan` predicts for, or `None` where it has no rules. `described` is the card, if a device has described one.
    pub fn target(self, described: Option<Card>) -> Option<Target> {
        let [has_fusion, is_tuned] = Self::fusion_and_autotune();
        let is_fused = has_fusion && !self.is_unfused();
        match self.kind() {
            Kind::BurnCpu => Some(Target::Flex),
            Kind::BurnGpu { card, .. } => {
                Some(Target::Gpu(Gpu { card: described.unwrap_or(card), is_fused, is_tuned }))
            }
            Kind::PytorchCpu | Kind::PytorchGpu => None,
        }
    }

    /// What can be told without opening a device.
    pub fn check_built(self, device: Option<usize>) -> Result<(), Unavailable> {
        match (self.kind(), device) {
            (Kind::BurnGpu { is_built: false, .. }, _) => Err(Unavailable::NotBuilt(self.base())),
            (Kind::BurnCpu | Kind::PytorchCpu, Some(index @ 1..)) => {
                Err(Unavailable::OneCpu(index))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Backend {
    type Err = UnknownBackend;

    fn from_str(name: &str) -> Result<Self, UnknownBackend> {
        Self::all()
            .find(|backend| backend.name() == name.trim())
            .ok_or_else(|| UnknownBackend(name.to_owned()))
    }
}

impl From<Backend> for &str {
    fn from(backend: Backend) -> Self {
        backend.name()
    }
}

impl TryFrom<String> for Backend {
    type Error = UnknownBackend;

    fn try_from(name: String) -> Result<Self, UnknownBackend> {
        name.parse()
    }
}

/// A backend as a flag asks for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    /// CUDA where it works, and else flex.
    Auto,
    Named(Backend),
}

impl Choice {
    const AUTO: &str = "auto";

    pub fn named(self) -> Option<Backend> {
        if let Self::Named(backend) = self { Some(backend) } else { None }
    }

    pub fn name(self) -> &'static str {
        self.named().map_or(Self::AUTO, Backend::name)
    }
}

impl FromStr for Choice {
    type Err = UnknownBackend;

    fn from_str(name: &str) -> Result<Self, UnknownBackend> {
        if name.trim() == Self::AUTO { Ok(Self::Auto) } else { name.parse().map(Self::Named) }
    }
}
