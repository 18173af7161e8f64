//! A part of a model that runs once without a graph, and again with one when its gradients are due.

use super::pass::running;
use super::snapshot::Snapshot;
use super::tensors::Tensors;
use crate::device;
use crate::graph::{self, Source};
use crate::raw::{self, DynTensor, Flow, Raw, any_rank};
use crate::weight::is_quantized;
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;

/// Why a segment cannot be recomputed exactly.
///
/// ```
/// use burn::{nn::BatchNormConfig, prelude::*};
///
/// let device = Device::flex().autodiff();
/// let norm = BatchNormConfig::new(2).init(&device);
/// let x = Tensor::<2>::ones([8, 2], &device);
/// let refusal = burn_lean::chunked(&norm, x, 4, |norm, x| norm.forward(x)).unwrap_err();
/// assert!(matches!(refusal, burn_lean::Error::MixesSamples(_)));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The module has a batch norm in training mode, at this path.
    #[error(
        "the batch norm `{0}` takes its statistics over the whole batch, so chunks would change \
         the result; freeze it, or keep it outside the chunked part"
    )]
    MixesSamples(String),
    /// The closure uses a tracked tensor that it was not given.
    #[error(
        "the closure captured a tensor that needs a gradient; pass it as an input or as part of \
         the module"
    )]
    CapturedTensor,
    /// The chunk size is 0, or the output does not have a row for each sample.
    #[error("chunks must hold at least one sample, and give one output row for each")]
    ChunkShape,
    /// The tensors to be split into chunks have first axes of these sizes.
    #[error(
        "every tensor that is split into chunks needs the batch as its first axis, but theirs are {0:?}; capture what all samples share in the closure"
    )]
    BatchSizes(Vec<usize>),
}

pub(crate) fn flatten(tensors: impl Tensors) -> Vec<Raw> {
    let mut all = Vec::new();
    tensors.map_raw(&mut |raw| {
        all.push(raw.clone());
        raw
    });
    all
}

pub(crate) fn map_floats<T: Tensors>(tensors: T, change: impl Fn(DynTensor) -> DynTensor) -> T {
    tensors.map_raw(&mut |raw| change(any_rank(raw)).into_dispatch())
}

/// Every float tensor of a module that could have a gradient, in a fixed order.
pub(crate) fn weights(module: &impl Module) -> Vec<Raw> {
    struct Collect(Vec<Raw>);
    impl ModuleVisitor for Collect {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend((!is_quantized(param)).then(|| param.val().into_dispatch()));
        }
    }
    let mut all = Collect(Vec::new());
    module.visit(&mut all);
    all.0
}

pub(crate) fn sources(tensors: Vec<Raw>) -> Vec<Source> {
    tensors.into_iter().map(|raw| graph::split(any_rank(raw)).1).collect()
}

/// Cuts tensors off from the graph. They stay on the autodiff device, so that batch norm and
/// dropout keep their training behaviour.
pub(crate) fn untracked<T: Tensors>(tensors: T) -> T {
    map_floats(tensors, |tensor| tensor.set_require_grad(false))
}

/// The values of a graph-free pass.
pub(crate) fn values<T: Tensors>(output: T) -> Result<T, Error> {
    if flatten(output.clone()).iter().any(raw::is_tracked) {
        return Err(Error::CapturedTensor);
    }
    Ok(map_floats(output, device::inner))
}

/// Runs `forward` in a graph of its own, and returns the gradients of `input` and then of the weights.
pub(crate) fn recompute<M: Module, I: Tensors, O: Tensors>(
    snapshot: &Snapshot<M>,
    (input, is_wanted): (I, &[bool]),
    forward: impl FnOnce(&M, I) -> O,
    output_gradients: Flow,
) -> Flow {
    let module = snapshot.trainable();
    let mut is_wanted = is_wanted.iter();
    let input = input.map_raw(&mut |raw| {
        let leaf = snapshot.on_its_device(device::inner(any_rank(raw)));
        leaf.set_require_grad(is_wanted.next() == Some(&true)).into_dispatch()
    });
    let inputs = flatten(input.clone());
    let leaves = [inputs.clone(), weights(&module)].concat();
    let outputs = flatten(running(true, || forward(&module, input))).into_iter();
    let seeds = outputs.zip(output_gradients).filter_map(|(output, seed)| Some((output, seed?)));
    let (seeds, unused): (Vec<_>, Vec<_>) = seeds.partition(|(output, _)| raw::is_tracked(output));
    unused.into_iter().flat_map(<[Raw; 2]>::from).for_each(device::release);
    let mut gradients = graph::backward_from(seeds);
    inputs.into_iter().for_each(device::release);
    let gradient = |leaf| Some(gradients.as_mut()?.take(&any_rank(leaf))?.into_dispatch());
    leaves.into_iter().map(gradient).collect()
}
