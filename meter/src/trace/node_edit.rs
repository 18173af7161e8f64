//! Reaches a tensor's node in the autodiff graph.

use burn::backend::{Backend, BackendTensor, DispatchTensorKind as Kind};
use burn::tensor::{GradientCheckpointingStrategy, Tensor};

/// A change to a tensor's place in the graph, on whichever backend it is.
pub(super) trait NodeEdit {
    fn apply<B: Backend>(self, tensor: BackendTensor<B>) -> BackendTensor<B>;
}

pub(super) fn edit_node<const D: usize>(tensor: Tensor<D>, edit: impl NodeEdit) -> Tensor<D> {
    // A further op would keep what Burn's checkpointing recomputes, and so change the peak.
    if tensor.gradient_checkpointing_strategy() == Some(GradientCheckpointingStrategy::Balanced) {
        return tensor;
    }
    let mut raw = tensor.into_dispatch();
    if let Kind::Autodiff(kind) = raw.kind {
        raw.kind = Kind::Autodiff(Box::new(match *kind {
            Kind::Flex(tensor) => Kind::Flex(edit.apply(tensor)),
            Kind::Capture(tensor) => Kind::Capture(edit.apply(tensor)),
            #[cfg(feature = "cubecl")]
            Kind::Cube(tensor) => Kind::Cube(edit.apply(tensor)),
            other => other,
        }));
    }
    Tensor::from_dispatch(raw)
}
