//! Measures phases and steps.

use crate::compiles::Compiles;
use crate::counters::exported;
use crate::environment::describe;
use crate::event::{Event, Pass, Reading};
use crate::failure::Failure;
use crate::gauge::{Gauge, Unprobed, allocator::limit_heap, heap};
use crate::lines::sampler;
use crate::options::Options;
use crate::output::{Output, Tracer};
use crate::own::{Identity, Shared, Stored, crash};
use crate::trace::{self, Mark};
use crate::{Phase, Record, ResultsError};
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};
use cpu_time::ProcessTime;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub(crate) const NO_ALLOCATOR: &str = "memory on the CPU is not measured without `#[global_allocator] static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;`";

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
    tracer: Option<Arc<Tracer>>,
    step: AtomicU32,
    in_phase: AtomicBool,
    /// The highest of the latest step's phases.
    step_peak: AtomicU64,
    compiles: Compiles,
}

impl Options {
    pub(crate) fn for_own_loop(device: &Device) -> Self {
        let pass = if is_cpu(device) { Pass::Both } else { Pass::Memory };
        Self { pass, is_traced: true, ..Default::default() }
    }
}

pub(crate) fn is_cpu(device: &Device) -> bool {
    device.clone().inner() == Device::flex()
}

impl Meter {
    /// Measures memory, by kind, by [`layer`](crate::layer) and by source line, and on the CPU time too.
    pub fn new(device: &Device) -> Self {
        Self::with_options(device, Options::for_own_loop(device))
    }

    /// Measures time, with no memory probe in the way.
    pub fn times_only(device: &Device) -> Self {
        Self::with_options(device, Options { pass: Pass::Time, ..Default::default() })
    }

    #[doc(hidden)]
    pub fn with_options(device: &Device, options: Options) -> Self {
        Self::start(
            device,
            options,
            &Identity { variant: "stock".to_owned(), ..Default::default() },
        )
    }

    pub(crate) fn start(device: &Device, options: Options, identity: &Identity) -> Self {
        let output = options
            .listener
            .map_or_else(|| Output::Own(Arc::new(Shared::default())), Output::Listener);
        output.own().inspect(|run| run.start(identity));
        let platform = describe(device);
        let on_gpu = platform.backend != "flex";
        let compiles = Compiles::new(on_gpu);
        // The probe would distort times as short as a layer's.
        let times_layers = options.pass == Pass::Time || options.pass == Pass::Both && !on_gpu;
        output.emit(Event::Started(platform));
        let gauge = gauge_for(device, &options);
        options.heap_limit.into_iter().for_each(limit_heap);
        let tracer = options.is_traced.then(|| {
            let since = times_layers.then(|| Mutex::new(Instant::now()));
            Arc::new(Tracer {
                device: device.clone(),
                gauge: gauge.clone(),
                output: output.clone(),
                since,
            })
        });
        if let Some(tracer) = tracer.clone() {
            trace::set_sink(Some(Box::new(move |mark| tracer.mark(mark))));
            trace::ordering::switch(options.is_ordered);
            trace::branches::switch(output.own().is_some() && times_layers);
        }
        if output.own().is_some() && options.is_traced && !on_gpu {
            sampler::switch(heap::is_installed());
            if !heap::is_installed() {
                eprintln!("burn-meter: warning: {NO_ALLOCATOR}");
                output.emit(Event::Warning { text: NO_ALLOCATOR.to_owned() });
            }
        }
        let (step, in_phase, step_peak) = Default::default();
        Self {
            device: device.clone(),
            gauge,
            options,
            output,
            tracer,
            step,
            in_phase,
            step_peak,
            compiles,
        }
    }

    /// From now on the run is stored in `folder`, however it ends.
    pub(crate) fn keep_in(&self, folder: &Path) -> Result<(), ResultsError> {
        self.with_run(|run| run.keep_in(folder)).unwrap_or(Ok(()))
    }

    pub(crate) fn watch_for_crashes(&self) {
        self.output.own().inspect(|run| crash::watch(Arc::clone(run), self.gauge.clone()));
    }

    fn with_run<T: Clone>(&self, work: impl FnOnce(&mut Stored) -> T) -> Option<T> {
        exported(|| self.output.own()?.with(work))
    }

    fn mark(&self, mark: Mark) {
        match &self.tracer {
            Some(tracer) => tracer.mark(mark),
            None => trace::mark(|| mark),
        }
    }

    /// Initialises a model's weights now, in the set-up phase, and counts them. Burn would leave
    /// that to the first forward pass.
    pub fn model<M: Module>(&self, model: M) -> M {
        self.phase(Phase::Setup, || {
            let mut counter = WeightCounter::default();
            model.visit(&mut counter);
            self.output.emit(Event::Params {
                count: counter.tensors.iter().map(|(_, count)| count).sum(),
            });
            self.mark(Mark::Weights { tensors: counter.tensors, bytes: counter.bytes });
        });
        model
    }

    /// Runs one training step. Its time is the sum of its phases.
    pub fn step<T>(&self, work: impl FnOnce() -> T) -> T {
        self.begin_step();
        let output = work();
        self.end_step();
        output
    }

    pub(crate) fn begin_step(&self) {
        let step = self.step.fetch_add(1, Relaxed) + 1;
        self.step_peak.store(0, Relaxed);
        if self.output.own().is_some() {
            self.mark(Mark::StepStart { step });
            self.output.emit(Event::StepStarted { step });
        }
    }

