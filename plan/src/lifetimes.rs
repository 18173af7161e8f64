//! When each tensor of a recording is freed. A recording shows no drops, so a tensor goes after
//! its last use, unless a graph or the loop is known to hold it.

use crate::capture::{Item, custom};
use burn_ir::{OperationIr, TensorId, TensorStatus};
use burn_meter::{Phase, ledger::Mark};
use burn_repro_model::notes;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub struct Lifetimes {
    /// By place among the items.
    pub last_uses: FxHashMap<TensorId, usize>,
    pub teardown: usize,
    /// What branches that never reach the loss have saved. Only the end of a backward pass frees it.
    pub orphaned: FxHashSet<TensorId>,
}

impl Lifetimes {
    pub fn of(items: &[Item]) -> Self {
        let mut lifetimes = Self { teardown: items.len(), ..Default::default() };
        let (mut phase, mut has_graph, mut in_forward) =
            (None, false, Vec::with_capacity(items.len()));
        for (at, item) in items.iter().enumerate() {
            match item {
                Item::Op(op) => lifetimes.last_uses.extend(op.inputs().map(|input| (input.id, at))),
                Item::Mark(Mark::PhaseStart { phase: Phase::Teardown, .. }) => {
                    lifetimes.teardown = lifetimes.teardown.min(at);
                }
                Item::Mark(Mark::PhaseStart { phase: started, .. }) => phase = Some(*started),
                Item::Mark(Mark::PhaseEnd) => phase = None,
                Item::Mark(mark) => has_graph |= matches!(mark, Mark::Backward { .. }),
            }
            in_forward.push(phase == Some(Phase::Forward));
        }
        if has_graph {
            let ops = items.iter().zip(in_forward).filter_map(|(item, is_forward)| match item {
                Item::Op(op) => Some((*op, is_forward)),
                Item::Mark(_) => None,
            });
            lifetimes.orphaned = orphaned(ops.rev());
        }
        lifetimes
    }
}

/// `ops` go from the last to the first, each with whether it is in a forward pass.
fn orphaned<'a>(ops: impl Iterator<Item = (&'a OperationIr, bool)>) -> FxHashSet<TensorId> {
    let (mut needed, mut consumed, mut saved) =
        (FxHashSet::default(), FxHashSet::default(), FxHashSet::default());
    let mut statistics = FxHashSet::default();
    for (op, is_forward) in ops {
        let is_needed = op.outputs().filter(|out| needed.remove(&out.id)).count() > 0;
        consumed.extend(
            op.inputs()
                .filter(|input| input.status == TensorStatus::ReadWrite)
                .map(|input| input.id),
        );
        // A batch norm updates its statistics whether or not it reaches the loss.
        let is_update =
            !is_needed && !is_forward && op.outputs().any(|out| statistics.contains(&out.id));
        if is_update || custom(op).is_some_and(|(id, _)| id == notes::STATISTIC) {
            statistics.extend(op.inputs().map(|input| input.id));
            continue;
        }
        if is_needed
            || !is_forward
            || custom(op).is_some_and(|(id, _)| id != burn_repro_recorder::KERNEL)
        {
            needed.extend(op.inputs().map(|input| input.id));
        } else {
            // Further outputs, such as a pool's indices, exist only to be saved.
            let tensors = op.inputs().chain(op.outputs().skip(1));
            saved.extend(tensors.map(|tensor| tensor.id).filter(|id| !consumed.contains(id)));
        }
        op.outputs().for_each(|out| _ = consumed.remove(&out.id));
    }
    saved
}
