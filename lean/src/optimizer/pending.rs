//! Holds a caller of `Optimizer::backward` to the step that has to follow it.
//!
//! That call moves only large weights' gradients into the moments, and only from the second step
//! on. These checks apply to every size and step, so that a small test shows the mistake.

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;
use std::collections::HashSet;
use std::sync::Arc;

pub(super) const NO_STEP_FOLLOWED: &str = "the gradients of the previous `Optimizer::backward` \
    never went to `Optimizer::step`, and they are already in the optimizer's moments. To accumulate \
    gradients or to skip a batch after its backward pass, use `burn_lean::backward`";

pub(super) const NOT_READABLE: &str = "the gradients of `Optimizer::backward` go into the \
    optimizer's moments, so they can only be passed to `Optimizer::step`. To inspect, clip or \
    accumulate gradients, use `burn_lean::backward`";

/// The trainable weights of one call. The optimizer and the call's gradients each hold it.
#[derive(Clone, Debug)]
pub(super) struct PendingStep(Arc<HashSet<ParamId>>);

impl PendingStep {
    pub fn of(module: &impl Module) -> Self {
        struct Trainable(HashSet<ParamId>);
        impl ModuleVisitor for Trainable {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0.extend(param.is_require_grad().then_some(param.id));
            }
        }
        let mut trainable = Trainable(HashSet::new());
        module.visit(&mut trainable);
        Self(Arc::new(trainable.0))
    }
}

/// Panics unless a step on `module` completes exactly the backward pass that the optimizer began.
pub(super) fn check(begun: Option<PendingStep>, given: Option<&PendingStep>, module: &impl Module) {
    match (begun, given) {
        (None, None) => {}
        (Some(begun), Some(given)) if Arc::ptr_eq(&begun.0, &given.0) => assert!(
            begun.0.is_subset(&PendingStep::of(module).0),
            "`Optimizer::step` needs the module that `Optimizer::backward` was given, with the same \
             weights trainable. To update only a part, use `burn_lean::backward`"
        ),
        (Some(_), None) => panic!("{NO_STEP_FOLLOWED}"),
        (_, Some(_)) => panic!(
            "these gradients come from the `backward` of another optimizer, whose moments hold \
             them. To pass gradients between optimizers, use `burn_lean::backward`"
        ),
    }
}
