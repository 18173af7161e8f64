//! Records one call of the closure.

use super::error::CaptureError;
use super::file::{Constant, Run, Weight};
use super::panics::{Panic, caught};
use super::weights::Listing;
use burn::module::Module;
use burn::tensor::{Device, Tensor, TensorData};
use burn_ir::{OperationIr, TensorId, TensorIr};
use burn_repro_recorder::{Gradients, answer_reads, id_of};
use std::borrow::Borrow;
use std::collections::HashSet;

/// How many reads may be answered with zeros to find the module of the first.
const MOST_READS: usize = 256;
/// What precedes the tensor's id in Burn's message about a read.
const READ_FAILED: &str = "captured tensor TensorId(";

/// How Burn's message starts when a tensor under autodiff is moved to its own recording device, as a batch norm does.
const MOVE_FAILED: &str = "Cannot move a tensor to a capture device with autodiff";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Passes {
    Both,
    Forward,
    WithoutAutodiff,
}

/// The loss's id and the weights, or why the closure's results cannot be used.
type Found = Result<(TensorId, Vec<Weight>), String>;

/// What the closure did, whether it returned or not.
struct Recording {
    ops: Vec<OperationIr>,
    constants: Vec<(TensorId, Constant)>,
    /// The clock of tensor ids at the start.
    start: u64,
    /// The tensors that were read.
    answered: Vec<TensorId>,
    outcome: Result<Found, Panic>,
}

impl Recording {
    fn of<M: Module>(
        build: &mut dyn FnMut(&Device) -> (M, Tensor<1>),
        passes: Passes,
        reads: &[(u64, TensorIr)],
    ) -> Result<Self, CaptureError> {
        let (device, mut result) = (Device::capture(), None);
        let captured = device.capture_scope(|scope| {
            let work = || {
                let own = if passes == Passes::WithoutAutodiff {
                    device.clone()
                } else {
                    device.clone().autodiff()
                };
                let (model, loss) = build(&own);
                describe(&model, loss, passes)
            };
            result = Some((answer_reads(&device, reads), caught(work)));
            scope.complete([], [])
        });
        let captured = captured.map_err(|cause| {
            CaptureError::Invalid(format!("Burn could not record the model: {cause}"))
        })?;
        let ((start, answered), outcome) = result.expect("the scope has run");
        let constants = captured
            .values
            .into_iter()
            .filter_map(|(id, data)| Some((id, pattern_of(&data)?)))
            .collect();
        Ok(Self { ops: captured.graph.operations, constants, start, answered, outcome })
    }

    /// The tensor whose read made the closure panic, with how far its id is past the start.
    fn failed_read(&self) -> Option<(u64, TensorIr)> {
        let (_, rest) = self.outcome.as_ref().err()?.message.split_once(READ_FAILED)?;
        let id: u64 = rest.split_once(')')?.0.parse().ok()?;
        let tensor =
            self.ops.iter().flat_map(OperationIr::outputs).find(|own| own.id.value() == id)?;
        Some((id - self.start, tensor.clone()))
    }

    /// The module whose weight was used last before the first read.
    fn module_before_read(&self) -> Option<String> {
        let (_, weights) = self.outcome.as_ref().ok()?.as_ref().ok()?;
        let is_read =
            |op: &OperationIr| op.outputs().any(|own| self.answered.first() == Some(&own.id));
        let mut inputs = self.ops[..=self.ops.iter().position(is_read)?]
            .iter()
            .rev()
            .flat_map(OperationIr::inputs);
        let path =
            &inputs.find_map(|input| weights.iter().find(|weight| weight.id == input.id))?.path;
        Some(path.rsplit_once('.').map_or(&path[..], |(module, _)| module).to_owned())
    }
}

/// Returns a run with no sizes. With `explains`, an error also names the line and the module, which is slow.
pub(super) fn record<M: Module>(
    build: &mut dyn FnMut(&Device) -> (M, Tensor<1>),
    passes: Passes,
    explains: bool,
) -> Result<Run, CaptureError> {
    let recording = Recording::of(build, passes, &[])?;
    let (loss, weights) = match &recording.outcome {
        Ok(found) => found.clone().map_err(CaptureError::Invalid)?,
        Err(panic) if !explains => return Err(CaptureError::Invalid(panic.message.clone())),
        Err(panic)
            if panic.message.starts_with(MOVE_FAILED) && passes != Passes::WithoutAutodiff =>
        {
            return record(build, Passes::WithoutAutodiff, explains);
        }
        Err(panic) if panic.message.contains(READ_FAILED) => {
            let place = panic.place();
            let module = module_of_read(build, passes, recording)
                .map(|module| format!(", after the module `{module}`"));
            return Err(CaptureError::ReadsValues(place + &module.unwrap_or_default()));
        }
        Err(panic) => {
            return Err(CaptureError::Panicked {
                place: panic.place(),
                message: explained(&panic.message),
            });
        }
    };
    let results = weights.iter().filter_map(|weight| weight.gradient).chain([loss]);
    let given = weights.iter().map(|weight| weight.id).collect();
    let ops = needed_for(recording.ops, results, &given);
    let used =
        HashSet::<_>::from_iter(ops.iter().flat_map(OperationIr::inputs).map(|input| input.id));
    let mut constants = recording.constants;
    constants.retain(|(id, _)| used.contains(id) && !given.contains(id));
    let (has_backward, has_autodiff) = (passes == Passes::Both, passes != Passes::WithoutAutodiff);
    Ok(Run { sizes: Vec::new(), ops, has_backward, has_autodiff, loss, weights, constants })
}

