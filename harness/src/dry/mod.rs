//! What a session does differently on a capture device, which records ops and computes nothing.

mod optimizer;

pub use optimizer::Update;

use crate::weights::weights;
use burn::module::{Module, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Tensor};
use burn_repro_recorder::{self as recorder, Gradients, map_weights};
use std::cell::{Cell, RefCell};

/// The ids of the ops by which a session tells `plan` what a recording does not show.
pub mod notes {
    /// The loop holds these tensors beyond their last use.
    pub const HELD: &str = "held";
    /// A batch norm holds this statistic and the one before. Scalar: which statistic it is.
    pub const STATISTIC: &str = "statistic";
    /// A round of a loop begins. Scalar: the loop's depth.
    pub const ROUND: &str = "round";
    /// Rounds were left out. Scalars: the loop's depth, their number, and as the bits of a float
    /// what they keep, in multiples of what the last round did.
    pub const SKIPPED: &str = "skipped";
    /// Scalar: 1 before ops that only show what is alive and are not to be played, and 0 after.
    pub const UNPLAYED: &str = "unplayed";
    /// Stands for an optimizer's ops on one weight. Each output replaces one of its first inputs.
    pub const UPDATE: &str = "update";
}

/// A tensor's values, off the graph: `Tensor::inner`, which a capture device refuses.
pub fn values_of<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    recorder::inner(tensor)
}

/// `loss.backward()`, on any device.
pub(crate) fn gradients_of(loss: Tensor<1>, model: &impl Module) -> GradientsParams {
    Gradients::backward(loss).of_module(model)
}

/// Lets a batch norm run again in a prediction, and does nothing in a real run. A session does this
/// in each backward pass; call it wherever a norm in training mode runs twice with none between.
///
/// Batch norm moves its running statistics to the input's device, which a capture device allows
/// only for tensors outside autodiff.
pub fn settle_statistics(module: &impl Module) {
    let has_statistics = || weights(module).iter().any(|weight| weight.is_running_statistic);
    if module.devices().first().is_some_and(recorder::is_capture) && has_statistics() {
        let note = || {
            for weight in weights(module).into_iter().filter(|weight| weight.is_running_statistic) {
                let (device, value) = (weight.value.device(), weight.value.into_dispatch());
                recorder::note(&device, notes::STATISTIC, &[weight.id.val()], vec![value]);
            }
        };
        note();
        // Clones share their statistics. `train` takes up the pending update, and wants autodiff.
        drop(map_weights(module.clone(), recorder::autodiff).train());
        without_untrained_graphs(module.clone());
        note();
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
    /// Graphs whose weights have been dropped. Burn frees them at the end of the next backward pass.
    unreferenced_graphs: RefCell<Vec<Tensor<1>>>,
    depth: Cell<u64>,
}

impl Recording {
    pub fn on(device: &Device) -> Option<Self> {
        recorder::is_capture(device).then(Self::default)
    }

    pub fn adopt<M: Module>(&self, model: M) -> M {
        without_untrained_graphs(model)
    }

    pub fn read(&self, tensor: &Tensor<1>) {
        recorder::read(tensor.clone());
    }

    /// Each takes memory only from its first use on.
    pub fn assume_gradients(&self, device: &Device, model: &impl Module) -> GradientsParams {
        struct Assume(std::vec::IntoIter<burn::backend::DispatchTensor>, GradientsParams);
        impl ModuleVisitor for Assume {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if let Some(raw) = param.is_require_grad().then(|| self.0.next()).flatten() {
                    self.1.register(param.id, Tensor::<D>::from_dispatch(raw));
                }
            }
        }
        let trained = weights(model).into_iter().filter(|weight| weight.value.is_require_grad());
        let types = trained.map(|weight| (weight.dims, weight.value.dtype())).collect();
        let all = recorder::record_typed(device, recorder::READ, &[], Vec::new(), types);
        let mut assume = Assume(all.into_iter(), GradientsParams::new());
        model.visit(&mut assume);
        assume.1
    }

    pub fn hold(&self, model: &impl Module) {
        let trained = weights(model).into_iter().filter(|weight| !weight.is_running_statistic);
        let values: Vec<Tensor<1>> = trained.map(|weight| weight.value).collect();
        if let Some(device) = values.first().map(Tensor::device) {
            recorder::note(
                &device,
                notes::HELD,
                &[],
                values.into_iter().map(Tensor::into_dispatch).collect(),
            );
        }
    }

    /// Runs the `played` rounds of a loop alone. `keeps` gives a measure of what a round leaves behind.
    pub fn rounds(
        &self,
        device: &Device,
        played: &[usize],
        keeps: &dyn Fn(usize) -> f64,
        work: &mut dyn FnMut(usize),
    ) {
        let (depth, mut next) = (self.depth.replace(self.depth.get() + 1), 0);
        for &round in played {
            if round > next {
                let share = (next..round).map(keeps).sum::<f64>() / keeps(next - 1);
                recorder::note(
                    device,
                    notes::SKIPPED,
                    &[depth, (round - next) as u64, share.to_bits()],
                    Vec::new(),
                );
            }
            recorder::note(device, notes::ROUND, &[depth], Vec::new());
            work(round);
            next = round + 1;
        }
        self.depth.set(depth);
    }

    pub fn keep(&self, tensor: Tensor<1>) {
        self.tensors.borrow_mut().push(tensor);
    }

    pub fn keep_graph(&self, root: Tensor<1>) {
        // Its sum stands for it, since the graph stays and the tensor itself does not.
        let sum = root.is_tracked().then(|| root.sum());
        self.graphs.borrow_mut().extend(sum.inspect(|sum| self.read(sum)));
    }

    pub fn drop_model(&self) {
        self.unreferenced_graphs.borrow_mut().append(&mut self.graphs.borrow_mut());
    }

    /// Gives all that those graphs have saved its last use.
    pub fn free_unreferenced_graphs(&self) {
        for root in self.unreferenced_graphs.take() {
            let device = root.device();
            recorder::note(&device, notes::UNPLAYED, &[1], Vec::new());
            drop(Gradients::backward(root));
            recorder::note(&device, notes::UNPLAYED, &[0], Vec::new());
        }
    }

    /// Uses what is held to the end: the tensors themselves, and all that the graphs have saved.
    pub fn reveal(&self) {
        self.tensors.take().into_iter().for_each(recorder::read);
        self.drop_model();
        self.unreferenced_graphs
            .take()
            .into_iter()
            .for_each(|root| drop(Gradients::backward(root)));
    }
}
