//! Burn has no gradient hook, so a layer is marked in the backward pass by an identity op.

use super::{Mark, mark};
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, unary};
use burn::backend::{Backend, BackendTensor, DispatchDevice, DispatchTensorKind as Kind};
use burn::tensor::{GradientCheckpointingStrategy, Tensor};

#[derive(Debug)]
struct Marker(u64);

impl<B: Backend> Backward<B, 1> for Marker {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        mark(|| Mark::Backward { call: self.0 });
        unary::<B, _>(ops.parents, ops.node, gradients, |gradient| gradient);
    }
}

fn marked<B: Backend>(tensor: BackendTensor<B>, call: u64) -> BackendTensor<B> {
    let (value, node) = tensor.autodiff().into_parts();
    let op = Backward::<B, 1>::prepare::<NoCheckpointing>(Marker(call), [node]);
    BackendTensor::Autodiff(op.compute_bound().stateless(value))
}

fn is_recorded<const D: usize>(tensor: &Tensor<D>) -> bool {
    matches!(tensor.device().without_autodiff().as_dispatch(), DispatchDevice::Capture(_))
}

pub(crate) fn on_backward<const D: usize>(tensor: Tensor<D>, call: u64) -> Tensor<D> {
    if tensor.device().is_autodiff() && is_recorded(&tensor) {
        mark(|| Mark::Graph { is_tracked: tensor.is_tracked() });
    }
    // A marker would keep what Burn's checkpointing recomputes, and so change the peak.
    if !tensor.is_tracked()
        || tensor.gradient_checkpointing_strategy() == Some(GradientCheckpointingStrategy::Balanced)
    {
        return tensor;
    }
    let mut raw = tensor.into_dispatch();
    if let Kind::Autodiff(kind) = raw.kind {
        raw.kind = Kind::Autodiff(Box::new(match *kind {
            Kind::Flex(tensor) => Kind::Flex(marked(tensor, call)),
            Kind::Capture(tensor) => Kind::Capture(marked(tensor, call)),
            #[cfg(feature = "cubecl")]
            Kind::Cube(tensor) => Kind::Cube(marked(tensor, call)),
            other => other,
        }));
    }
    Tensor::from_dispatch(raw)
}
