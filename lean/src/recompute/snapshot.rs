//! A segment's module as it was in the forward pass, for running the segment again.

use crate::raw::DynTensor;
use burn::module::Module;
use burn::tensor::{Device, GradientCheckpointingStrategy, Tensor};
use burn_repro_recorder::{autodiff, inner, is_capture, map_weights};

pub(super) struct Snapshot<M> {
    module: M,
    is_captured: bool,
    strategy: Option<GradientCheckpointingStrategy>,
}

impl<M: Module> Snapshot<M> {
    pub fn of(module: &M, device: &Device) -> Self {
        let is_captured = is_capture(device);
        Self {
            module: if is_captured { module.clone() } else { module.valid() },
            is_captured,
            strategy: device.gradient_checkpointing_strategy(),
        }
    }

    /// Enters autodiff with the checkpointing that the segment's device has.
    pub fn on_its_device(&self, value: DynTensor) -> DynTensor {
        self.strategy
            .into_iter()
            .fold(autodiff(value), Tensor::with_gradient_checkpointing_strategy)
    }

    /// A copy of the module with fresh leaves. It does not share running statistics with the caller's
    /// module, so those are not updated twice.
    pub fn trainable(&self) -> M {
        let leaf = |weight: DynTensor| match weight.is_require_grad() {
            true => self.on_its_device(inner(weight)).require_grad(),
            false => weight,
        };
        match self.is_captured {
            true => map_weights(self.module.clone(), leaf),
            false if self.strategy != Some(GradientCheckpointingStrategy::Balanced) => {
                self.module.clone().train()
            }
            // `train` gives every weight the default strategy.
            false => map_weights(self.module.clone().train(), |weight| {
                weight.with_gradient_checkpointing_strategy(GradientCheckpointingStrategy::Balanced)
            }),
        }
    }
}
