//! Runs a CPU kernel, or records it.

use crate::raw::{Raw, any_rank, exactly};
use burn_repro_recorder::{Needs, is_capture, record_kernel};

/// One pass of an op on the CPU. The value holds the pass's settings and never a tensor: a recording
/// sees only the inputs, and would free any other tensor too early.
pub(crate) trait CpuKernel: Sized + Send + 'static {
    /// What [`Self::run`] does to memory with these inputs, whose values cannot be read here.
    fn needs(&self, inputs: &[Raw]) -> Needs;

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw>;

    /// Runs the kernel, or on a recording device records its needs. The first input is a float tensor.
    fn launch(self, inputs: impl IntoIterator<Item = Raw>) -> Vec<Raw> {
        let inputs = Vec::from_iter(inputs);
        let device = any_rank(inputs[0].clone()).device();
        if is_capture(&device) {
            let needs = self.needs(&inputs);
            return record_kernel(&device, inputs, needs);
        }
        self.run(inputs)
    }

    /// [`Self::launch`] for a kernel with one output.
    fn launch_one(self, inputs: impl IntoIterator<Item = Raw>) -> Raw {
        let [output] = exactly(self.launch(inputs));
        output
    }
}
