//! Trades a second forward pass for a segment's activations.

use super::pass::running;
use super::seeds::{Draws, Recompute};
use super::segment::{self, Error};
use super::snapshot::Snapshot;
use super::tensors::Tensors;
use crate::graph::{self, Source};
use crate::raw::{self, any_rank};
use burn::module::Module;

/// Runs `forward(module, input)` keeping only `input`, and runs it again in the backward pass.
///
/// Batch norm updates its statistics once, dropout draws the same mask twice, and weights may be
/// shared with the rest of the model. Checkpoints nest. `module` must hold every weight that
/// `forward` uses; a tuple of modules is a module too.
///
/// It reseeds the device, so masks differ from those of a run without it. On a GPU that takes two reads.
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*, tensor::activation::relu};
///
/// let device = Device::flex().autodiff();
/// let linear = LinearConfig::new(8, 8).init(&device);
/// let x = Tensor::<2>::ones([4, 8], &device);
/// let y = burn_lean::checkpoint(&linear, x, |linear, x| linear.forward(relu(linear.forward(x))))?;
/// assert!(linear.weight.grad(&y.sum().backward()).is_some());
/// # Ok::<(), burn_lean::Error>(())
/// ```
pub fn checkpoint<M: Module + 'static, I: Tensors, O: Tensors>(
    module: &M,
    input: I,
    forward: impl Fn(&M, I) -> O + Send + 'static,
) -> Result<O, Error> {
    Recompute::new().checkpoint(module, input, forward)
}

impl Recompute {
    /// [`checkpoint`] with these settings.
    pub fn checkpoint<M: Module + 'static, I: Tensors, O: Tensors>(
        self,
        module: &M,
        input: I,
        forward: impl Fn(&M, I) -> O + Send + 'static,
    ) -> Result<O, Error> {
        let inputs = segment::flatten(input.clone());
        let is_wanted: Vec<bool> = inputs.iter().map(raw::is_tracked).collect();
        let tensors = [inputs, segment::weights(module)].concat();
        let device = tensors.first().map(|raw| any_rank(raw.clone()).device());
        let reseeds = device.as_ref().is_some_and(|device| self.reseeds(device, &tensors));
        let sources = segment::sources(tensors);
        let Some(device) = device.filter(|_| sources.iter().any(Source::is_autodiff)) else {
            return Ok(running(false, || forward(module, input)));
        };

        let snapshot = Snapshot::of(module, &device);
        let input = segment::untracked(input);
        // Where nothing needs a gradient, there will be no second pass to keep the input for.
        let kept = sources.iter().any(Source::is_tracked).then(|| input.clone());
        let (output, draws) = Draws::first_pass(&device, reseeds, || {
            running(false, || forward(&module.clone().no_grad(), input))
        });
        let output = segment::values(output)?;

        let backward = move |gradients| {
            let Some(input) = kept else { return Vec::new() };
            let again = |module: &M, input| draws.again(|| forward(module, input));
            segment::recompute(&snapshot, (input, &is_wanted), again, gradients)
        };
        let mut tracked =
            graph::attach_many(sources, segment::flatten(output.clone()), backward).into_iter();
        Ok(output.map_raw(&mut |raw| tracked.next().unwrap_or(raw)))
    }
}
