//! A part of a model that runs once without a graph, and again with one when its gradients are due.

use crate::device::{self, Snapshot};
use crate::graph::{self, Source};
use crate::raw::{self, Flow, Raw, any_rank};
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
}

/// What goes into or comes out of a [`checkpoint`](crate::checkpoint): a tensor of floats,
/// integers or booleans, or an array, vector or tuple of them.
///
/// ```
/// fn accepts(_: impl burn_lean::Tensors) {}
///
/// let x = burn::Tensor::<2>::ones([2, 2], &burn::tensor::Device::flex());
/// accepts(([x.clone(), x.clone()], x.sum()));
/// ```
pub trait Tensors: sealed::Sealed + Clone + Send + 'static {}
impl<T: sealed::Sealed + Clone + Send + 'static> Tensors for T {}

pub(crate) mod sealed {
    use super::Raw;
    use burn::tensor::{Bool, Int, Tensor};

    pub trait Sealed: Sized {
        fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self;
    }

    impl<const D: usize> Sealed for Tensor<D> {
        fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self {
            Tensor::from_dispatch(change(self.into_dispatch()))
        }
    }

    impl<T: Sealed, const N: usize> Sealed for [T; N] {
        fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self {
            self.map(|item| item.map_raw(change))
        }
    }

    impl<T: Sealed> Sealed for Vec<T> {
        fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self {
            self.into_iter().map(|item| item.map_raw(change)).collect()
        }
    }

    // No gradient flows through these, so the second pass needs only to be given them again.
    impl<const D: usize> Sealed for Tensor<D, Int> {
        fn map_raw(self, _: &mut dyn FnMut(Raw) -> Raw) -> Self {
            self
        }
    }

    impl<const D: usize> Sealed for Tensor<D, Bool> {
        fn map_raw(self, _: &mut dyn FnMut(Raw) -> Raw) -> Self {
            self
        }
    }

    macro_rules! tuple {
        ($($item:ident $at:tt),*) => {
            impl<$($item: Sealed),*> Sealed for ($($item,)*) {
                fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self {
                    ($(self.$at.map_raw(change),)*)
                }
            }
        };
    }
    tuple!(A 0, B 1);
    tuple!(A 0, B 1, C 2);
    tuple!(A 0, B 1, C 2, D 3);
}

pub(crate) fn flatten(tensors: impl Tensors) -> Vec<Raw> {
    let mut all = Vec::new();
    tensors.map_raw(&mut |raw| {
        all.push(raw.clone());
        raw
    });
    all
}

/// Every float tensor of a module, in a fixed order.
pub(crate) fn weights(module: &impl Module) -> Vec<Raw> {
    struct Collect(Vec<Raw>);
    impl ModuleVisitor for Collect {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(param.val().into_dispatch());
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
    tensors.map_raw(&mut |raw| any_rank(raw).set_require_grad(false).into_dispatch())
}

/// The values of a graph-free pass.
pub(crate) fn values<T: Tensors>(output: T) -> Result<T, Error> {
    if flatten(output.clone()).iter().any(raw::is_tracked) {
        return Err(Error::CapturedTensor);
    }
    Ok(output.map_raw(&mut |raw| device::inner(any_rank(raw)).into_dispatch()))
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
        let leaf = device::autodiff(device::inner(any_rank(raw)));
        leaf.set_require_grad(is_wanted.next() == Some(&true)).into_dispatch()
    });
    let inputs = flatten(input.clone());
    let leaves = [inputs.clone(), weights(&module)].concat();
    let outputs = flatten(forward(&module, input)).into_iter();
    let seeds = outputs.zip(output_gradients).filter_map(|(output, seed)| Some((output, seed?)));
    let mut gradients = graph::backward_from(seeds.collect());
    inputs.into_iter().for_each(device::release);
    let gradient = |leaf| Some(gradients.as_mut()?.take(&any_rank(leaf))?.into_dispatch());
    leaves.into_iter().map(gradient).collect()
}
