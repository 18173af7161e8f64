//! A backward pass that leaves large weight gradients to the optimizer, as their two factors.

use super::pending::{NOT_READABLE, PendingStep};
use crate::branches::join;
use crate::deferral::{self, Factored, Slot};
use crate::device;
use crate::graph;
use crate::raw::{DynTensor, Raw, any_rank};
use burn::backend::autodiff::NodeId;
use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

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
    /// The weights whose gradients are in their moments already.
    pub(super) absorbed: HashSet<ParamId>,
    /// Set if they come from `Optimizer::backward`.
    pub(super) pending: Option<PendingStep>,
}

/// Backpropagates `loss`, but for the last stretch to each large [`conv`](crate::conv()) weight and
/// [`embedding`](crate::embedding()) table.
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
    watching(loss, module, |_, _| None)
}

/// `receiver` may name what takes a weight's whole gradients from this crate's ops.
pub(super) fn watching(
    loss: Tensor<1>,
    module: &impl Module,
    mut receiver: impl FnMut(ParamId, &Tensor<1>) -> Option<Box<dyn FnMut(Raw)>>,
) -> Gradients {
    struct Visit<F>(F);
    impl<F: FnMut(ParamId, Tensor<1>)> ModuleVisitor for Visit<F> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if param.is_require_grad() {
                self.0(param.id, any_rank(param.val().into_dispatch()));
            }
        }
    }
    let (mut ids, mut slots) = (HashMap::<NodeId, ParamId>::new(), HashMap::new());
    module.visit(&mut Visit(|id, weight| {
        let (weight, source) = graph::split(weight);
        if let Some(node) = source.id().filter(|node| ids.insert(*node, id).is_none()) {
            slots.insert(node, Slot { deferred: None, receiver: receiver(id, &weight) });
        }
    }));
    let (found, slots) = deferral::collect(slots, || device::Gradients::backward(loss));
    let deferred = slots.into_iter().filter_map(|(node, slot)| Some((ids[&node], slot.deferred?)));
    Gradients { deferred: deferred.collect(), ..found.of_module(module).into() }
}

/// Gradients of any rank, by their weights.
type ById = HashMap<ParamId, DynTensor>;

impl Gradients {
    /// Backpropagates `loss`, and adds its gradients to these. Those of this crate's ops are added as they arrive,
    /// so no second set exists. To get the mean over micro-batches, divide each loss by their number.
    ///
    /// ```
    /// use burn::{nn::LinearConfig, prelude::*};
    ///
    /// let device = Device::flex().autodiff();
    /// let (model, mut gradients) = (LinearConfig::new(3, 1).init(&device), burn_lean::Gradients::default());
    /// for micro_batch in Tensor::<2>::ones([8, 3], &device).chunk(4, 0) {
    ///     gradients.accumulate(burn_lean::linear(&model, micro_batch).mean() / 4, &model);
    /// }
    /// assert_eq!(gradients.clip_norm(10.0, &model).into_scalar::<f32>(), 2.0);
    /// ```
    ///
    /// # Panics
    ///
    /// If they come from [`Optimizer::backward`](crate::Optimizer::backward), which has taken them in.
    pub fn accumulate(&mut self, loss: Tensor<1>, module: &impl Module) {
        assert!(self.pending.is_none(), "{NOT_READABLE}");
        fn add(sums: &RefCell<ById>, id: ParamId, gradient: Raw) {
            let earlier = sums.borrow_mut().remove(&id);
            let sum = earlier.into_iter().chain([any_rank(gradient)]).reduce(join);
            sums.borrow_mut().extend(sum.map(|sum| (id, sum)));
        }
        let sums = Rc::new(RefCell::new(self.take_whole(module)));
        let mut latest = watching(loss, module, |id, _| {
            let sums = sums.clone();
            Some(Box::new(move |gradient| add(&sums, id, gradient)))
        });
        latest
            .take_whole(module)
            .into_iter()
            .for_each(|(id, own)| add(&sums, id, own.into_dispatch()));
        latest.deferred.into_iter().for_each(|(id, factors)| add(&sums, id, factors.whole()));
        self.put_whole(sums.take(), module);
    }

    /// Takes out the whole gradients of the module's weights.
    pub(super) fn take_whole(&mut self, module: &impl Module) -> ById {
        struct Take<'a>(&'a mut GradientsParams, ById);
        impl ModuleVisitor for Take<'_> {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                let gradient = self.0.remove::<D>(param.id);
                self.1.extend(gradient.map(|own| (param.id, any_rank(own.into_dispatch()))));
            }
        }
        let mut take = Take(&mut self.whole, ById::new());
        module.visit(&mut take);
        take.1
    }

    pub(super) fn put_whole(&mut self, gradients: ById, module: &impl Module) {
        struct Put<'a>(&'a mut GradientsParams, ById);
        impl ModuleVisitor for Put<'_> {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if let Some(gradient) = self.1.remove(&param.id) {
                    self.0.register(param.id, Tensor::<D>::from_dispatch(gradient.into_dispatch()));
                }
            }
        }
        module.visit(&mut Put(&mut self.whole, gradients));
    }

    /// Computes every gradient in full, to inspect them or for one of Burn's optimizers.
    ///
    /// # Panics
    ///
    /// If they come from [`Optimizer::backward`](crate::Optimizer::backward), which has taken them in.
    pub fn to_params(&self, module: &impl Module) -> GradientsParams {
        assert!(self.pending.is_none(), "{NOT_READABLE}");
        struct Complete<'a>(&'a Gradients, GradientsParams);
        impl ModuleVisitor for Complete<'_> {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                let deferred = self
                    .0
                    .deferred
                    .get(&param.id)
                    .map(|factors| Tensor::from_dispatch(factors.whole()));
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

    /// The gradients that are whole, and the factors of the others. For burn-repro's `plan`.
    #[doc(hidden)]
    pub fn into_parts(self) -> (GradientsParams, Vec<Tensor<1>>) {
        let factors = self.deferred.values().flat_map(|deferred| deferred.factors());
        (self.whole, factors.map(any_rank).collect())
    }
}

impl From<GradientsParams> for Gradients {
    fn from(whole: GradientsParams) -> Self {
        Self { whole, ..Default::default() }
    }
}
