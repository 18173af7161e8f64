//! A backward pass that leaves large weight gradients to the optimizer, as their two factors.

use crate::deferral::{self, Factored};
use crate::device::Found;
use crate::graph;
use burn::backend::autodiff::NodeId;
use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use std::collections::HashMap;

/// The gradients of a module, for [`Optimizer::step`](crate::Optimizer::step). [`backward`] makes them.
///
/// ```
/// let from_burn: burn_lean::Gradients = burn::optim::GradientsParams::new().into();
/// assert!(from_burn.to_params(&burn::nn::Relu).is_empty());
/// ```
#[derive(Debug, Default)]
pub struct Gradients {
    pub(super) whole: GradientsParams,
    /// To be added to those in `whole`.
    pub(super) deferred: HashMap<ParamId, Box<dyn Factored>>,
}

/// Backpropagates `loss`, but for the last stretch to each large [`conv`](crate::conv()) weight.
///
/// Where a convolution's input and output gradient are smaller than its weight, they are kept in
/// place of the weight's gradient. [`Optimizer::step`](crate::Optimizer::step) then finishes the
/// backward pass and updates the weight block by block, so that the whole gradient never exists.
/// This stays exact when weights are shared or penalised.
///
/// ```
/// use burn::{nn::conv::Conv1dConfig, prelude::*};
///
/// let device = Device::flex().autodiff();
/// let filter = Conv1dConfig::new(2, 1, 5000).init(&device);
/// let loss = burn_lean::conv(&filter, Tensor::ones([1, 2, 5000], &device)).sum();
/// let gradients = burn_lean::backward(loss, &filter);
/// let filter = burn_lean::Optimizer::adam().step(1e-3, filter, gradients);
/// # assert_eq!(filter.weight.dims(), [1, 2, 5000]);
/// ```
pub fn backward(loss: Tensor<1>, module: &impl Module) -> Gradients {
    struct Weights(HashMap<NodeId, ParamId>);
    impl ModuleVisitor for Weights {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let node = graph::split(param.val()).1.id().filter(|_| param.is_require_grad());
            self.0.extend(node.map(|node| (node, param.id)));
        }
    }
    let mut weights = Weights(HashMap::new());
    module.visit(&mut weights);
    let (found, deferred) = deferral::collect(weights.0.keys().copied(), || Found::backward(loss));
    let deferred = deferred.map(|(node, factors)| (weights.0[&node], factors)).collect();
    Gradients { whole: found.of_module(module), deferred }
}

impl Gradients {
    /// Computes every gradient in full, to inspect or clip them, or for one of Burn's optimizers.
    pub fn to_params(&self, module: &impl Module) -> GradientsParams {
        struct Complete<'a>(&'a Gradients, GradientsParams);
        impl ModuleVisitor for Complete<'_> {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                let deferred = self.0.deferred.get(&param.id).map(|factors| {
                    Tensor::cat(factors.blocks().collect(), 0).reshape(param.dims())
                });
                let parts = self.0.whole.get::<D>(param.id).into_iter().chain(deferred);
                if let Some(gradient) = parts.reduce(Tensor::add) {
                    self.1.register(param.id, gradient);
                }
            }
        }
        let mut complete = Complete(self, GradientsParams::new());
        module.visit(&mut complete);
        complete.1
    }
}

impl From<GradientsParams> for Gradients {
    fn from(whole: GradientsParams) -> Self {
        Self { whole, deferred: HashMap::new() }
    }
}
