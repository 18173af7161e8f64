//! All that depends on the kind of device. A capture device records in place of running, and no
//! file outside this folder knows of that.

mod autodiff;
pub mod capture;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod gpu;
mod needs;

pub(crate) use autodiff::{Found, autodiff, inner};
pub use gpu::{gpu_workspace, imitate_buffer_limit};
pub(crate) use needs::{Access, Needs, Output, Storage};

use crate::raw::{Raw, any_rank};
use burn::backend::DispatchDevice;
use burn::module::Module;
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Distribution, GradientCheckpointingStrategy, Tensor};
use capture::is_capture;

/// Whether the CPU kernels handle this type on this device.
pub(crate) fn is_tuned(device: &Device, dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
        && match device.clone().inner().as_dispatch() {
            DispatchDevice::Capture(_) => capture::gpu_buffer(device).is_none(),
            other => matches!(other, DispatchDevice::Flex(_)),
        }
}

/// Whether the CPU kernels handle the tensor.
pub(crate) fn takes<const D: usize>(tensor: &Tensor<D>) -> bool {
    is_tuned(&tensor.device(), tensor.dtype()) && !tensor.shape().contains(&0)
}

/// For the kernels that cannot read halves.
pub(crate) fn takes_f32<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.dtype() == DType::F32 && takes(tensor)
}

/// Whether work on it takes a time that can be measured.
pub(crate) fn computes(device: &Device) -> bool {
    !is_capture(device)
}

/// The scratch that one op may borrow unless told otherwise: what suits a CPU's cache, or on a GPU
/// a share of the largest buffer, so that launches stay few.
pub(crate) fn default_workspace(device: &Device) -> usize {
    let largest_buffer = match device.clone().inner().as_dispatch() {
        DispatchDevice::Capture(_) => capture::gpu_buffer(device),
        #[cfg(feature = "cubecl")]
        DispatchDevice::Cube(gpu) => Some(gpu.client().properties().memory.max_page_size),
        _ => None,
    };
    largest_buffer.map_or(16 << 20, |bytes| gpu_workspace(bytes) as usize)
}

/// Runs a CPU kernel, or records what it needs.
pub(crate) fn launch_many(
    inputs: Vec<Raw>,
    needs: impl FnOnce() -> Needs,
    kernel: impl FnOnce(Vec<Raw>) -> Vec<Raw>,
) -> Vec<Raw> {
    let device = any_rank(inputs[0].clone()).device();
    if is_capture(&device) {
        capture::record_kernel(&device, inputs, needs())
    } else {
        kernel(inputs)
    }
}

/// [`launch_many`] for one output.
pub(crate) fn launch_one<const N: usize>(
    inputs: [Raw; N],
    needs: impl FnOnce() -> Needs,
    kernel: impl FnOnce([Raw; N]) -> Raw,
) -> Raw {
    let kernel =
        |inputs: Vec<Raw>| vec![kernel(inputs.try_into().expect("it gets its own inputs"))];
    launch_many(inputs.into(), needs, kernel).remove(0)
}

/// [`launch_many`] for one input and one output.
pub(crate) fn launch<const D: usize, const E: usize>(
    input: Tensor<D>,
    needs: impl FnOnce() -> Needs,
    kernel: impl FnOnce(Tensor<D>) -> Tensor<E>,
) -> Tensor<E> {
    let kernel = |mut inputs: Vec<Raw>| {
        vec![kernel(Tensor::from_dispatch(inputs.remove(0))).into_dispatch()]
    };
    Tensor::from_dispatch(launch_many(vec![input.into_dispatch()], needs, kernel).remove(0))
}

/// The rounds of a loop in which each needs what the one before did. A recording of the first few
/// shows all that there is to see.
pub(crate) fn rounds<I: Iterator>(device: &Device, all: I) -> std::iter::Take<I> {
    all.take(if is_capture(device) { 3 } else { usize::MAX })
}

/// A new tensor that the caller is about to fill part by part, once it is safe to write in place.
///
/// CubeCL allocates on a thread of its own, and on CUDA a buffer counts as shared while the driver
/// is allocating it. A write at that moment would copy the whole tensor first.
pub(crate) fn once_allocated<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Tensor<D, K> {
    #[cfg(feature = "cuda")]
    cuda::await_allocation(&tensor.device(), tensor.shape().num_elements());
    tensor
}

/// Drops a tensor here, and not before.
pub(crate) fn release(tensor: Raw) {
    let tensor = any_rank(tensor);
    if !std::thread::panicking() && capture::is_recording(&tensor.device()) {
        capture::read(tensor);
    }
}

/// Advances the device's generator, and makes a seed of what it gave.
pub(crate) fn draw_seed(device: &Device) -> u64 {
    if is_capture(device) {
        return 0;
    }
    let draws = Tensor::<1>::random([8], Distribution::Default, &device.clone().inner());
    // A device that has failed reports it at the caller's next read.
    let draws = draws.try_into_vec_as::<f32>().unwrap_or_default();
    draws.iter().fold(0, |seed, draw| seed.rotate_left(8) ^ u64::from(draw.to_bits()))
}

pub(crate) fn seed(device: &Device, seed: u64) {
    if !is_capture(device) {
        device.seed(seed);
    }
}

/// A module as it was at one moment.
pub(crate) struct Snapshot<M> {
    module: M,
    is_captured: bool,
    strategy: Option<GradientCheckpointingStrategy>,
}

impl<M: Module> Snapshot<M> {
    pub fn of(module: &M, device: &Device) -> Self {
        let is_captured = is_capture(device);
        Self {
            module: if is_captured { module.clone() } else { module.valid() },
            is_captured,
            strategy: device.gradient_checkpointing_strategy(),
        }
    }

    /// Enters autodiff with the checkpointing that the segment's device has.
    pub fn on_its_device(&self, value: Tensor<1>) -> Tensor<1> {
        self.strategy
            .into_iter()
            .fold(autodiff(value), Tensor::with_gradient_checkpointing_strategy)
    }

    /// With fresh leaves, and running statistics that the caller's module does not share, so that
    /// they are not updated twice.
    pub fn trainable(&self) -> M {
        let leaf = |weight: Tensor<1>| match weight.is_require_grad() {
            true => self.on_its_device(inner(weight)).require_grad(),
            false => weight,
        };
        match self.is_captured {
            true => autodiff::map_weights(self.module.clone(), leaf),
            false if self.strategy != Some(GradientCheckpointingStrategy::Balanced) => {
                self.module.clone().train()
            }
            // `train` gives every weight the default strategy.
            false => autodiff::map_weights(self.module.clone().train(), |weight| {
                weight.with_gradient_checkpointing_strategy(GradientCheckpointingStrategy::Balanced)
            }),
        }
    }
}
