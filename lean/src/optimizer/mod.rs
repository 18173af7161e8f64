//! SGD with momentum, Adam and AdamW, in place.

mod arrivals;
mod clipping;
mod cpu;
mod eight_bit;
mod gpu;
mod gradients;
mod paths;
mod pending;
mod per_tensor;
mod portable;
mod rules;
mod saving;
mod small;
mod split;

pub use gradients::{Gradients, backward};
pub use per_tensor::InPlace;

use crate::device::{self, Call, Implementation, Kernels, select};
use crate::footprint::Footprint;
use crate::raw::{Raw, any_rank};
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};
use paths::Paths;
use pending::PendingStep;
use per_tensor::{Parts, State};
use portable::{BLOCK_COPIES, block_len};
use rules::{Adam, Rule, Sgd};
use std::collections::HashMap;

const KERNELS: Kernels = Kernels::cpu_and_gpu("an optimizer's step");

/// An optimizer that updates weights and state where they are, with no temporary of their size.
///
/// The mathematics and the defaults are PyTorch's. Burn's differ in two places: its SGD dampens
/// momentum by 0.1, and its Adam has an epsilon of 1e-5. A weight that something else still
/// holds, such as a clone of the module, is copied once.
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*};
///
/// let device = Device::flex().autodiff();
/// let mut model = LinearConfig::new(4, 1).init(&device);
/// let mut optimizer = burn_lean::Optimizer::adam().with_betas(0.9, 0.99).with_epsilon(1e-6);
/// let loss = |model: &nn::Linear| model.forward(Tensor::<2>::ones([2, 4], &device)).sum();
///
/// let before: f32 = loss(&model).into_scalar();
/// let gradients = burn_lean::backward(loss(&model), &model);
/// model = optimizer.step(1e-2, model, gradients);
/// assert!(loss(&model).into_scalar::<f32>() < before);
/// assert_eq!(optimizer.footprint(&[4, 1], &device).kept, 2 * 5 * 4);
/// ```
#[derive(Debug)]
pub struct Optimizer {
    rule: Rule,
    states: HashMap<ParamId, State>,
    /// For the weights that [`Self::backward`] has watched, whether several gradients came in one pass.
    is_shared: HashMap<ParamId, bool>,
    /// Between [`Self::backward`] and its step.
    pending: Option<PendingStep>,
    paths: Paths,
}

impl Optimizer {
    /// SGD: `velocity = momentum · velocity + gradient`, and `weight −= rate · velocity`. With a `momentum` of 0 it keeps no state.
    pub fn sgd(momentum: f64) -> Self {
        Self::new(Rule::Sgd(Sgd { momentum }))
    }

    fn new(rule: Rule) -> Self {
        let (states, is_shared, pending, paths) = Default::default();
        Self { rule, states, is_shared, pending, paths }
    }

    /// Adam, with betas of 0.9 and 0.999 and an epsilon of 1e-8.
    pub fn adam() -> Self {
        Self::adamw(0.0)
    }

    /// Adam with decoupled weight decay.
    pub fn adamw(weight_decay: f64) -> Self {
        Self::new(Rule::Adam(Adam {
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay,
            has_8bit_state: false,
        }))
    }

    /// AdamW with one byte for each value of each moment, which is a quarter of the state in `f32`. **It is inexact**: the
    /// moments are rounded, at random and without bias, to levels about 4% apart. Blocks of 256 values share a scale.
    /// Each gradient exists whole before its step. In `f64` the moments are the usual ones.
    ///
    /// ```
    /// let device = burn::tensor::Device::flex();
    /// let state = |optimizer: burn_lean::Optimizer| optimizer.footprint(&[1 << 20], &device).kept as f64;
    /// assert!(state(burn_lean::Optimizer::adamw_8bit(0.01)) < 0.252 * state(burn_lean::Optimizer::adamw(0.01)));
    /// ```
    pub fn adamw_8bit(weight_decay: f64) -> Self {
        Self::new(Rule::Adam(Adam {
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay,
            has_8bit_state: true,
        }))
    }

    /// Sets Adam's decay rates. SGD has none, and says so on standard error.
    pub fn with_betas(mut self, first: f64, second: f64) -> Self {
        if let Rule::Adam(Adam { betas, .. }) = &mut self.rule {
            *betas = [first, second];
        } else {
            eprintln!(
                "warning: burn_lean::Optimizer::sgd has no betas, so with_betas does nothing"
            );
        }
        self
    }

    /// Sets Adam's epsilon. SGD has none, and says so on standard error.
    pub fn with_epsilon(mut self, value: f64) -> Self {
        if let Rule::Adam(Adam { epsilon, .. }) = &mut self.rule {
            *epsilon = value;
        } else {
            eprintln!(
                "warning: burn_lean::Optimizer::sgd has no epsilon, so with_epsilon does nothing"
            );
        }
        self
    }

