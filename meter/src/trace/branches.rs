//! Notices layers that lie side by side in a user's own loop.
//!
//! Burn interleaves their backward passes, so the time between two marks is not one layer's. The
//! runner [parts them](super::ordering) in a further run, but a user's training must keep its order.

use super::node_edit::{NodeEdit, edit_node};
use burn::backend::{Backend, BackendTensor};
use burn::tensor::Tensor;
use std::cell::Cell;

/// Burn numbers the nodes of its graph as it makes them.
#[derive(Clone, Copy, Default)]
struct Nodes {
    /// The first output of the latest layer to end.
    last_output: Option<u64>,
    /// Among the inputs of the layer that is starting.
    newest_input: Option<u64>,
}

thread_local! {
    static NODES: Cell<Option<Nodes>> = const { Cell::new(None) };
}

pub(crate) fn switch(is_on: bool) {
    NODES.set(is_on.then(Nodes::default));
}

/// The next layer begins a new graph.
pub(crate) fn restart() {
    switch(NODES.get().is_some());
}

struct ReadNumber<'a>(&'a mut Option<u64>);

impl NodeEdit for ReadNumber<'_> {
    fn apply<B: Backend>(self, tensor: BackendTensor<B>) -> BackendTensor<B> {
        let tensor = tensor.autodiff();
        *self.0 = Some(tensor.id().value);
        BackendTensor::Autodiff(tensor)
    }
}

fn number<const D: usize>(tensor: &Tensor<D>) -> Option<u64> {
    let mut found = None;
    edit_node(tensor.clone(), ReadNumber(&mut found));
    found
}

pub(crate) fn note_input<const D: usize>(tensor: &Tensor<D>) {
    if let Some(nodes) = NODES.get() {
        NODES.set(Some(Nodes { newest_input: nodes.newest_input.max(number(tensor)), ..nodes }));
    }
}

pub(crate) fn note_first_output<const D: usize>(tensor: &Tensor<D>) {
    if let Some(nodes) = NODES.get().filter(|_| tensor.is_tracked()) {
        NODES.set(Some(Nodes { last_output: number(tensor), ..nodes }));
    }
}

/// Whether all the inputs noted since the last call are older than the previous layer's output.
/// Once is enough, so it then stops watching.
pub(crate) fn starts_a_branch() -> bool {
    let Some(nodes) = NODES.get() else { return false };
    let is_branch = nodes.newest_input < nodes.last_output;
    NODES.set((!is_branch).then_some(Nodes { newest_input: None, ..nodes }));
    is_branch
}
