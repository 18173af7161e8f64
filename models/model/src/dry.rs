//! What a session does differently on a capture device, which records ops and computes nothing.

use crate::weights::erase_rank;
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use burn_lean::dry::{self, Found, map_weights};
use burn_meter::internal::swap_sink;
use std::collections::HashMap;

/// Batch norm moves its running statistics to the input's device, which a capture device allows
/// only for tensors outside autodiff.
pub fn adopt<M: Module>(model: M) -> M {
    map_weights(model, |weight| if weight.is_require_grad() { weight } else { dry::inner(weight) })
}

/// For the same reason a forward pass must not find the previous one's statistics. Burn keeps
/// those per thread, so each pass gets a thread of its own.
pub fn forward<T>(work: impl FnOnce() -> T) -> T {
    struct Lent<V>(V);
    // SAFETY: the lending thread waits, so only one thread ever runs; and neither a model's closure
    // nor its tensors are tied to a thread.
    unsafe impl<V> Send for Lent<V> {}
    impl<V> Lent<V> {
        fn take(self) -> V {
            self.0
        }
    }
    let (work, sink, gpu) = (Lent(work), swap_sink(None), dry::GPU_BUFFER.get());
    let on_thread = move || {
        swap_sink(sink);
        dry::GPU_BUFFER.set(gpu);
        (Lent(work.take()()), swap_sink(None))
    };
    let (output, sink) = std::thread::scope(|scope| scope.spawn(on_thread).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    swap_sink(sink);
    output.take()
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
                let updated = self.0(id, erase_rank(dry::inner(weight)), erase_rank(gradient));
                Tensor::from_dispatch(dry::autodiff(updated).require_grad().into_dispatch())
            })
        }
    }
    model.map(&mut Step(update, gradients))
}

/// A capture shows a tensor's uses, and not when it is dropped. This uses what is held to the end:
/// the tensors themselves, and all that the unconsumed graphs have saved.
pub fn reveal(tensors: Vec<Tensor<1>>, graphs: Vec<Tensor<1>>) {
    tensors.into_iter().for_each(|tensor| drop(dry::inner(tensor).sum()));
    graphs
        .into_iter()
        .filter(Tensor::is_tracked)
        .for_each(|root| drop(Found::backward(root.sum())));
}
