//! Lets an op's backward pass hand a weight's gradient to the optimizer: in a smaller form for later, or at once.

use crate::raw::Raw;
use burn::backend::autodiff::NodeId;
use burn::tensor::Tensor;
use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Debug;

/// A gradient that has not been multiplied out.
pub(crate) trait Factored: Debug + Send + Sync {
    fn whole(&self) -> Raw;

    /// What it is kept as.
    fn factors(&self) -> Vec<Raw>;

    /// The gradient in pieces of any rank, which follow each other in row-major order.
    fn blocks(&self) -> Box<dyn Iterator<Item = Tensor<1>> + '_>;
}

/// What a backward pass does with the gradients that this crate's ops find for one weight.
#[derive(Default)]
pub(crate) struct Slot {
    pub deferred: Option<Box<dyn Factored>>,
    /// Takes the whole ones, which otherwise go to Burn.
    pub receiver: Option<Box<dyn FnMut(Raw)>>,
}

type Slots = HashMap<NodeId, Slot>;

thread_local! {
    /// Burn hands an op's backward pass nothing from the caller of `backward`.
    static OPEN: RefCell<Slots> = RefCell::default();
}

/// Runs a backward pass in which each of these weights may defer one gradient.
pub(crate) fn collect<T>(slots: Slots, pass: impl FnOnce() -> T) -> (T, Slots) {
    // Also on a panic: a later plain `backward()` must not defer anything.
    struct Close;
    impl Drop for Close {
        fn drop(&mut self) {
            OPEN.take();
        }
    }
    OPEN.set(slots);
    let (_close, output) = (Close, pass());
    (output, OPEN.take())
}

/// Takes a weight's gradient, or gives it back if it must be computed now.
pub(crate) fn offer<F: Factored + 'static>(weight: NodeId, gradient: F) -> Option<F> {
    OPEN.with_borrow_mut(|open| match open.get_mut(&weight) {
        Some(Slot { deferred: deferred @ None, .. }) => {
            *deferred = Some(Box::new(gradient));
            None
        }
        _ => Some(gradient),
    })
}

/// Takes a whole gradient, or gives it back for Burn to keep.
pub(crate) fn deliver(weight: NodeId, gradient: Raw) -> Option<Raw> {
    OPEN.with_borrow_mut(|open| {
        match open.get_mut(&weight).and_then(|slot| slot.receiver.as_mut()) {
            Some(receive) => {
                receive(gradient);
                None
            }
            None => Some(gradient),
        }
    })
}