    /// [`backward`](crate::backward), after which few gradients exist. Where one of this crate's ops
    /// gives a large weight its only gradient, that goes into the weight's moments at once, and
    /// [`Self::step`] needs only those. The first pass finds out which weights are shared.
    ///
    /// The call is therefore the first half of a step, and its result has to go to [`Self::step`].
    /// To [clip](Gradients::clip_norm), [accumulate](Gradients::accumulate) or discard gradients, take them from
    /// [`backward`](crate::backward).
    ///
    /// ```
    /// use burn::{nn::LinearConfig, prelude::*};
    ///
    /// let device = Device::flex().autodiff();
    /// let (mut model, mut optimizer) = (LinearConfig::new(200, 200).init(&device), burn_lean::Optimizer::adam());
    /// for _ in 0..3 {
    ///     let loss = burn_lean::linear(&model, Tensor::<2>::ones([2, 200], &device)).mean();
    ///     let gradients = optimizer.backward(loss, &model);
    ///     model = optimizer.step(1e-3, model, gradients);
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// If the previous call's gradients have not gone to [`Self::step`], or if a weight that was not
    /// shared in the first pass is in a later one.
    pub fn backward(&mut self, loss: Tensor<1>, module: &impl Module) -> Gradients {
        assert!(self.pending.is_none(), "{}", pending::NO_STEP_FOLLOWED);
        self.paths.meet(module, &mut self.states);
        let mut gradients = arrivals::backward(self, loss, module);
        self.pending = self.rule.can_split().then(|| PendingStep::of(module));
        gradients.pending = self.pending.clone();
        gradients
    }

    /// Updates every weight that has a gradient, from [`backward`](crate::backward) or from Burn's
    /// `GradientsParams`.
    ///
    /// # Panics
    ///
    /// - If a gradient has another shape than its weight, or a weight has changed its size since the last step.
    /// - After [`Self::backward`], if the gradients or the module are not those of that call.
    /// - After [`Self::load`], if the saved state belongs to none of the module's weights.
    pub fn step<M: Module>(&mut self, rate: f64, module: M, gradients: impl Into<Gradients>) -> M {
        let mut gradients = gradients.into();
        pending::check(self.pending.take(), gradients.pending.as_ref(), &module);
        self.paths.meet(&module, &mut self.states);
        let stepped = small::step(self, rate, &module, &mut gradients);
        module.map(&mut Step { optimizer: self, rate, gradients, stepped, updated: HashMap::new() })
    }

    /// The same arithmetic for Burn's `ModuleOptimizer`, which brings clipping, parameter groups,
    /// schedules and `Learner`. It starts with no state; a saved file carries that over.
    ///
    /// ```
    /// use burn::module::ParamGroup;
    /// use burn::optim::{ModuleOptimizer, grad_clipping::GradientClipping};
    /// use burn_lean::Optimizer;
    ///
    /// let optimizer = ModuleOptimizer::from(Optimizer::adamw(0.1).per_tensor())
    ///     .with_grad_clipping(GradientClipping::Norm(1.0))
    ///     .with_group(ParamGroup::from_predicate("bias"), Optimizer::adam().per_tensor(), None);
    /// assert!(optimizer.has_gradient_clipping());
    /// ```
    pub fn per_tensor(&self) -> InPlace {
        InPlace(self.rule)
    }

    /// The state and workspace for weights with these numbers of elements.
    pub fn footprint(&self, weights: &[usize], device: &Device) -> Footprint {
        let dtype = DType::from(device.settings().float_dtype);
        let elements: usize = weights.iter().sum();
        let largest = weights.iter().copied().max().unwrap_or(0);
        let block = match select(&KERNELS, Call::on(device, dtype)) {
            Implementation::Portable(_) => block_len(device, dtype, largest).min(largest),
            Implementation::Cpu | Implementation::Gpu => 0,
        };
        let kept = match self.rule.with_8bit_state().filter(|_| block == 0) {
            Some(_) => {
                weights.iter().map(|values| eight_bit::words(*values) * size_of::<f32>()).sum()
            }
            None => self.rule.formula().moments() * elements * dtype.size(),
        };
        Footprint {
            kept: kept as u64,
            forward: 0,
            backward: (BLOCK_COPIES * block * dtype.size().max(size_of::<f32>())) as u64,
        }
    }
}

struct Step<'a> {
    optimizer: &'a mut Optimizer,
    rate: f64,
    gradients: Gradients,
    /// The new values of the small weights that a GPU has updated together.
    stepped: HashMap<ParamId, Tensor<1>>,
    /// So that a weight that the module holds twice stays one weight.
    updated: HashMap<ParamId, Raw>,
}

impl ModuleMapper for Step<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        if let Some(updated) = self.updated.get(&id) {
            return param.map(|_| Tensor::from_dispatch(updated.clone()));
        }
        let whole = self.gradients.whole.remove::<D>(id).map(|whole| {
            assert_eq!(whole.dims(), param.dims(), "a gradient must have the shape of its weight");
            any_rank(whole.into_dispatch())
        });
        let deferred = self.gradients.deferred.remove(&id);
        let stepped = self.stepped.remove(&id);
        if whole.is_none()
            && deferred.is_none()
            && stepped.is_none()
            && !self.gradients.absorbed.contains(&id)
        {
            return param;
        }
        param.map(|weight| {
            let strategy = weight.gradient_checkpointing_strategy();
            let (weight, state) =
                (device::inner(weight), self.optimizer.states.entry(id).or_default());
            state.move_to(&weight.device());
            let parts = Parts { whole, deferred: deferred.as_deref() };
            let mut weight = match stepped {
                Some(stepped) => {
                    let dims = weight.dims();
                    device::release(weight.into_dispatch());
                    stepped.reshape(dims)
                }
                None => state.step(self.optimizer.rule, self.rate, weight, parts),
            };
            if let Some(strategy) = strategy {
                weight = device::autodiff(weight)
                    .with_gradient_checkpointing_strategy(strategy)
                    .require_grad();
            }
            self.updated.insert(id, weight.clone().into_dispatch());
            weight
        })
    }
}
