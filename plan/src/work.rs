//! How much a job asks of a machine, counted from its captured forward ops.

use crate::capture::{Item, Recording};
use burn_ir::{FloatOperationIr, ModuleOperationIr as Module, OperationIr, TensorIr};
use burn_meter::{Phase, ledger::Mark};
use burn_repro_model::{Job, Model, Settings, Variant};

#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Elements of all weights, inputs and results.
    pub elements: f64,
    /// Multiply-adds, and one for each element of any other op.
    pub operations: f64,
}

pub fn of(model: &dyn Model, settings: Settings) -> Option<Work> {
    let recording =
        Recording::of(model, &Job::new(Variant::STOCK.name, settings, 1, 0), None).ok()?;

    let size = |tensor: &TensorIr| tensor.shape.iter().map(|len| *len as f64).product::<f64>();
    let per_output = |weight: &TensorIr| size(weight) / weight.shape[0] as f64;
    let mut work = Work::default();
    for item in recording.items() {
        let op = match item {
            Item::Mark(Mark::PhaseStart { phase: Phase::Backward | Phase::Teardown, .. }) => break,
            Item::Mark(_) => continue,
            Item::Op(op) => op,
        };
        let terms = match op {
            OperationIr::Module(Module::Conv1d(conv)) => per_output(&conv.weight),
            OperationIr::Module(Module::Conv2d(conv)) => per_output(&conv.weight),
            OperationIr::Module(Module::Conv3d(conv)) => per_output(&conv.weight),
            OperationIr::Module(Module::Linear(linear)) => linear.weight.shape[0] as f64,
            OperationIr::Float(_, FloatOperationIr::Matmul(product)) => {
                product.lhs.shape.last().map_or(1.0, |len| *len as f64)
            }
            _ => 1.0,
        };
        let elements: f64 = op.outputs().map(size).sum();
        work.elements += elements;
        work.operations += elements * terms;
    }
    Some(work)
}
