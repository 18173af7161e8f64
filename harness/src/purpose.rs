//! What a loop is run for, and what each purpose adds to it.

use crate::dry::{self, Recording};
use crate::exchange::Exchange;
use crate::optimizer::{Optimizer, Rule};
use crate::verifying::Verifying;
use burn::module::Module;
use burn::tensor::{Device, Int, Tensor};

pub(crate) enum Purpose<'a> {
    Measure,
    Verify(Verifying<'a>),
    Predict(Recording),
}

impl<'a> Purpose<'a> {
    pub fn new(device: &Device, exchange: Option<&'a dyn Exchange>) -> Self {
        match (exchange, Recording::on(device)) {
            (Some(exchange), _) => Self::Verify(Verifying::new(exchange)),
            (None, Some(recording)) => Self::Predict(recording),
            (None, None) => Self::Measure,
        }
    }

    pub fn verifying(&self) -> Option<&Verifying<'a>> {
        if let Self::Verify(verifying) = self { Some(verifying) } else { None }
    }

    pub fn recording(&self) -> Option<&Recording> {
        if let Self::Predict(recording) = self { Some(recording) } else { None }
    }

    /// Whether tensors have values that can be seeded and read.
    pub fn has_values(&self) -> bool {
        self.recording().is_none()
    }

    pub fn model<M: Module>(&self, model: M) -> M {
        match self {
            Self::Measure => model,
            Self::Verify(verifying) => verifying.share_weights(model),
            Self::Predict(recording) => recording.adopt(model),
        }
    }

    pub fn input<const D: usize>(&self, name: &str, drawn: Tensor<D>) -> Tensor<D> {
        let Self::Verify(verifying) = self else { return drawn };
        verifying.share_input("input", name, drawn)
    }

    pub fn labels<const D: usize>(&self, name: &str, drawn: Tensor<D, Int>) -> Tensor<D, Int> {
        let Self::Verify(verifying) = self else { return drawn };
        verifying.share_input("labels", name, drawn.float()).int()
    }

    pub fn stock_optimizer(&self, rule: Rule) -> Optimizer {
        Optimizer::stock(rule, !self.has_values())
    }

    /// A backward pass may run the model's layers again, and so will the next step.
    pub fn backward<T>(&self, model: &impl Module, pass: impl FnOnce() -> T) -> T {
        let settle = || self.recording().into_iter().for_each(|_| dry::settle_statistics(model));
        settle();
        let gradients = pass();
        settle();
        self.recording().inspect(|recording| recording.free_unreferenced_graphs());
        gradients
    }
}