/// Only the finished model knows its modules' names, so the closure runs again with zeros for each read.
fn module_of_read<M: Module>(
    build: &mut dyn FnMut(&Device) -> (M, Tensor<1>),
    passes: Passes,
    mut recording: Recording,
) -> Option<String> {
    let mut reads = Vec::new();
    while let Some(read) = recording.failed_read().filter(|_| reads.len() < MOST_READS) {
        reads.push(read);
        recording = Recording::of(build, passes, &reads).ok()?;
    }
    recording.module_before_read()
}

/// Burn's messages about what its recording device lacks do not say what to change.
fn explained(message: &str) -> String {
    let hint = match message {
        "not implemented" => {
            "Quantized tensors cannot be recorded, so capture the model before it is quantized."
        }
        _ if message.contains("seeding is not supported") => {
            "Leave `Device::seed` out of the closure."
        }
        _ if message.contains("do not support autodiff") => {
            "Leave `backward`, `inner`, `valid` and `train` out of the closure; `detach` and `no_grad` work."
        }
        _ if message.contains("Cannot move") => {
            "Make the model and its inputs on the closure's device, without `to_device`."
        }
        _ => return message.to_owned(),
    };
    format!("{}. {hint}", message.trim_end_matches('.'))
}

fn describe(model: &impl Module, loss: Tensor<1>, passes: Passes) -> Found {
    const OTHER_DEVICE: &str =
        "the model and its loss must be on the device that the closure is given";
    let id = id_of(loss.clone()).ok_or(OTHER_DEVICE)?;
    if loss.dims() != [1] {
        return Err(format!(
            "the loss must be one number, and it has {}; take its mean",
            loss.dims()[0]
        ));
    }
    if passes != Passes::WithoutAutodiff && !loss.is_tracked() {
        return Err("the loss depends on no weight that trains".to_owned());
    }
    let listing = Listing::of(model, (passes == Passes::Both).then(|| Gradients::backward(loss)));
    match listing.random_module {
        _ if listing.has_other_device => Err(OTHER_DEVICE.to_owned()),
        Some(module) if passes == Passes::WithoutAutodiff => Err(format!(
            "`{module}` shows only under autodiff, where Burn cannot record a batch norm or `to_device` by itself. \
             Leave `to_device` out, and build the model as `burn_meter::recordable(Model::new(device))`. \
             If one batch norm runs twice in a step, that is not enough: capture the model with a dropout rate of 0, \
             and add the dropout layers to the file"
        )),
        _ => Ok((id, listing.weights)),
    }
}

fn pattern_of(data: &TensorData) -> Option<Constant> {
    let first = data.iter::<f64>().next()?;
    let follows = |step: f64| {
        data.iter::<f64>().zip(0..).all(|(value, at)| value == first + step * f64::from(at))
    };
    if follows(0.0) {
        return Some(Constant::Filled(first));
    }
    (!data.dtype().is_float() && follows(1.0)).then_some(Constant::CountingFrom(first as i64))
}

/// The ops that `results` depend on, short of those that make the `given` tensors.
pub fn needed_for<Op: Borrow<OperationIr>>(
    ops: Vec<Op>,
    results: impl IntoIterator<Item = TensorId>,
    given: &HashSet<TensorId>,
) -> Vec<Op> {
    let mut wanted = HashSet::<_>::from_iter(results);
    let is_needed = |op: &Op| {
        let op = op.borrow();
        let is_needed =
            op.outputs().any(|output| wanted.contains(&output.id) && !given.contains(&output.id));
        if is_needed {
            wanted.extend(op.inputs().map(|input| input.id));
        }
        is_needed
    };
    let mut needed = Vec::from_iter(ops.into_iter().rev().filter(is_needed));
    needed.reverse();
    needed
}
