//! Meters a `Learner` of burn-train. `examples/learner.rs` is a whole training.
//!
//! Wrap the model in [`Metered`], and register [`Metered::peak_memory`] as a numeric training metric.

use crate::{Meter, Phase};
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor};
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::tensor::{Device, TensorReadError};
use burn::train::metric::state::{FormatOptions, NumericMetricState};
use burn::train::metric::{
    Metric, MetricAttributes, MetricMetadata, MetricName, Numeric, NumericAttributes, NumericEntry,
    SerializedEntry,
};
use burn::train::{InferenceStep, TrainOutput, TrainStep};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// A model whose training steps on one device are measured. Its weights are saved and loaded as the
/// model's own are. Validation counts as between steps.
#[derive(Clone)]
pub struct Metered<M> {
    model: M,
    shared: Arc<Shared>,
}

struct Shared {
    meter: Arc<Meter>,
    /// With accumulated gradients, not every step ends in the optimizer.
    is_in_step: AtomicBool,
    latest_peak: Arc<AtomicU64>,
}

impl Shared {
    fn end_step(&self) {
        if self.is_in_step.swap(false, Relaxed) {
            self.latest_peak.store(self.meter.step_peak(), Relaxed);
            self.meter.end_step();
        }
    }

    fn optimize<T>(&self, update: impl FnOnce() -> T) -> T {
        let updated = self.meter.phase(Phase::Optimizer, update);
        self.end_step();
        updated
    }
}

impl<M: Module> Metered<M> {
    /// Give it a [`Meter`], or an `Arc` of one to ask the meter afterwards.
    pub fn new(meter: impl Into<Arc<Meter>>, model: M) -> Self {
        let (meter, (is_in_step, latest_peak)) = (meter.into(), Default::default());
        Self {
            model: meter.model(model),
            shared: Arc::new(Shared { meter, is_in_step, latest_peak }),
        }
    }

    /// The metric for the dashboard.
    pub fn peak_memory(&self) -> PeakMemory {
        PeakMemory { latest: self.shared.latest_peak.clone(), state: NumericMetricState::default() }
    }

    /// The model itself.
    pub fn into_inner(self) -> M {
        self.model
    }

    fn with(self, change: impl FnOnce(M) -> M) -> Self {
        Self { model: change(self.model), shared: self.shared }
    }
}

impl<M: Module + TrainStep> TrainStep for Metered<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, item: M::Input) -> TrainOutput<M::Output> {
        let Shared { meter, is_in_step, latest_peak } = &*self.shared;
        self.shared.end_step();
        is_in_step.store(true, Relaxed);
        meter.begin_step();
        let output = meter.phase(Phase::Passes, || self.model.step(item));
        latest_peak.fetch_max(meter.step_peak(), Relaxed);
        output
    }

    fn optimize(
        self,
        optimizer: &mut ModuleOptimizer,
        rate: ModuleLearningRate,
        gradients: GradientsParams,
    ) -> Self {
        let shared = self.shared.clone();
        self.with(|model| shared.optimize(|| model.optimize(optimizer, rate, gradients)))
    }

    fn optimize_multi(
        self,
        optimizer: &mut ModuleOptimizer,
        rate: ModuleLearningRate,
        gradients: MultiGradientsParams,
    ) -> Self {
        let shared = self.shared.clone();
        self.with(|model| shared.optimize(|| model.optimize_multi(optimizer, rate, gradients)))
    }
}

impl<M: InferenceStep> InferenceStep for Metered<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, item: M::Input) -> M::Output {
        self.model.step(item)
    }
}

impl<M: Module> Module for Metered<M> {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.model.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.with(|model| model.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.with(|model| model.to_device(device))
    }

    fn train(self) -> Self {
        self.with(M::train)
    }

    fn valid(&self) -> Self {
        Self { model: self.model.valid(), shared: self.shared.clone() }
    }

    fn materialize(self) -> Self {
        self.with(M::materialize)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.model.visit(visitor);
    }

    fn map<T: ModuleMapper>(self, mapper: &mut T) -> Self {
        self.with(|model| model.map(mapper))
    }
}

impl<M: fmt::Debug> fmt::Debug for Metered<M> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.model.fmt(f)
    }
}

impl<M: fmt::Display> fmt::Display for Metered<M> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.model.fmt(f)
    }
}

/// The latest training step's peak, in MiB.
#[derive(Clone)]
pub struct PeakMemory {
    latest: Arc<AtomicU64>,
    state: NumericMetricState,
}

impl PeakMemory {
    fn format(&self) -> FormatOptions {
        FormatOptions::new(self.name()).unit("MiB").precision(1)
    }
}

impl Metric for PeakMemory {
    type Input = ();

    fn name(&self) -> MetricName {
        Arc::new("Peak Memory".to_owned())
    }

    fn attributes(&self) -> MetricAttributes {
        NumericAttributes { unit: Some("MiB".to_owned()), higher_is_better: false }.into()
    }

    fn update(&mut self, _: &(), _: &MetricMetadata) -> Result<SerializedEntry, TensorReadError> {
        self.state.update(self.latest.load(Relaxed) as f64 / f64::from(1 << 20), 1);
        Ok(self.state.compute_update(self.format()))
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        Ok(self.state.compute_final(self.format()))
    }

    fn clear(&mut self) {
        self.state.reset();
    }
}

impl Numeric for PeakMemory {
    fn value(&self) -> Option<NumericEntry> {
        Some(self.state.current_value())
    }

    fn running_value(&self) -> Option<NumericEntry> {
        Some(self.state.running_value())
    }

    fn final_value(&self) -> NumericEntry {
        self.state.final_value()
    }
}
