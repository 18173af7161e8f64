//! Runs a CubeCL kernel at once, queues it behind fusion's other ops, or records it. The other files of this
//! folder hold what several ops' kernels share.

pub(crate) mod columns;
#[cfg(feature = "cubecl")]
mod queue;
#[cfg(feature = "cubecl")]
pub(crate) mod random;
pub(crate) mod teams;
#[cfg(feature = "cubecl")]
pub(crate) mod views;
pub(crate) mod windows;

use crate::raw::{Raw, any_rank};
use burn::backend::TensorMetadata;
#[cfg(feature = "cubecl")]
use burn_cubecl::tensor::CubeTensor;
use burn_repro_recorder::{Needs, record_kernel};
use std::fmt::Debug;

/// Threads in a block. It is the most that WebGPU guarantees.
pub(crate) const THREADS: usize = 256;
/// Four blocks for each of an H100's 132 multiprocessors.
pub(crate) const BLOCKS_TO_FILL: usize = 4 * 132;
/// The most elements that a thread reads with one instruction.
pub(crate) const MAX_VECTOR: usize = 4;

/// One pass of an op on a GPU. The value holds the pass's settings and never a tensor, because fusion
/// runs it later and on another thread. Kernels read their inputs in any layout, and compute in `f32`.
///
/// A build without a GPU backend has only [`Self::needs`], which is enough to predict a GPU's memory.
pub(crate) trait GpuKernel: Copy + Debug + Send + Sync + 'static {
    /// What `run` does to memory with these inputs. Fusion takes the outputs' shapes and types from
    /// here, and does not check them.
    fn needs(&self, inputs: &[Raw]) -> Needs;

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor>;

    /// Runs the kernel, or on a recording device records its needs. The first input is a float tensor.
    fn launch(self, inputs: impl IntoIterator<Item = Raw>) -> Vec<Raw> {
        let inputs = Vec::from_iter(inputs);
        let (needs, device) = (self.needs(&inputs), any_rank(inputs[0].clone()).device());
        #[cfg(feature = "cubecl")]
        if super::is_real(&device) {
            return queue::launch(self, inputs, &needs);
        }
        record_kernel(&device, inputs, needs)
    }

    fn launch_one(self, inputs: impl IntoIterator<Item = Raw>) -> Raw {
        self.launch(inputs).remove(0)
    }
}

/// A kernel that is compiled for one type would read another's bytes as that type, so `needs` checks this.
pub(crate) fn assert_one_type<'a>(tensors: impl IntoIterator<Item = &'a Raw>) {
    let types = Vec::from_iter(tensors.into_iter().map(Raw::dtype));
    assert!(types.iter().all(|own| *own == types[0]), "tensors of one op must share a type");
}

/// The bytes that CUDA's backend gives a row of so many, in a tensor that one of Burn's ops makes.
pub(crate) fn padded_row(bytes: usize) -> usize {
    bytes.next_multiple_of(bytes.next_power_of_two().clamp(16, 512))
}

/// The bytes of so many `f32` or `u32` values.
pub(crate) fn words(count: usize) -> u64 {
    (count * size_of::<f32>()) as u64
}

/// What a file of kernels imports.
#[cfg(feature = "cubecl")]
pub(crate) mod prelude {
    pub(crate) use super::views::{Target, Views, allocate, element_type};
    pub(crate) use burn_cubecl::tensor::CubeTensor;
    pub(crate) use cubecl::prelude::*;
    pub(crate) use cubecl::std::tensor::layout::linear::{LinearView, LinearViewMut};
}
