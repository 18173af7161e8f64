//! Burn has no gradient hook, so a layer is marked in the backward pass by an identity op.

use super::node_edit::{NodeEdit, edit_node};
use super::{Mark, branches, mark, ordering};
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, unary};
use burn::backend::{Backend, BackendTensor, DispatchDevice};
use burn::tensor::Tensor;

#[derive(Debug)]
struct Marker(u64);

impl<B: Backend> Backward<B, 1> for Marker {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        mark(|| Mark::Backward { call: self.0 });
        ordering::restart();
        branches::restart();
        unary::<B, _>(ops.parents, ops.node, gradients, |gradient| gradient);
    }
}

impl NodeEdit for Marker {
    fn apply<B: Backend>(self, tensor: BackendTensor<B>) -> BackendTensor<B> {
        let (value, node) = tensor.autodiff().into_parts();
        let op = Backward::<B, 1>::prepare::<NoCheckpointing>(self, [node]);
        BackendTensor::Autodiff(op.compute_bound().stateless(value))
    }
}

fn is_recorded<const D: usize>(tensor: &Tensor<D>) -> bool {
    matches!(tensor.device().without_autodiff().as_dispatch(), DispatchDevice::Capture(_))
}

pub(crate) fn on_backward<const D: usize>(tensor: Tensor<D>, call: u64) -> Tensor<D> {
    if tensor.device().is_autodiff() && is_recorded(&tensor) {
        mark(|| Mark::Graph { is_tracked: tensor.is_tracked() });
    }
    if tensor.is_tracked() { edit_node(tensor, Marker(call)) } else { tensor }
}
