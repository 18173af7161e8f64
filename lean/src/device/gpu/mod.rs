//! Runs a CubeCL kernel at once, queues it behind fusion's other ops, or records it.

#[cfg(feature = "cubecl")]
pub(crate) mod cube;

use crate::raw::{Raw, any_rank};
#[cfg(feature = "cubecl")]
use burn_cubecl::tensor::CubeTensor;
use burn_repro_recorder::{Needs, record_kernel};
use std::fmt::Debug;

/// One pass of an op on a GPU. The value holds the pass's settings and never a tensor, because fusion
/// runs it later and on another thread.
///
/// A build without a GPU backend has only [`Self::needs`], which is enough to predict a GPU's memory.
pub(crate) trait GpuKernel: Copy + Debug + Send + Sync + 'static {
    /// What `run` does to memory with these inputs. Fusion takes the outputs' shapes and types from
    /// here, and does not check them.
    fn needs(&self, inputs: &[Raw]) -> Needs;

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor>;

    /// Runs the kernel on float tensors, or on a recording device records its needs.
    fn launch(self, inputs: impl IntoIterator<Item = Raw>) -> Vec<Raw> {
        let inputs = Vec::from_iter(inputs);
        let (needs, device) = (self.needs(&inputs), any_rank(inputs[0].clone()).device());
        #[cfg(feature = "cubecl")]
        if super::is_real(&device) {
            return cube::launch(self, inputs, &needs);
        }
        record_kernel(&device, inputs, needs)
    }
}
