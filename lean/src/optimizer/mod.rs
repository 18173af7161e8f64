//! SGD with momentum, Adam and AdamW, in place.

mod cpu;
mod gradients;
mod portable;
mod rule;

pub use gradients::{Gradients, backward};

use crate::device;
use crate::footprint::Footprint;
use crate::raw::Raw;
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};
use portable::{BLOCK_COPIES, block_len};
use rule::{Rule, Update};
use std::collections::HashMap;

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
}

#[derive(Debug, Default)]
struct State {
    steps: i32,
    /// Flat: none, the velocity, or Adam's two moments.
    moments: Vec<Tensor<1>>,
}

impl Drop for State {
    fn drop(&mut self) {
        self.moments.drain(..).for_each(|moment| device::release(moment.into_dispatch()));
    }
}

impl Optimizer {
    /// SGD. With a `momentum` of 0 it keeps no state.
    pub fn sgd(momentum: f64) -> Self {
        Self { rule: Rule::Sgd { momentum }, states: HashMap::new() }
    }

    /// Adam, with betas of 0.9 and 0.999 and an epsilon of 1e-8.
    pub fn adam() -> Self {
        Self::adamw(0.0)
    }

    /// Adam with decoupled weight decay.
    pub fn adamw(weight_decay: f64) -> Self {
        let rule = Rule::Adam { betas: [0.9, 0.999], epsilon: 1e-8, weight_decay };
        Self { rule, states: HashMap::new() }
    }

    /// Sets Adam's decay rates. SGD has none, and says so on standard error.
    pub fn with_betas(mut self, first: f64, second: f64) -> Self {
        if let Rule::Adam { betas, .. } = &mut self.rule {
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
        if let Rule::Adam { epsilon, .. } = &mut self.rule {
            *epsilon = value;
        } else {
            eprintln!(
                "warning: burn_lean::Optimizer::sgd has no epsilon, so with_epsilon does nothing"
            );
        }
        self
    }

    /// Updates every weight that has a gradient, from [`backward`](crate::backward) or from Burn's
    /// `GradientsParams`.
    ///
    /// # Panics
    ///
    /// If a gradient has another shape than its weight, or a weight has changed its size since the last step.
    pub fn step<M: Module>(&mut self, rate: f64, module: M, gradients: impl Into<Gradients>) -> M {
        let gradients = gradients.into();
        module.map(&mut Step { optimizer: self, rate, gradients, updated: HashMap::new() })
    }

    /// The state and scratch for weights with these numbers of elements.
    pub fn footprint(&self, weights: &[usize], device: &Device) -> Footprint {
        let dtype = DType::from(device.settings().float_dtype);
        let elements: usize = weights.iter().sum();
        let largest = weights.iter().copied().max().unwrap_or(0);
        let block = if device::is_tuned(device, dtype) {
            0
        } else {
            block_len(device, dtype, largest).min(largest)
        };
        Footprint {
            kept: (self.rule.moments() * elements * dtype.size()) as u64,
            forward: 0,
            backward: (BLOCK_COPIES * block * dtype.size().max(size_of::<f32>())) as u64,
        }
    }
}

struct Step<'a> {
    optimizer: &'a mut Optimizer,
    rate: f64,
    gradients: Gradients,
    /// So that a weight that the module holds twice stays one weight.
    updated: HashMap<ParamId, Raw>,
}

impl ModuleMapper for Step<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        if let Some(updated) = self.updated.get(&id) {
            return param.map(|_| Tensor::from_dispatch(updated.clone()));
        }
        let mut whole = self.gradients.whole.remove::<D>(id).map(|whole| {
            assert_eq!(whole.dims(), param.dims(), "a gradient must have the shape of its weight");
            whole.reshape([-1])
        });
        let deferred = self.gradients.deferred.remove(&id);
        if whole.is_none() && deferred.is_none() {
            return param;
        }
        param.map(|weight| {
            let (dims, strategy) = (weight.dims(), weight.gradient_checkpointing_strategy());
            let weight: Tensor<1> = device::inner(weight).reshape([-1]);
            let rule = self.optimizer.rule;
            let state = self.optimizer.states.entry(id).or_default();
            state.steps = state.steps.saturating_add(1);
            state.moments.resize_with(rule.moments(), || zeros_like(&weight));
            let fits = |moment: &Tensor<1>| moment.dims() == weight.dims();
            assert!(state.moments.iter().all(fits), "a weight has changed its size, to {dims:?}");
            let update = rule.at(state.steps, self.rate);

            let mut tensors = vec![weight];
            tensors.append(&mut state.moments);
            let mut offset = 0;
            for mut block in deferred.iter().flat_map(|factors| factors.blocks()) {
                let [len] = block.dims();
                if let Some(whole) = &whole {
                    block = block + whole.clone().narrow(0, offset, len);
                }
                tensors = apply(update, tensors, offset, block);
                offset += len;
            }
            if let Some(whole) = whole.take().filter(|_| deferred.is_none()) {
                tensors = apply(update, tensors, 0, whole);
            }
            state.moments = tensors.split_off(1);

            let mut weight = tensors.remove(0).reshape(dims);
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

fn zeros_like(weight: &Tensor<1>) -> Tensor<1> {
    if device::takes(weight) { cpu::zeros_like(weight) } else { weight.zeros_like() }
}

/// Updates the weight and its moments, in that order in `tensors`, from `offset` on.
fn apply(
    update: Update,
    tensors: Vec<Tensor<1>>,
    offset: usize,
    gradient: Tensor<1>,
) -> Vec<Tensor<1>> {
    match device::takes(&gradient) {
        true => cpu::apply(update, tensors, offset, gradient),
        false => update.in_blocks(tensors, offset, gradient),
    }
}
