//! Lets an op's backward pass leave a weight's gradient to the optimizer, in a smaller form.

use burn::backend::autodiff::NodeId;
use burn::tensor::Tensor;
use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Debug;

/// A gradient that has not been multiplied out.
pub(crate) trait Factored: Debug + Send + Sync {
    /// The flattened gradient, in consecutive pieces.
    fn blocks(&self) -> Box<dyn Iterator<Item = Tensor<1>> + '_>;
}

type Slots = HashMap<NodeId, Option<Box<dyn Factored>>>;

thread_local! {
    /// Burn hands an op's backward pass nothing from the caller of `backward`.
    static OPEN: RefCell<Slots> = RefCell::default();
}

/// Runs a backward pass in which each of `weights` may defer one gradient.
pub(crate) fn collect<T>(
    weights: impl Iterator<Item = NodeId>,
    pass: impl FnOnce() -> T,
) -> (T, impl Iterator<Item = (NodeId, Box<dyn Factored>)>) {
    // Also on a panic: a later plain `backward()` must not defer anything.
    struct Close;
    impl Drop for Close {
        fn drop(&mut self) {
            OPEN.take();
        }
    }
    OPEN.set(weights.map(|weight| (weight, None)).collect());
    let (_close, output) = (Close, pass());
    (output, OPEN.take().into_iter().filter_map(|(weight, slot)| Some((weight, slot?))))
}

/// Takes a weight's gradient, or gives it back if it must be computed now.
pub(crate) fn offer<F: Factored + 'static>(weight: NodeId, gradient: F) -> Option<F> {
    OPEN.with_borrow_mut(|open| match open.get_mut(&weight) {
        Some(slot @ None) => {
            *slot = Some(Box::new(gradient));
            None
        }
        _ => Some(gradient),
    })
}
