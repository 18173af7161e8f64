//! SGD with momentum, Adam and AdamW, in place.

use crate::footprint::default_workspace;
use crate::graph::Raw;
use crate::{Footprint, Gradients, cpu, dry};
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};
use std::collections::HashMap;

/// Temporaries of a block's size that the portable update makes.
const BLOCK_COPIES: usize = 6;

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

#[derive(Clone, Copy, Debug)]
enum Rule {
    Sgd { momentum: f64 },
    Adam { betas: [f64; 2], epsilon: f64, weight_decay: f64 },
}

#[derive(Debug, Default)]
struct State {
    steps: i32,
    /// Flat: none, the velocity, or Adam's two moments.
    moments: Vec<Tensor<1>>,
}

/// One step's arithmetic, with the bias corrections folded in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Update {
    Sgd { rate: f64, momentum: f64 },
    Adam { rate: f64, betas: [f64; 2], epsilon: f64, shrink: f64 },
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

    /// Sets Adam's decay rates. SGD has none.
    pub fn with_betas(mut self, first: f64, second: f64) -> Self {
        if let Rule::Adam { betas, .. } = &mut self.rule {
            *betas = [first, second];
        }
        self
    }

    /// Sets Adam's epsilon. SGD has none.
    pub fn with_epsilon(mut self, value: f64) -> Self {
        if let Rule::Adam { epsilon, .. } = &mut self.rule {
            *epsilon = value;
        }
        self
    }

    /// Updates every weight that has a gradient, from [`backward`](crate::backward) or from Burn's
    /// `GradientsParams`.
    pub fn step<M: Module>(&mut self, rate: f64, module: M, gradients: impl Into<Gradients>) -> M {
        let gradients = gradients.into();
        module.map(&mut Step { optimizer: self, rate, gradients, updated: HashMap::new() })
    }

    /// The state and scratch for weights with these numbers of elements.
    pub fn footprint(&self, weights: &[usize], device: &Device) -> Footprint {
        let dtype = DType::from(device.settings().float_dtype);
        let elements: usize = weights.iter().sum();
        let largest = weights.iter().copied().max().unwrap_or(0);
        let block = if cpu::is_tuned(device, dtype) { 0 } else { block_len(device).min(largest) };
        Footprint {
            kept: (self.rule.moments() * elements * dtype.size()) as u64,
            forward: 0,
            backward: (BLOCK_COPIES * block * dtype.size()) as u64,
        }
    }
}

/// A round number, since a GPU slices without copying only at aligned offsets.
fn block_len(device: &Device) -> usize {
    (default_workspace(device) / (BLOCK_COPIES * size_of::<f32>())).next_multiple_of(1 << 10)
}

impl Rule {
    fn moments(self) -> usize {
        match self {
            Self::Sgd { momentum } => usize::from(momentum != 0.0),
            Self::Adam { .. } => 2,
        }
    }

    fn at(self, steps: i32, rate: f64) -> Update {
        match self {
            Self::Sgd { momentum } => Update::Sgd { rate, momentum },
            Self::Adam { betas, epsilon, weight_decay } => {
                let [first, second] = betas.map(|beta| 1.0 - beta.powi(steps));
                Update::Adam {
                    rate: rate * second.sqrt() / first,
                    betas,
                    epsilon: epsilon * second.sqrt(),
                    shrink: 1.0 - rate * weight_decay,
                }
            }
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
        let mut whole = self.gradients.whole.remove::<D>(id).map(|whole| whole.reshape([-1]));
        let deferred = self.gradients.deferred.remove(&id);
        if whole.is_none() && deferred.is_none() {
            return param;
        }
        param.map(|weight| {
            let (dims, strategy) = (weight.dims(), weight.gradient_checkpointing_strategy());
            let weight: Tensor<1> = dry::inner(weight).reshape([-1]);
            let rule = self.optimizer.rule;
            let state = self.optimizer.states.entry(id).or_default();
            state.steps = state.steps.saturating_add(1);
            state.moments.resize_with(rule.moments(), || cpu::zeros_like(&weight));
            let update = rule.at(state.steps, self.rate);

            let mut tensors = vec![weight];
            tensors.append(&mut state.moments);
            let mut offset = 0;
            for mut block in deferred.iter().flat_map(|factors| factors.blocks()) {
                let [len] = block.dims();
                if let Some(whole) = &whole {
                    block = block + whole.clone().narrow(0, offset, len);
                }
                tensors = update.apply(tensors, offset, block);
                offset += len;
            }
            if let Some(whole) = whole.take().filter(|_| deferred.is_none()) {
                tensors = update.apply(tensors, 0, whole);
            }
            state.moments = tensors.split_off(1);

            let mut weight = tensors.remove(0).reshape(dims);
            if let Some(strategy) = strategy {
                weight = dry::autodiff(weight)
                    .with_gradient_checkpointing_strategy(strategy)
                    .require_grad();
            }
            self.updated.insert(id, weight.clone().into_dispatch());
            weight
        })
    }
}

impl Update {
    /// Updates the weight and its moments, in that order in `tensors`, from `offset` on.
    fn apply(
        self,
        mut tensors: Vec<Tensor<1>>,
        offset: usize,
        gradient: Tensor<1>,
    ) -> Vec<Tensor<1>> {
        if cpu::takes(&gradient) {
            return cpu::update::apply(self, tensors, offset, gradient);
        }
        let ([len], block) = (gradient.dims(), block_len(&gradient.device()));
        if len <= block && tensors[0].dims() == [len] {
            return self.of_block(tensors, gradient);
        }
        let handles = std::iter::repeat_n(gradient, len.div_ceil(block));
        for (start, gradient) in (0..len).step_by(block).zip(handles) {
            let size = block.min(len - start);
            let range = offset + start..offset + start + size;
            // On a backend that slices without copying, a view would keep its base from being written in place.
            let copy = |whole: &Tensor<1>| whole.clone().slice(range.clone()).mul_scalar(1.0);
            let parts = tensors.iter().map(copy).collect();
            let parts = self.of_block(parts, gradient.narrow(0, start, size));
            let assign = |(whole, part): (Tensor<1>, _)| whole.slice_assign(range.clone(), part);
            tensors = tensors.into_iter().zip(parts).map(assign).collect();
        }
        tensors
    }

    fn of_block(self, mut tensors: Vec<Tensor<1>>, gradient: Tensor<1>) -> Vec<Tensor<1>> {
        let weight = tensors.remove(0);
        match (self, tensors.pop(), tensors.pop()) {
            (Self::Adam { rate, betas: [b1, b2], epsilon, shrink }, Some(second), Some(first)) => {
                let first = first * b1 + gradient.clone() * (1.0 - b1);
                let second = second * b2 + gradient.square() * (1.0 - b2);
                let change = first.clone() * rate / (second.clone().sqrt() + epsilon);
                vec![weight * shrink - change, first, second]
            }
            (Self::Sgd { rate, momentum }, Some(velocity), _) => {
                let velocity = velocity * momentum + gradient;
                vec![weight - velocity.clone() * rate, velocity]
            }
            (Self::Sgd { rate, .. } | Self::Adam { rate, .. }, ..) => {
                vec![weight - gradient * rate]
            }
        }
    }
}
