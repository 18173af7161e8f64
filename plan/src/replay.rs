//! Plays a recording on counted memory, and books it as a measured run would be.

use super::capture::Recording;
use super::memory::{Memory, Tensor};
use super::rules::{Rules, lean};
use burn_ir::{BaseOperationIr, OperationIr, TensorId, TensorIr, TensorStatus};
use burn_meter::Phase;
use burn_meter::ledger::{Ledger, Mark};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

pub fn replay(recording: &Recording, rules: &dyn Rules) -> Ledger {
    let (ops, mut ledger) = (rules.spell_out(&recording.ops), Ledger::default());
    let (memory, mut player) = (Memory::new(rules.alignment()), Player::default());
    for (at, op) in ops.iter().enumerate() {
        player.last_uses.extend(op.inputs().map(|input| (input.id, at)));
    }
    // The ops of the kernel that is being gathered, and how many it will have.
    let (mut kernel, mut fused_len) = (Vec::new(), 0);
    for (at, op) in ops.iter().enumerate() {
        if let Some(mark) = recording.mark(op) {
            ledger.apply(mark, &memory.lap());
            match mark {
                Mark::PhaseStart { phase: Phase::Teardown, .. } => break,
                Mark::PhaseStart { phase, step } => {
                    player.phase = Some(*phase);
                    player.spent.retain(|_| *phase != Phase::Setup || *step == 0);
                }
                Mark::Weights { tensors, .. } => {
                    player.weight_sizes.extend(tensors.iter().map(|(_, len)| *len as usize))
                }
                _ => {}
            }
            continue;
        }
        if kernel.is_empty() {
            let in_phase = |op: &&OperationIr| {
                !matches!(recording.mark(op), Some(Mark::PhaseEnd | Mark::PhaseStart { .. }))
            };
            let mut ahead =
                ops[at..].iter().take_while(in_phase).filter(|op| recording.mark(op).is_none());
            fused_len = rules.fused_len(&mut ahead);
        }
        kernel.push(op);
        if kernel.len() >= fused_len {
            player.run(recording, &std::mem::take(&mut kernel), fused_len > 0, at, rules, &memory);
        }
    }
    ledger
}

/// A recording shows no drops, so a tensor goes after its last use. Data, weights and optimizer
/// state that no op consumes are the loop's to hold: they go when the next set-up replaces them.
#[derive(Default)]
struct Player {
    phase: Option<Phase>,
    last_uses: HashMap<TensorId, usize>,
    weight_sizes: HashSet<usize>,
    alive: HashMap<TensorId, Tensor>,
    /// Those of `alive` that the loop holds.
    held: HashSet<TensorId>,
    /// What the loop holds after its last use.
    spent: Vec<Tensor>,
}

impl Player {
    /// Runs one op or a fused chain, which ends at `at` in the recording.
    fn run(
        &mut self,
        recording: &Recording,
        kernel: &[&OperationIr],
        is_fusable: bool,
        at: usize,
        rules: &dyn Rules,
        memory: &Rc<Memory>,
    ) {
        let new = |tensor: &TensorIr| rules.allocate(memory, tensor);
        // One op is fused too, with the drop of an input that follows it.
        let is_dropped = |input: &TensorIr| {
            input.status == TensorStatus::ReadOnly
                && self.last_uses[&input.id] <= at
                && !self.held.contains(&input.id)
        };
        let is_fused = is_fusable && (kernel.len() > 1 || kernel[0].inputs().any(is_dropped));
        let mut written: Vec<&TensorIr> = kernel.iter().flat_map(|op| op.outputs()).collect();
        let mut seen: HashSet<TensorId> = written.iter().map(|output| output.id).collect();
        let all_read = || kernel.iter().flat_map(|op| op.inputs());
        let read: Vec<&TensorIr> =
            all_read().filter(|input| !is_fused || seen.insert(input.id)).collect();
        let consumed: HashSet<TensorId> = all_read()
            .filter(|input| input.status == TensorStatus::ReadWrite)
            .map(|input| input.id)
            .collect();
        let reads_held = read.iter().any(|input| self.held.contains(&input.id));
        let inputs: Vec<Tensor> = read
            .iter()
            .map(|input| self.alive.entry(input.id).or_insert_with(|| new(input)).clone())
            .collect();

        // Where the op was not the last owner, another one held the tensor while it ran.
        let mut lent = Vec::new();
        for input in read.iter().filter(|input| self.last_uses[&input.id] <= at) {
            let tensor = self.alive.remove(&input.id).filter(|_| !consumed.contains(&input.id));
            if self.held.remove(&input.id) {
                self.spent.extend(tensor);
            } else if !is_fused {
                lent.extend(tensor);
            }
        }
        let is_reshape = matches!(kernel[0], OperationIr::BaseFloat(BaseOperationIr::Reshape(_)));
        let outputs = if is_fused {
            written.retain(|output| self.last_uses.get(&output.id).is_none_or(|last| *last > at));
            rules.fuse(memory, kernel, read.into_iter().zip(inputs).collect(), &written)
        } else if let Some(needs) = recording.kernel(kernel[0]) {
            lean::apply(needs, inputs)
        } else {
            rules.apply(kernel[0], inputs, &new)
        };

        for (output, tensor) in written.into_iter().zip(outputs) {
            let is_state = self.phase == Some(Phase::Optimizer)
                && self.weight_sizes.contains(&tensor.len())
                && (reads_held || !is_reshape);
            let is_held = self.phase == Some(Phase::Setup) || is_state;
            if self.last_uses.contains_key(&output.id) {
                self.held.extend(is_held.then_some(output.id));
                self.alive.insert(output.id, tensor);
            } else if is_held {
                self.spent.push(tensor);
            }
        }
    }
}
