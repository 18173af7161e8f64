//! Runs a job's real training loop on a capture device, which allocates nothing.

use burn::tensor::FloatDType;
use burn_ir::{CustomOpIr, OperationIr, ScalarIr};
use burn_lean::capture::{KERNEL, Needs, Recorder, record};
use burn_meter::Meter;
use burn_meter::events::{Options, Pass};
use burn_meter::ledger::{Mark, listen};
use burn_repro_model::{Job, Model, Session};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

const MARK: &str = "mark";

/// Every op of the forward passes, the backward passes and the optimizer, with the marks between them.
pub struct Recording {
    pub ops: Vec<OperationIr>,
    marks: Vec<Mark>,
    kernels: Vec<Needs>,
}

impl Recording {
    /// `gpu_buffer` is the largest buffer of the GPU to stand in for, or `None` for the CPU.
    pub fn of(model: &dyn Model, job: &Job, gpu_buffer: Option<u64>) -> Result<Self, String> {
        let (recorder, dtype) =
            (Recorder::new(gpu_buffer), FloatDType::from(model.precision(&job.settings)));
        let device = recorder.device().clone();
        let ((sender, marks), mut count, marked) = (mpsc::channel(), 0, device.clone());
        let sink = move |mark| {
            record(&marked, MARK, Some(count), Vec::new(), &[]);
            count += u64::from(sender.send(mark).is_ok());
        };
        let train = || {
            device.capture_scope(|scope| {
                device.clone().configure(dtype).expect("a new device can be configured");
                let options =
                    Options { pass: Pass::Time, listener: Some(|_| {}), ..Default::default() };
                let (meter, _listening) = (Meter::with_options(&device, options), listen(sink));
                model.train(&Session::new(job, device.clone(), &meter, None));
                scope.complete([], [])
            })
        };
        let captured = quietly(train)?.map_err(|error| error.to_string())?;
        Ok(Self {
            ops: captured.graph.operations,
            marks: marks.try_iter().collect(),
            kernels: recorder.kernels(),
        })
    }

    pub fn mark(&self, op: &OperationIr) -> Option<&Mark> {
        self.marks.get(place_of(op, MARK)?)
    }

    /// What a kernel of `burn-lean` needs.
    pub fn kernel(&self, op: &OperationIr) -> Option<&Needs> {
        self.kernels.get(place_of(op, KERNEL)?)
    }
}

fn place_of(op: &OperationIr, kind: &str) -> Option<usize> {
    let OperationIr::Custom(CustomOpIr { id, scalars, .. }) = op else { return None };
    match scalars[..] {
        [ScalarIr::UInt(place)] if id == kind => Some(place as usize),
        _ => None,
    }
}

/// Turns a panic into its message, without printing it.
pub fn quietly<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    std::panic::set_hook(hook);
    outcome.map_err(|panic| {
        let literal = panic.downcast_ref::<&str>().map(|text| (*text).to_owned());
        literal.or_else(|| panic.downcast_ref::<String>().cloned()).unwrap_or_default()
    })
}
