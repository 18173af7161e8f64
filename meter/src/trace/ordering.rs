//! Makes the backward pass go through the layers one at a time, so that each has figures of its own.
//!
//! Burn runs a graph's ops from the deepest to the shallowest, which interleaves parallel branches
//! such as the projections of queries, keys and values. An op lies deeper than all its inputs, even
//! than one without a gradient. So each layer's inputs are tied to the end of a chain of untracked
//! ops that has grown past everything before it. The order decides the peak, so the peak of such a
//! pass is never reported.

use super::node_edit::{NodeEdit, edit_node};
use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, NodeGuard, Ops};
use burn::backend::{Autodiff, AutodiffBackend, Backend, BackendTensor};
use burn::tensor::Tensor;
use std::cell::RefCell;

struct Chain {
    end: Option<NodeGuard>,
    /// Burn does not tell a node's depth. But it numbers its nodes, and each adds at most one level.
    counted_to: NodeId,
}

impl Chain {
    fn new() -> Self {
        Self { end: None, counted_to: NodeId::new() }
    }
}

thread_local! {
    static CHAIN: RefCell<Option<Chain>> = const { RefCell::new(None) };
}

pub(crate) fn switch(is_on: bool) {
    CHAIN.set(is_on.then(Chain::new));
}

pub fn is_ordered() -> bool {
    CHAIN.with_borrow(Option::is_some)
}

/// The graph so far is being consumed, so the next one can start at the top again.
pub(super) fn restart() {
    switch(is_ordered());
}

/// The identity of its first input.
#[derive(Debug)]
struct Tie;

impl<B: Backend, const N: usize> Backward<B, N> for Tie {
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let gradient = gradients.consume::<B>(&ops.node);
        if let Some(input) = &ops.parents[0] {
            gradients.register::<B>(input.id, gradient);
        }
    }
}

struct Deepen<'a>(&'a mut Chain);

impl NodeEdit for Deepen<'_> {
    fn apply<B: Backend>(self, tensor: BackendTensor<B>) -> BackendTensor<B> {
        let (Self(chain), (value, input)) = (self, tensor.autodiff().into_parts());
        let link = |node, value| {
            let op = Backward::<B, 1>::prepare::<NoCheckpointing>(Tie, [node]);
            op.compute_bound().stateless(value)
        };
        let mut end = Autodiff::<B>::from_inner(value);
        let new_nodes = end.id().value - chain.counted_to.value;
        if let Some(earlier) = chain.end.take() {
            end = link(earlier, end.into_primitive());
        }
        for _ in 0..new_nodes {
            let (value, node) = end.into_parts();
            end = link(node, value);
        }
        (chain.end, chain.counted_to) = (Some(end.node()), end.id());
        let (value, end) = end.into_parts();
        let op = Backward::<B, 2>::prepare::<NoCheckpointing>(Tie, [input, end]);
        BackendTensor::Autodiff(op.compute_bound().stateless(value))
    }
}

/// Puts whatever is computed from this tensor ahead of all earlier layers in the backward pass.
pub fn after_earlier_layers<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    CHAIN.with_borrow_mut(|chain| match chain {
        Some(chain) => edit_node(tensor, Deepen(chain)),
        None => tensor,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Mark, listen};
    use burn::tensor::Device;
    use std::rc::Rc;

    /// The calls in the order of the backward pass, and the gradient, of two branches with two layers each.
    fn two_branches() -> (Vec<u64>, Vec<f32>) {
        let calls = Rc::new(RefCell::new(Vec::new()));
        let heard = calls.clone();
        let _listening = listen(move |mark| {
            if let Mark::Backward { call } = mark {
                heard.borrow_mut().push(call);
            }
        });
        let x = Tensor::<1>::from_floats([1.0, 2.0], &Device::flex().autodiff()).require_grad();
        let doubled = |x, times| {
            crate::layer("doubled", x, |x: Tensor<1>| (0..times).fold(x, |x, _| x * 2.0))
        };
        let [deep, shallow] = [5, 1].map(|times| doubled(doubled(x.clone(), times), times));
        let gradients = (deep + shallow).sum().backward();
        let gradient = x.grad(&gradients).unwrap().into_data().iter::<f32>().collect();
        (calls.take(), gradient)
    }

    #[test]
    fn parallel_branches_go_backward_one_layer_at_a_time() {
        let is_reversed = |calls: &[u64]| calls.len() == 4 && calls.iter().rev().is_sorted();
        assert!(!is_reversed(&two_branches().0), "Burn's own order has changed");
        switch(true);
        for _step in 0..2 {
            let (calls, gradient) = two_branches();
            assert!(is_reversed(&calls), "{calls:?}");
            assert_eq!(gradient, [1028.0; 2]);
        }
    }
}