    pub(crate) fn end_step(&self) {
        self.compiles.end_step();
        trace::branches::restart();
        self.mark(Mark::StepEnd);
        self.output.emit(Event::StepEnded { step: self.step.load(Relaxed) });
    }

    #[cfg(feature = "train")]
    pub(crate) fn step_peak(&self) -> u64 {
        self.step_peak.load(Relaxed)
    }

    /// Runs and measures one phase, up to the moment when the device has finished it.
    /// A phase inside another counts toward the outer one.
    pub fn phase<T>(&self, phase: Phase, work: impl FnOnce() -> T) -> T {
        /// Also after a panic that the program catches.
        struct Leave<'a>(&'a AtomicBool);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.store(false, Relaxed);
            }
        }
        if self.in_phase.swap(true, Relaxed) {
            return work();
        }
        let (step, _leave) = (self.step.load(Relaxed), Leave(&self.in_phase));
        self.output.sync(&self.device);
        if self.output.own().is_some() {
            self.mark(Mark::Outside);
        }
        self.measure_cache(phase);
        self.output.emit(Event::PhaseStarted { step, phase });
        self.gauge.open();
        self.mark(Mark::PhaseStart { step, phase });
        let cpu_before = ProcessTime::try_now();
        let ((output, time), compiles) = self.compiles.during(|| {
            let (started, sampling, output) = (Instant::now(), sampler::time_spent(), work());
            self.output.sync(&self.device);
            (output, started.elapsed().saturating_sub(sampler::time_spent() - sampling))
        });
        let time_ms = (self.options.pass != Pass::Memory).then_some(time.as_secs_f64() * 1e3);
        let cpu_time =
            cpu_before.and_then(|before| before.try_elapsed()).ok().filter(|_| time_ms.is_some());
        let cpu_ms = cpu_time.map(|time| time.as_secs_f64() * 1e3);
        self.mark(Mark::PhaseEnd);
        let reading = Reading { compiles, cpu_ms, ..self.gauge.close() };
        self.step_peak.fetch_max(reading.peak_bytes.unwrap_or(0), Relaxed);
        self.output.emit(Event::PhaseEnded { time_ms, reading });
        self.measure_cache(phase);
        for text in self.gauge.take_warnings() {
            self.output.emit(Event::Warning { text });
        }
        // Reading the gauge has allocated, and that is not the loop's.
        if self.output.own().is_some() && is_cpu(&self.device) {
            self.gauge.open();
        }
        output
    }

    /// Only a cleanup shows which pages are empty, so `explain` makes one on each side of the teardown.
    fn measure_cache(&self, phase: Phase) {
        if phase == Phase::Teardown
            && self.options.is_traced
            && self.output.own().is_none()
            && let Some(held) = self.gauge.release_cache()
        {
            self.output.emit(Event::CacheReleased(held));
        }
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
        self.with_run(|run| named(run.record(), scenario)).unwrap_or_default()
    }

    /// Appends [`Meter::record`] to the CSV files in `folder`.
    pub fn save(&self, folder: impl AsRef<Path>, scenario: &str) -> Result<(), ResultsError> {
        let folder = folder.as_ref();
        let save = |run: &mut Stored| {
            let record = named(run.record(), scenario);
            run.save(folder, &record)
        };
        self.with_run(save).unwrap_or(Ok(()))
    }

    /// The peak so far by kind, any growth, and the source lines behind both. The text is for people, and
    /// its wording may change.
    pub fn summary(&self) -> String {
        self.with_run(Stored::summary).unwrap_or_default()
    }

    /// Stores the run in the folder of [`Builder::results`](crate::Builder::results). Dropping the
    /// meter does the same, but can only print an error.
    pub fn finish(self) -> Result<(), ResultsError> {
        self.store()
    }

    fn store(&self) -> Result<(), ResultsError> {
        self.with_run(|run| run.finish(std::thread::panicking(), &self.gauge)).unwrap_or(Ok(()))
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

fn named(mut record: Record, scenario: &str) -> Record {
    scenario.clone_into(&mut record.run.scenario);
    record
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.options.is_traced {
            trace::set_sink(None);
            trace::ordering::switch(false);
            trace::branches::switch(false);
        }
        if let Err(error) = self.store() {
            eprintln!("burn-meter: the run could not be stored: {error}");
        }
        if let Some(run) = self.output.own() {
            crash::forget(run);
            run.end();
            if self.options.is_traced {
                sampler::switch(false);
            }
            self.options.heap_limit.inspect(|_| limit_heap(u64::MAX));
        }
    }
}

/// The trainable tensors by path, and the bytes of all. Visiting a parameter initialises it.
#[derive(Default)]
struct WeightCounter {
    path: Vec<String>,
    tensors: Vec<(String, u64)>,
    bytes: u64,
}

impl ModuleVisitor for WeightCounter {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let elements = param.shape().num_elements() as u64;
        self.bytes += match param.dtype() {
            burn::tensor::DType::QFloat(scheme) => {
                burn_repro_recorder::quantized_bytes(&param.dims(), &scheme, &param.device())
            }
            dtype => elements * dtype.size() as u64,
        };
        let is_frozen = param.is_autodiff() && !param.is_require_grad();
        if !is_frozen && !self.path.last().is_some_and(|name| name.starts_with("running_")) {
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
        return Arc::new(gpu.gauge(options));
    }
    Arc::new(heap::HeapGauge::start())
}
