//! Measures phases and steps.

use crate::compiles::Compiles;
use crate::environment::{blank_run, describe};
use crate::event::{Event, Pass, Reading};
use crate::failure::Failure;
use crate::fold::{Fold, set_first_step_apart};
use crate::gauge::{Gauge, Unprobed, heap::HeapGauge, heap::limit_heap};
use crate::trace::{self, Level, Mark, mark};
use crate::{Phase, Record, ResultsError};
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};
use cpu_time::ProcessTime;
use std::cell::Cell;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// How a worker process measures.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub pass: Pass,
    /// Whether to measure at the borders of layers too.
    pub is_traced: bool,
    /// On a GPU, the size of the card to imitate.
    pub device_limit: Option<u64>,
    /// The most that the heap may hold beyond what it does at the start.
    pub heap_limit: Option<u64>,
    /// Promises that no other thread uses a GPU, which lets the tuner's launches be told apart.
    pub is_alone: bool,
    /// Takes the events, in place of the meter's own record.
    pub listener: Option<fn(&Event)>,
}

#[derive(Clone)]
enum Output {
    Listener(fn(&Event)),
    Own(Arc<Mutex<Fold>>),
}

impl Output {
    fn fold(&self) -> Option<MutexGuard<'_, Fold>> {
        let Self::Own(fold) = self else { return None };
        Some(fold.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn emit(&self, event: Event) {
        match self {
            Self::Listener(listener) => listener(&event),
            Self::Own(_) => self.fold().into_iter().for_each(|mut fold| fold.apply(&event)),
        }
    }

    fn sync(&self, device: &Device) {
        if let Err(error) = device.sync() {
            self.emit(Event::Failed(Failure::from_device(&error.to_string())));
        }
    }
}

/// Measures a training loop on one device. The [crate's page](crate) has an example.
///
/// The counters are process-wide: use one meter at a time, on the thread that trains, and create
/// it before the model. On a GPU the memory probe slows every launch, so [`Meter::new`] leaves the
/// times unknown there; [`Meter::times_only`] takes them in a second run.
pub struct Meter {
    device: Device,
    gauge: Arc<dyn Gauge>,
    options: Options,
    output: Output,
    step: Cell<u32>,
    in_phase: Cell<bool>,
    compiles: Compiles,
}

impl Meter {
    /// Measures memory, by kind and by [`layer`](crate::layer), and on the CPU time too.
    pub fn new(device: &Device) -> Self {
        let pass = if device.clone().inner() == Device::flex() { Pass::Both } else { Pass::Memory };
        Self::with_options(device, Options { pass, is_traced: true, ..Default::default() })
    }

    /// Measures time, with no memory probe in the way.
    pub fn times_only(device: &Device) -> Self {
        Self::with_options(device, Options { pass: Pass::Time, ..Default::default() })
    }

    #[doc(hidden)]
    pub fn with_options(device: &Device, options: Options) -> Self {
        let output = options.listener.map_or_else(
            || Output::Own(Arc::new(Mutex::new(Fold::new(blank_run())))),
            Output::Listener,
        );
        let platform = describe(device);
        let on_gpu = platform.backend != "flex";
        let compiles = Compiles::new(on_gpu);
        // The probe would distort times as short as a layer's.
        let times_layers = options.pass == Pass::Time || options.pass == Pass::Both && !on_gpu;
        output.emit(Event::Started(platform));
        let gauge = gauge_for(device, &options);
        options.heap_limit.into_iter().for_each(limit_heap);
        if options.is_traced {
            let (device, gauge, output, mut since) =
                (device.clone(), gauge.clone(), output.clone(), Instant::now());
            trace::set_sink(Some(Box::new(move |mark| {
                output.sync(&device);
                let time_ms = times_layers.then(|| since.elapsed().as_secs_f64() * 1e3);
                output.emit(Event::Mark { mark, level: Level { time_ms, ..gauge.lap() } });
                since = Instant::now();
            })));
        }
        Self {
            device: device.clone(),
            gauge,
            options,
            output,
            step: Cell::new(0),
            in_phase: Cell::new(false),
            compiles,
        }
    }

    /// Initialises a model's weights now, in the set-up phase, and counts them. Burn would leave
    /// that to the first forward pass.
    pub fn model<M: Module>(&self, model: M) -> M {
        self.phase(Phase::Setup, || {
            let mut census = Census::default();
            model.visit(&mut census);
            self.output
                .emit(Event::Params { count: census.tensors.iter().map(|(_, count)| count).sum() });
            mark(|| Mark::Weights { tensors: census.tensors, bytes: census.bytes });
        });
        model
    }

