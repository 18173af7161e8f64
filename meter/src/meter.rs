//! Measures phases and steps.

use crate::environment::{blank_run, describe};
use crate::event::{Event, Failure, Pass};
use crate::fold::Fold;
use crate::gauge::{Gauge, Unprobed, heap::HeapGauge};
use crate::{Phase, Record, ResultsError, Status};
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};
use std::cell::{Cell, RefCell};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

/// How a worker process measures.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub pass: Pass,
    /// On a GPU, the most bytes that may be in use.
    pub device_limit: Option<u64>,
    /// Takes the events, in place of the meter's own record.
    pub listener: Option<fn(&Event)>,
}

/// Measures a training loop on one device. The [crate's page](crate) has an example.
///
/// The counters are process-wide: use one meter at a time, and create it before the model.
/// On a GPU the memory probe slows every launch, so [`Meter::new`] leaves the times unknown
/// there; [`Meter::times_only`] takes them in a second run.
pub struct Meter {
    device: Device,
    gauge: Arc<dyn Gauge>,
    is_timed: bool,
    listener: Option<fn(&Event)>,
    fold: RefCell<Fold>,
    step: Cell<u32>,
    in_phase: Cell<bool>,
}

impl Meter {
    /// Measures memory, and on the CPU time too.
    pub fn new(device: &Device) -> Self {
        let on_cpu = *device == Device::flex() || *device == Device::flex().autodiff();
        let pass = if on_cpu { Pass::Both } else { Pass::Memory };
        Self::with_options(device, Options { pass, ..Default::default() })
    }

    /// Measures time, with no memory probe in the way.
    pub fn times_only(device: &Device) -> Self {
        Self::with_options(device, Options { pass: Pass::Time, ..Default::default() })
    }

    #[doc(hidden)]
    pub fn with_options(device: &Device, options: Options) -> Self {
        let (platform, fold) = (describe(device), Fold::new(blank_run()));
        let meter = Self {
            device: device.clone(),
            gauge: gauge_for(device, &options),
            is_timed: options.pass != Pass::Memory,
            listener: options.listener,
            fold: RefCell::new(fold),
            step: Cell::new(0),
            in_phase: Cell::new(false),
        };
        meter.emit(Event::Started(platform));
        meter
    }

    /// Initialises a model's weights now, in the set-up phase, and counts them. Burn would leave
    /// that to the first forward pass.
    pub fn model<M: Module>(&self, model: M) -> M {
        #[derive(Default)]
        struct Count {
            is_statistic: bool,
            params: u64,
        }
        impl ModuleVisitor for Count {
            fn enter_module(&mut self, name: &str, _: &str) {
                self.is_statistic = name.starts_with("running_");
            }

            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                let elements = param.val().shape().num_elements() as u64;
                self.params += if self.is_statistic { 0 } else { elements };
            }
        }
        let mut count = Count::default();
        self.phase(Phase::Setup, || model.visit(&mut count));
        self.emit(Event::Params { count: count.params });
        model
    }

    /// Runs one training step. Its time is the sum of its phases.
    pub fn step<T>(&self, work: impl FnOnce() -> T) -> T {
        let step = self.step.get() + 1;
        self.step.set(step);
        let output = work();
        self.emit(Event::StepEnded { step });
        output
    }

    /// Runs and measures one phase, up to the moment when the device has finished it.
    /// A phase inside another counts toward the outer one.
    pub fn phase<T>(&self, phase: Phase, work: impl FnOnce() -> T) -> T {
        if self.in_phase.replace(true) {
            return work();
        }
        self.sync();
        self.emit(Event::PhaseStarted { step: self.step.get(), phase });
        self.gauge.open();
        let started = Instant::now();
        let output = work();
        self.sync();
        let time_ms = self.is_timed.then(|| started.elapsed().as_secs_f64() * 1e3);
        self.emit(Event::PhaseEnded { time_ms, reading: self.gauge.close() });
        self.in_phase.set(false);
        output
    }

    /// Logs the loss. A GPU reports a failed allocation only when a result is read, so this
    /// is also what marks such a run as failed.
    pub fn loss(&self, loss: &Tensor<1>) {
        match loss.clone().inner().try_into_scalar::<f64>() {
            Ok(value) => self.emit(Event::Loss { value: value.to_string() }),
            Err(error) => self.device_failed(&error),
        }
    }

    /// What has been measured so far, under the name `scenario`.
    pub fn record(&self, scenario: &str) -> Record {
        let mut record = self.fold.borrow().clone().finish();
        record.run.scenario = scenario.to_owned();
        record.run.variant = "stock".to_owned();
        record.run.steps = Some(self.step.get());
        record
    }

    /// Appends [`Meter::record`] to the CSV files in `folder`.
    pub fn save(&self, folder: impl AsRef<Path>, scenario: &str) -> Result<(), ResultsError> {
        crate::append(folder, &self.record(scenario))
    }

    #[doc(hidden)]
    pub fn gauge(&self) -> Arc<dyn Gauge> {
        self.gauge.clone()
    }

    #[doc(hidden)]
    pub fn emit(&self, event: Event) {
        match self.listener {
            Some(listener) => listener(&event),
            None => self.fold.borrow_mut().apply(&event),
        }
    }

    #[doc(hidden)]
    pub fn device_failed(&self, error: &dyn std::fmt::Display) {
        self.emit(Event::Failed(Failure::from_device(&error.to_string())));
    }

    fn sync(&self) {
        if let Err(error) = self.device.sync() {
            self.device_failed(&error);
        }
    }
}

impl Failure {
    /// Burn passes a device's errors on as text, so the text tells a lack of memory from the rest.
    pub fn from_device(message: &str) -> Self {
        const OUT_OF_MEMORY: [&str; 8] = [
            "buffer_binding_size",
            "maximum buffer size",
            "out of memory",
            "outofmemory",
            "out_of_memory",
            "can't allocate buffer",
            "buffertoobig",
            "capacity overflow",
        ];
        let lowercase = message.to_lowercase();
        let is_oom = OUT_OF_MEMORY.iter().any(|phrase| lowercase.contains(phrase));
        let is_trace = |line: &&str| line.contains("backtrace") || line.starts_with("0: ");
        let lines = message.lines().map(str::trim).take_while(|line| !is_trace(line));
        let summary = lines.filter(|line| !line.is_empty()).take(12).collect::<Vec<_>>().join(" ");
        Self::new(if is_oom { Status::Oom } else { Status::Crashed }, summary)
    }
}

#[cfg_attr(not(feature = "cubecl"), expect(unused_variables))]
fn gauge_for(device: &Device, options: &Options) -> Arc<dyn Gauge> {
    if options.pass == Pass::Time {
        return Arc::new(Unprobed);
    }
    #[cfg(feature = "cubecl")]
    if let Some(gpu) = crate::gauge::gpu::Gpu::of(device) {
        return Arc::new(gpu.gauge(options.device_limit));
    }
    Arc::new(HeapGauge::start())
}
