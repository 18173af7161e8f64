//! What a session does differently on a capture device, which records ops and computes nothing.

use crate::weights::erase_rank;
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Tensor};
use burn_lean::capture::{self, Found, map_weights};
use std::cell::RefCell;
use std::collections::HashMap;

/// A tensor's values, off the graph: `Tensor::inner`, which a capture device refuses.
pub fn values_of<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    capture::inner(tensor)
}

/// `loss.backward()`, on any device.
pub(crate) fn gradients_of(loss: Tensor<1>, model: &impl Module) -> GradientsParams {
    Found::backward(loss).of_module(model)
}

/// Lets a batch norm run again in a prediction, and does nothing in a real run. A session does this
/// in each backward pass; call it wherever a norm in training mode runs twice with none between.
///
/// Batch norm moves its running statistics to the input's device, which a capture device allows
/// only for tensors outside autodiff.
pub fn settle_statistics(module: &impl Module) {
    if module.devices().first().is_some_and(capture::is_capture) {
        // Clones share their statistics. `train` takes up the pending update, and wants autodiff.
        drop(map_weights(module.clone(), capture::autodiff).train());
        without_untrained_graphs(module.clone());
    }
}

fn without_untrained_graphs<M: Module>(module: M) -> M {
    map_weights(module, |weight| if weight.is_require_grad() { weight } else { values_of(weight) })
}

/// What a recording has to be shown, since it sees a tensor's uses and not its drop.
#[derive(Default)]
pub(crate) struct Recording {
    tensors: RefCell<Vec<Tensor<1>>>,
    graphs: RefCell<Vec<Tensor<1>>>,
}

impl Recording {
    pub fn on(device: &Device) -> Option<Self> {
        capture::is_capture(device).then(Self::default)
    }

    pub fn adopt<M: Module>(&self, model: M) -> M {
        without_untrained_graphs(model)
    }

    pub fn keep(&self, tensor: Tensor<1>) {
        self.tensors.borrow_mut().push(tensor);
    }

    pub fn keep_graph(&self, root: Tensor<1>) {
        self.graphs.borrow_mut().push(root);
    }

    /// Uses what is held to the end: the tensors themselves, and all that the graphs have saved.
    pub fn reveal(&self) {
        self.tensors.take().into_iter().for_each(capture::read);
        let roots = self.graphs.take().into_iter().filter(Tensor::is_tracked);
        roots.for_each(|root| drop(Found::backward(root.sum())));
    }
}

/// One weight's update by one of Burn's optimizers, which keeps the states.
pub type Update = Box<dyn FnMut(ParamId, Tensor<1>, Tensor<1>) -> Tensor<1>>;

pub fn update_by<O: burn::optim::Optimizer + 'static>(optimizer: O, rate: f64) -> Update {
    let mut states = HashMap::new();
    Box::new(move |id, weight, gradient| {
        let (weight, state) = optimizer.step(rate, weight, gradient, states.remove(&id));
        states.extend(state.map(|state| (id, state)));
        weight
    })
}

/// What Burn's module optimizer does, which cannot put a captured weight back into autodiff.
pub fn step<M: Module>(update: &mut Update, model: M, gradients: GradientsParams) -> M {
    struct Step<'a>(&'a mut Update, GradientsParams);
    impl ModuleMapper for Step<'_> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let (id, Some(gradient)) = (param.id, self.1.remove::<D>(param.id)) else {
                return param;
            };
            param.map(|weight| {
                let updated = self.0(id, erase_rank(values_of(weight)), erase_rank(gradient));
                Tensor::from_dispatch(capture::autodiff(updated).require_grad().into_dispatch())
            })
        }
    }
    model.map(&mut Step(update, gradients))
}
