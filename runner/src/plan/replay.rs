//! Plays a recording on counted memory, and books it as a measured run would be.

use super::capture::Recording;
use super::memory::{Memory, Tensor};
use super::rules::Rules;
use burn::tensor::DType;
use burn_ir::{BaseOperationIr, OperationIr, TensorId, TensorIr, TensorStatus};
use burn_meter::Phase;
use burn_meter::internal::{Ledger, Mark};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

pub fn replay(recording: &Recording, rules: &dyn Rules) -> Ledger {
    let mut last_uses = HashMap::<TensorId, usize>::new();
    for (at, op) in recording.ops.iter().enumerate() {
        last_uses.extend(op.inputs().map(|input| (input.id, at)));
    }
    let (memory, mut ledger) = (Rc::new(Memory::default()), Ledger::default());
    let (mut alive, mut phase) = (HashMap::<TensorId, Tensor>::new(), None);
    // A recording shows no drops, so a tensor goes after its last use. Data, weights and optimizer
    // state that no op consumes are the loop's to hold: they go when the next set-up replaces them.
    let (mut held, mut spent, mut weight_sizes) = (HashSet::new(), Vec::new(), HashSet::new());

    for (at, op) in recording.ops.iter().enumerate() {
        if let Some(mark) = recording.mark(op) {
            ledger.apply(mark, &memory.lap());
            match mark {
                Mark::PhaseStart { phase: Phase::Teardown, .. } => break,
                Mark::PhaseStart { phase: started, step } => {
                    phase = Some(*started);
                    spent.retain(|_| *started != Phase::Setup || *step == 0);
                }
                Mark::Weights { tensors, .. } => {
                    weight_sizes.extend(tensors.iter().map(|(_, len)| *len as usize))
                }
                _ => {}
            }
            continue;
        }
        // A capture gives pooling 64-bit indices, where the backends keep 32-bit ones.
        let size = |dtype: DType| if dtype == DType::I64 { 4 } else { dtype.size() as u64 };
        let new = |tensor: &TensorIr| Tensor::new(&memory, &tensor.shape, size(tensor.dtype));
        let mut inputs = Vec::new();
        for input in op.inputs() {
            inputs.push(alive.entry(input.id).or_insert_with(|| new(input)).clone());
        }
        // Where the op was not the last owner, another one held the tensor while it ran.
        let (mut lent, reads_held) =
            (Vec::new(), op.inputs().any(|input| held.contains(&input.id)));
        for input in op.inputs().filter(|input| last_uses[&input.id] == at) {
            let is_consumed = op
                .inputs()
                .any(|same| same.id == input.id && same.status == TensorStatus::ReadWrite);
            let tensor = alive.remove(&input.id).filter(|_| !is_consumed);
            if held.remove(&input.id) { spent.extend(tensor) } else { lent.extend(tensor) }
        }
        let is_reshape = matches!(op, OperationIr::BaseFloat(BaseOperationIr::Reshape(_)));
        let outputs = rules.apply(op, inputs, &new);
        for (output, tensor) in op.outputs().zip(outputs) {
            let is_held = phase == Some(Phase::Setup)
                || (phase == Some(Phase::Optimizer)
                    && weight_sizes.contains(&tensor.len())
                    && (reads_held || !is_reshape));
            if last_uses.contains_key(&output.id) {
                held.extend(is_held.then_some(output.id));
                alive.insert(output.id, tensor);
            } else if is_held {
                spent.push(tensor);
            }
        }
    }
    ledger
}