    /// Runs one training step. Its time is the sum of its phases.
    pub fn step<T>(&self, work: impl FnOnce() -> T) -> T {
        let step = self.step.get() + 1;
        self.step.set(step);
        let output = work();
        self.compiles.end_step();
        mark(|| Mark::StepEnd);
        self.output.emit(Event::StepEnded { step });
        output
    }

    /// Runs and measures one phase, up to the moment when the device has finished it.
    /// A phase inside another counts toward the outer one.
    pub fn phase<T>(&self, phase: Phase, work: impl FnOnce() -> T) -> T {
        if self.in_phase.replace(true) {
            return work();
        }
        let step = self.step.get();
        self.output.sync(&self.device);
        self.output.emit(Event::PhaseStarted { step, phase });
        self.gauge.open();
        mark(|| Mark::PhaseStart { step, phase });
        let cpu_before = ProcessTime::try_now();
        let ((output, time), compiles) = self.compiles.during(|| {
            let (started, output) = (Instant::now(), work());
            self.output.sync(&self.device);
            (output, started.elapsed())
        });
        let time_ms = (self.options.pass != Pass::Memory).then_some(time.as_secs_f64() * 1e3);
        let cpu_time =
            cpu_before.and_then(|before| before.try_elapsed()).ok().filter(|_| time_ms.is_some());
        let cpu_ms = cpu_time.map(|time| time.as_secs_f64() * 1e3);
        mark(|| Mark::PhaseEnd);
        let reading = Reading { compiles, cpu_ms, ..self.gauge.close() };
        self.output.emit(Event::PhaseEnded { time_ms, reading });
        for text in self.gauge.take_warnings() {
            self.output.emit(Event::Warning { text });
        }
        self.in_phase.set(false);
        output
    }

    /// Logs the loss. A GPU reports a failed allocation only when a result is read, so this
    /// is also what marks such a run as failed.
    pub fn loss(&self, loss: &Tensor<1>) {
        match loss.clone().inner().try_into_scalar::<f64>() {
            Ok(value) => self.output.emit(Event::Loss { value: value.to_string() }),
            Err(error) => self.device_failed(&error),
        }
    }

    /// What has been measured so far, under the name `scenario`.
    pub fn record(&self, scenario: &str) -> Record {
        let mut record = self.output.fold().map(|fold| fold.clone().finish()).unwrap_or_default();
        if record.run.reserved_bytes.is_some() && cfg!(feature = "autotune") {
            set_first_step_apart(&mut record);
        }
        record.run.scenario = scenario.to_owned();
        record.run.variant = "stock".to_owned();
        record.run.steps = Some(self.step.get());
        record
    }

    /// Appends [`Meter::record`] to the CSV files in `folder`.
    pub fn save(&self, folder: impl AsRef<Path>, scenario: &str) -> Result<(), ResultsError> {
        crate::append(folder, &self.record(scenario))
    }

    /// Gives any thread the figures of the current phase, without waiting for the device.
    #[doc(hidden)]
    pub fn peeker(&self) -> impl Fn() -> Reading + Send + Sync + 'static {
        let gauge = self.gauge.clone();
        move || gauge.peek()
    }

    #[doc(hidden)]
    pub fn device_failed(&self, error: &dyn std::fmt::Display) {
        self.output.emit(Event::Failed(Failure::from_device(&error.to_string())));
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.options.is_traced {
            trace::set_sink(None);
        }
    }
}

/// The trainable tensors by path, and the bytes of all. Visiting a parameter initialises it.
#[derive(Default)]
struct Census {
    path: Vec<String>,
    tensors: Vec<(String, u64)>,
    bytes: u64,
}

impl ModuleVisitor for Census {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let elements = param.shape().num_elements() as u64;
        self.bytes += elements * param.dtype().size() as u64;
        if !self.path.last().is_some_and(|name| name.starts_with("running_")) {
            self.tensors.push((self.path.join("."), elements));
        }
    }
}

#[cfg_attr(not(feature = "cubecl"), expect(unused_variables))]
fn gauge_for(device: &Device, options: &Options) -> Arc<dyn Gauge> {
    if options.pass == Pass::Time {
        return Arc::new(Unprobed);
    }
    #[cfg(feature = "cubecl")]
    if let Some(gpu) = crate::gauge::gpu::Gpu::of(device) {
        return Arc::new(gpu.gauge(options.device_limit, options.is_alone));
    }
    Arc::new(HeapGauge::start())
}
