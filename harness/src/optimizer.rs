//! The optimizers, with PyTorch's defaults: Burn's own for every variant but `lean`.

use crate::dry;
use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdamConfig, AdamWConfig, GradientsAccumulator, GradientsParams, ModuleOptimizer, SgdConfig,
};
use burn::tensor::Tensor;
use std::collections::HashMap;

pub const LEARNING_RATE: f64 = 1e-3;
const MOMENTUM: f64 = 0.9;
const EPSILON: f32 = 1e-8;
const WEIGHT_DECAY: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Sgd,
    Momentum,
    Adam,
    AdamW,
    /// Only `lean` has its 8-bit state. Burn and PyTorch have no such optimizer, so for them it is AdamW.
    AdamW8Bit,
}

impl Rule {
    pub const ALL: [Self; 5] =
        [Self::Sgd, Self::Momentum, Self::Adam, Self::AdamW, Self::AdamW8Bit];

    /// Its name in a scenario file, and in a PyTorch reference.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sgd => "sgd",
            Self::Momentum => "momentum",
            Self::Adam => "adam",
            Self::AdamW => "adamw",
            Self::AdamW8Bit => "adamw8bit",
        }
    }

    /// How many tensors of a weight's size its state has.
    pub(crate) fn moments(self) -> usize {
        match self {
            Self::Sgd => 0,
            Self::Momentum => 1,
            Self::Adam | Self::AdamW | Self::AdamW8Bit => 2,
        }
    }

    /// Its stock optimizer as an expression of Rust.
    pub fn rust(self) -> String {
        let config = match self {
            Self::Sgd => "SgdConfig::new()".to_owned(),
            Self::Momentum => format!(
                "SgdConfig::new().with_momentum(Some(burn::optim::momentum::MomentumConfig::new()\
                 .with_momentum({MOMENTUM:?}).with_dampening(0.0)))"
            ),
            Self::Adam => format!("AdamConfig::new().with_epsilon({EPSILON:?})"),
            Self::AdamW | Self::AdamW8Bit => format!(
                "AdamWConfig::new().with_epsilon({EPSILON:?}).with_weight_decay({WEIGHT_DECAY:?})"
            ),
        };
        format!("burn::optim::{config}.init()")
    }

    /// Its optimizer of `burn-lean` as an expression of Rust.
    pub fn lean_rust(self) -> String {
        let constructor = match self {
            Self::Sgd => "sgd(0.0)".to_owned(),
            Self::Momentum => format!("sgd({MOMENTUM:?})"),
            Self::Adam => "adam()".to_owned(),
            Self::AdamW => format!("adamw({WEIGHT_DECAY:?})"),
            Self::AdamW8Bit => format!("adamw_8bit({WEIGHT_DECAY:?})"),
        };
        format!("burn_lean::Optimizer::{constructor}")
    }

    /// Its class in `torch.optim`, and that class's keyword arguments.
    pub fn pytorch(self) -> (&'static str, Vec<(&'static str, f64)>) {
        let rate = ("lr", LEARNING_RATE);
        match self {
            Self::Sgd => ("SGD", vec![rate]),
            Self::Momentum => ("SGD", vec![rate, ("momentum", MOMENTUM)]),
            Self::Adam => ("Adam", vec![rate]),
            Self::AdamW | Self::AdamW8Bit => ("AdamW", vec![rate]),
        }
    }
}

pub enum Optimizer {
    Stock(Box<ModuleOptimizer>),
    Lean(burn_lean::Optimizer),
    /// Stock, on a capture device.
    Dry(dry::Update),
}

pub enum Gradients {
    Stock(GradientsParams),
    Lean(burn_lean::Gradients),
}

impl Optimizer {
    pub(crate) fn stock(rule: Rule, is_dry: bool) -> Self {
        fn of<O: burn::optim::Optimizer + 'static>(
            optimizer: O,
            moments: usize,
            is_dry: bool,
        ) -> Optimizer {
            match is_dry {
                true => Optimizer::Dry(dry::Update::new(optimizer, LEARNING_RATE, moments)),
                false => Optimizer::Stock(Box::new(ModuleOptimizer::from(optimizer))),
            }
        }
        let momentum = MomentumConfig::new().with_momentum(MOMENTUM).with_dampening(0.0);
        let adamw = AdamWConfig::new().with_epsilon(EPSILON).with_weight_decay(WEIGHT_DECAY as f32);
        let moments = rule.moments();
        match rule {
            Rule::Sgd => of(SgdConfig::new().build(), moments, is_dry),
            Rule::Momentum => {
                of(SgdConfig::new().with_momentum(Some(momentum)).build(), moments, is_dry)
            }
            Rule::Adam => of(AdamConfig::new().with_epsilon(EPSILON).build(), moments, is_dry),
            Rule::AdamW | Rule::AdamW8Bit => of(adamw.build(), moments, is_dry),
        }
    }

    pub(crate) fn lean(rule: Rule) -> Self {
        Self::Lean(match rule {
            Rule::Sgd => burn_lean::Optimizer::sgd(0.0),
            Rule::Momentum => burn_lean::Optimizer::sgd(MOMENTUM),
            Rule::Adam => burn_lean::Optimizer::adam(),
            Rule::AdamW => burn_lean::Optimizer::adamw(WEIGHT_DECAY),
            Rule::AdamW8Bit => burn_lean::Optimizer::adamw_8bit(WEIGHT_DECAY),
        })
    }

    pub(crate) fn step<M: Module>(&mut self, model: M, gradients: Gradients) -> M {
        match (self, gradients) {
            (Self::Stock(optimizer), gradients) => {
                let gradients = gradients.into_whole(&model);
                optimizer.step(LEARNING_RATE, model, gradients)
            }
            (Self::Dry(update), gradients) => {
                let gradients = gradients.into_whole(&model);
                update.apply(model, gradients)
            }
            (Self::Lean(optimizer), Gradients::Stock(gradients)) => {
                optimizer.step(LEARNING_RATE, model, gradients)
            }
            (Self::Lean(optimizer), Gradients::Lean(gradients)) => {
                optimizer.step(LEARNING_RATE, model, gradients)
            }
        }
    }
}

impl Gradients {
    pub(crate) fn add<M: Module>(self, other: GradientsParams, model: &M) -> Self {
        let mut total = GradientsAccumulator::new();
        total.accumulate(model, self.into_whole(model));
        total.accumulate(model, other);
        Self::Stock(total.grads())
    }

    pub(crate) fn into_whole(self, model: &impl Module) -> GradientsParams {
        match self {
            Self::Stock(gradients) => gradients,
            Self::Lean(gradients) => gradients.to_params(model),
        }
    }
}

/// Each parameter's gradient, with its rank erased.
pub(crate) fn by_id(
    gradients: &GradientsParams,
    model: &impl Module,
) -> HashMap<ParamId, Tensor<1>> {
    struct Collect<'a>(&'a GradientsParams, HashMap<ParamId, Tensor<1>>);
    impl ModuleVisitor for Collect<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let gradient = self.0.get::<D>(param.id).map(crate::weights::erase_rank);
            self.1.extend(gradient.map(|gradient| (param.id, gradient)));
        }
    }
    let mut all = Collect(gradients, HashMap::new());
    model.visit(&mut all);
    all.1
}
