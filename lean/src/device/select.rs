//! The one place that chooses between an op's CPU kernel, its GPU kernel and its portable form.

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, Tensor};
use burn_repro_recorder::gpu_buffer_limit;
use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

/// The types that most kernels support. They compute in `f32` for all three.
pub(crate) const F32_AND_HALF: &[DType] = &[DType::F32, DType::F16, DType::BF16];

/// The kernels that an op has, and the types that they support.
pub(crate) struct Kernels {
    pub op: &'static str,
    pub cpu: &'static [DType],
    pub gpu: &'static [DType],
}

impl Kernels {
    /// An op that has a CPU kernel for `f32` and half precision, and no GPU kernel.
    pub const fn cpu_only(op: &'static str) -> Self {
        Self { op, cpu: F32_AND_HALF, gpu: &[] }
    }

    /// An op that has both kernels for `f32` and half precision.
    pub const fn cpu_and_gpu(op: &'static str) -> Self {
        Self { op, cpu: F32_AND_HALF, gpu: F32_AND_HALF }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Implementation {
    Cpu,
    Gpu,
    /// Burn's own ops, which run on every backend.
    Portable(Fallback),
}

/// Why an op runs its portable form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub(crate) enum Fallback {
    #[error("it has no kernel for this device")]
    Device,
    #[error("its kernel does not support {0:?}")]
    DType(DType),
    #[error("a tensor is empty")]
    EmptyTensor,
    #[error("its kernel does not support {0}")]
    Unsupported(&'static str),
}

/// One call of an op, as far as the choice depends on it.
pub(crate) struct Call {
    device: Device,
    dtype: DType,
    obstacle: Option<Fallback>,
}

impl Call {
    /// For a caller that has no tensor yet, such as a footprint.
    pub fn on(device: &Device, dtype: DType) -> Self {
        Self { device: device.clone(), dtype, obstacle: None }
    }

    /// Rules the kernels out if the call `uses` a `feature` that they lack.
    pub fn unless(self, uses: bool, feature: &'static str) -> Self {
        Self { obstacle: self.obstacle.or(uses.then_some(Fallback::Unsupported(feature))), ..self }
    }
}

impl<const D: usize> From<&Tensor<D>> for Call {
    fn from(input: &Tensor<D>) -> Self {
        let obstacle = input.shape().contains(&0).then_some(Fallback::EmptyTensor);
        Self { device: input.device(), dtype: input.dtype(), obstacle }
    }
}

/// Chooses how an op runs. A recording device counts as the device that it stands in for.
pub(crate) fn select(kernels: &Kernels, call: impl Into<Call>) -> Implementation {
    let Call { device, dtype, obstacle } = call.into();
    let on_cpu = (Implementation::Cpu, kernels.cpu);
    let on_gpu = (Implementation::Gpu, kernels.gpu);
    let (kernel, dtypes) = match device.clone().inner().as_dispatch() {
        DispatchDevice::Capture(_) if gpu_buffer_limit(&device).is_some() => on_gpu,
        #[cfg(feature = "cubecl")]
        DispatchDevice::Cube(_) => on_gpu,
        other if matches!(other, DispatchDevice::Flex(_) | DispatchDevice::Capture(_)) => on_cpu,
        _ => (Implementation::Portable(Fallback::Device), &[][..]),
    };
    let reason = match obstacle {
        _ if dtypes.is_empty() => Fallback::Device,
        _ if !dtypes.contains(&dtype) => Fallback::DType(dtype),
        Some(obstacle) => obstacle,
        None => return kernel,
    };
    log::debug!("burn-lean runs {} with Burn's own ops, because {reason}", kernels.op);
    if kernel == Implementation::Gpu && is_worth_telling(reason) {
        let mut known = GPU_FALLBACKS.lock().unwrap_or_else(PoisonError::into_inner);
        known.insert(format!("lean ran {} with Burn's own ops, because {reason}", kernels.op));
    }
    Implementation::Portable(reason)
}

/// An op that has no GPU kernel, or nothing to compute, runs as it is meant to.
fn is_worth_telling(reason: Fallback) -> bool {
    matches!(reason, Fallback::DType(_) | Fallback::Unsupported(_))
}

/// This is global because ops deep in a model add to it.
static GPU_FALLBACKS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// A sentence for each op whose GPU kernel could not take a call in this process.
pub fn gpu_fallbacks() -> Vec<String> {
    GPU_FALLBACKS.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
}

/// Whether tensors of the device's default type get this crate's GPU kernels.
pub fn has_gpu_kernels(device: &Device) -> bool {
    let call = Call::on(device, device.settings().float_dtype.into());
    select(&Kernels::cpu_and_gpu("every op"), call) == Implementation::Gpu
}

#[cfg(test)]
mod tests {
    use super::*;
    use Implementation::{Cpu, Gpu, Portable};
    use burn_repro_recorder::Recorder;

    const BOTH: Kernels = Kernels { op: "test", cpu: F32_AND_HALF, gpu: &[DType::F32] };

    #[test]
    fn the_device_decides_the_kernel() {
        let (as_cpu, as_gpu) = (Recorder::new(None), Recorder::new(Some(1 << 30)));
        let cpu = Device::flex().autodiff();
        let on = |kernels, device| select(kernels, Call::on(device, DType::F32));
        assert_eq!(on(&BOTH, &cpu), Cpu);
        assert_eq!(on(&BOTH, as_cpu.device()), Cpu);
        assert_eq!(on(&BOTH, as_gpu.device()), Gpu);
        assert_eq!(on(&Kernels::cpu_only("test"), as_gpu.device()), Portable(Fallback::Device));
    }

    #[test]
    fn a_fallback_has_its_reason() {
        let (cpu, as_gpu) = (Device::flex(), Recorder::new(Some(1 << 30)));
        let in_bf16 = Call::on(as_gpu.device(), DType::BF16);
        assert_eq!(select(&BOTH, in_bf16), Portable(Fallback::DType(DType::BF16)));
        let sentence =
            "lean ran test with Burn's own ops, because its kernel does not support BF16";
        assert!(gpu_fallbacks().contains(&sentence.to_owned()));
        let empty = Tensor::<2>::zeros([0, 3], &cpu);
        assert_eq!(select(&BOTH, &empty), Portable(Fallback::EmptyTensor));
        let call = |uses| Call::on(&cpu, DType::F32).unless(uses, "a bias");
        assert_eq!(select(&BOTH, call(true)), Portable(Fallback::Unsupported("a bias")));
        assert_eq!(select(&BOTH, call(false)), Cpu);
    }
}
