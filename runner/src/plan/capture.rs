//! Runs a job's real training loop on a capture device, which allocates nothing.

use burn::tensor::{Device, FloatDType};
use burn_ir::{CustomOpIr, OperationIr, ScalarIr};
use burn_meter::Meter;
use burn_meter::internal::{Mark, Options, Pass, swap_sink};
use burn_repro_model::{Job, Session};
use burn_repro_scenarios::Scenario;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

const MARK: &str = "mark";

/// Every op of the forward passes, the backward passes and the optimizer, with the marks between them.
pub struct Recording {
    pub ops: Vec<OperationIr>,
    marks: Vec<Mark>,
}

impl Recording {
    /// `gpu_buffer` is the largest buffer of the GPU to stand in for, or `None` for the CPU.
    pub fn of(scenario: &Scenario, job: &Job, gpu_buffer: Option<u64>) -> Result<Self, String> {
        let (device, dtype) =
            (Device::capture(), FloatDType::from(scenario.model.precision(&job.settings)));
        let ((sender, marks), mut count, marked) = (mpsc::channel(), 0, device.clone());
        let sink = move |mark| {
            drop(burn_lean::dry::record(
                &marked,
                MARK,
                vec![ScalarIr::UInt(count)],
                Vec::new(),
                &[0],
            ));
            count += u64::from(sender.send(mark).is_ok());
        };
        let record = || {
            device.capture_scope(|scope| {
                device.clone().configure(dtype).expect("a new device can be configured");
                let meter = Meter::with_options(
                    &device,
                    Options { pass: Pass::Time, listener: Some(|_| {}), ..Default::default() },
                );
                burn_lean::dry::GPU_BUFFER.set(gpu_buffer);
                swap_sink(Some(Box::new(sink)));
                scenario.model.train(&Session::new(job, device.clone(), &meter, None));
                scope.complete([], [])
            })
        };
        let captured = quietly(record);
        swap_sink(None);
        let captured = captured?.map_err(|error| error.to_string())?;
        Ok(Self { ops: captured.graph.operations, marks: marks.try_iter().collect() })
    }

    pub fn mark(&self, op: &OperationIr) -> Option<&Mark> {
        match op {
            OperationIr::Custom(CustomOpIr { id, scalars, .. }) if id == MARK => {
                match scalars[..] {
                    [ScalarIr::UInt(index)] => self.marks.get(index as usize),
                    _ => None,
                }
            }
            _ => None,
        }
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
