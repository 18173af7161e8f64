//! Runs a job's real training loop on a capture device, which allocates nothing.

use crate::Error;
use burn::tensor::FloatDType;
use burn_ir::{CustomOpIr, OperationIr, ScalarIr};
use burn_meter::Meter;
use burn_meter::events::{Options, Pass};
use burn_meter::ledger::{Mark, listen};
use burn_repro_model::{Job, Model, Session};
use burn_repro_recorder::{KERNEL, Needs, Recorder, clock};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

/// Every op of the forward passes, the backward passes and the optimizer, with the marks between them.
pub struct Recording {
    pub ops: Vec<OperationIr>,
    /// Each with the clock of tensor ids at its moment. As an op, a mark would take many times the memory.
    marks: Vec<(u64, Mark)>,
    kernels: Vec<Needs>,
}

#[derive(Clone, Copy)]
pub enum Item<'a> {
    Mark(&'a Mark),
    Op(&'a OperationIr),
}

impl<'a> Item<'a> {
    pub fn op(&self) -> Option<&'a OperationIr> {
        if let Self::Op(op) = self { Some(op) } else { None }
    }
}

impl Recording {
    /// `gpu_buffer` is the largest buffer of the GPU to stand in for, or `None` for the CPU.
    pub fn of(model: &dyn Model, job: &Job, gpu_buffer: Option<u64>) -> Result<Self, Error> {
        let (recorder, dtype) =
            (Recorder::new(gpu_buffer), FloatDType::from(model.precision(&job.settings)));
        let device = recorder.device().clone();
        let ((sender, marks), marked) = (mpsc::channel(), device.clone());
        let sink = move |mark| drop(sender.send((clock(&marked), mark)));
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
        let captured = quietly(train)?.map_err(|error| Error::NotCaptured(error.to_string()))?;
        Ok(Self {
            ops: captured.graph.operations,
            marks: marks.try_iter().collect(),
            kernels: recorder.kernels(),
        })
    }

    pub fn item_count(&self) -> usize {
        self.ops.len() + self.marks.len()
    }

    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        let (mut ops, mut marks) = (self.ops.iter().peekable(), self.marks.iter().peekable());
        std::iter::from_fn(move || {
            let next_id = ops
                .peek()
                .map_or(u64::MAX, |op| op.outputs().next().map_or(0, |out| out.id.value()));
            let mark = marks.next_if(|(clock, _)| *clock < next_id);
            mark.map(|(_, mark)| Item::Mark(mark)).or_else(|| ops.next().map(Item::Op))
        })
    }

    /// What a kernel of `burn-lean` needs.
    pub fn kernel(&self, op: &OperationIr) -> Option<&Needs> {
        let (KERNEL, [place, ..]) = custom(op)? else { return None };
        self.kernels.get(place as usize)
    }
}

/// The id and the scalars of an op that is not Burn's own.
pub fn custom(op: &OperationIr) -> Option<(&str, [u64; 3])> {
    let OperationIr::Custom(CustomOpIr { id, scalars, .. }) = op else { return None };
    let scalar = |at| if let Some(ScalarIr::UInt(value)) = scalars.get(at) { *value } else { 0 };
    Some((id, std::array::from_fn(scalar)))
}

/// Turns a panic into its message, without printing it.
fn quietly<T>(work: impl FnOnce() -> T) -> Result<T, Error> {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    std::panic::set_hook(hook);
    outcome.map_err(|panic| {
        let literal = panic.downcast_ref::<&str>().map(|text| (*text).to_owned());
        Error::NotCaptured(
            literal.or_else(|| panic.downcast_ref::<String>().cloned()).unwrap_or_default(),
        )
    })
}
