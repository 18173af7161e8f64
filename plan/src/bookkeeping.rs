//! What Burn takes on the host apart from the tensors' values. It shows where ops are many and
//! tensors small, as in a recurrent layer. The sizes are measured, on nets with next to no values.

use crate::memory::{Block, Memory};
use burn_ir::{BaseOperationIr as Base, OperationIr};
use burn_meter::Phase;
use burn_meter::ledger::Mark;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// A node, its backward step, and the shapes and strides of what that saves.
const TRACKED_OP: u64 = 900;
/// The part of that which outlives the step, until the backward pass ends.
const LASTING_PER_OP: u64 = 600;
/// Burn records these too, and each frozen weight starts a graph of its own.
const UNTRACKED_OP: u64 = 1380;
/// A backward pass first indexes the graph in hash tables, which grow in powers of two. Part of
/// [`TRACKED_OP`] is a table that they replace.
const TABLE_SLOT: u64 = 190;
const LEAST_TABLE_SLOTS: u64 = 4;
const REPLACED_PER_OP: u64 = 200;
/// What is left of those tables once the steps of the pass are in order.
const ORDERED_OP: u64 = 50;
/// A weight's `Param`, and its tensor's layout.
const WEIGHT: u64 = 1500;
/// For each weight, its entry in the optimizer.
const OPTIMIZER_ENTRY: u64 = 1200;

#[derive(Default)]
pub struct Bookkeeping {
    /// Whether the ops up to the next mark need a gradient. `None` if they build no graph.
    is_tracked: Option<bool>,
    weight_count: u64,
    weights: Option<Block>,
    optimizer: Option<Block>,
    graph: Graph,
}

#[derive(Default)]
struct Graph {
    tracked_ops: u64,
    /// Of the layer that is running.
    latest: Vec<Block>,
    by_call: FxHashMap<u64, Vec<Block>>,
    lasting: Vec<Block>,
    /// Of the layer that the backward pass is in.
    unwinding: Option<Vec<Block>>,
    tables: Option<Block>,
}

impl Bookkeeping {
    /// A layer tells of its graph after its ops, but the graph grows while their tensors are alive.
    pub fn expect(&mut self, next: Option<&Mark>) {
        self.is_tracked = match next {
            Some(&Mark::Graph { is_tracked }) => Some(is_tracked),
            _ => None,
        };
    }

    pub fn count(&mut self, op: &OperationIr, phase: Option<Phase>, memory: &Rc<Memory>) {
        // Reshaping a bias and adding it save nothing, and together take as much as one other op.
        let is_bias =
            matches!(op, OperationIr::BaseFloat(Base::Reshape(op)) if op.input.shape.len() == 1);
        let Some(is_tracked) = self.is_tracked.filter(|_| !is_bias) else { return };
        let (graph, mut bytes) =
            (&mut self.graph, if is_tracked { TRACKED_OP } else { UNTRACKED_OP });
        graph.tracked_ops += u64::from(is_tracked);
        // A recomputed segment's own pass ends soon after its steps.
        if is_tracked && phase == Some(Phase::Forward) {
            graph.lasting.push(memory.count(LASTING_PER_OP));
            bytes -= LASTING_PER_OP;
        }
        graph.latest.push(memory.count(bytes));
    }

    /// `phase` is the one that `mark` is in, or ends.
    pub fn follow(&mut self, mark: &Mark, phase: Option<Phase>, memory: &Rc<Memory>) {
        let graph = &mut self.graph;
        match mark {
            Mark::LayerEnd { call, .. } if !graph.latest.is_empty() => {
                graph.by_call.insert(*call, std::mem::take(&mut graph.latest));
            }
            Mark::Backward { call } => {
                // A recomputed segment has a backward pass, and so tables, of its own.
                if let ops @ 1.. = std::mem::take(&mut graph.tracked_ops) {
                    let slots = (ops * 4 / 3).next_power_of_two().max(LEAST_TABLE_SLOTS);
                    graph.tables = None;
                    drop(memory.count(slots * TABLE_SLOT - ops * REPLACED_PER_OP));
                    graph.tables = Some(memory.count(ops * ORDERED_OP));
                }
                graph.unwinding = graph.by_call.remove(call);
            }
            // The end of a backward pass frees the graphs that it has not reached, too.
            Mark::PhaseEnd if phase == Some(Phase::Backward) => *graph = Graph::default(),
            Mark::Weights { tensors, .. } => {
                (self.weight_count, self.weights, self.optimizer) =
                    (tensors.len() as u64, None, None);
                self.weights = Some(memory.count(self.weight_count * WEIGHT));
            }
            Mark::PhaseEnd if phase == Some(Phase::Optimizer) && self.optimizer.is_none() => {
                self.optimizer = Some(memory.count(self.weight_count * OPTIMIZER_ENTRY));
            }
            _ => {}
        }
    }

    /// What the graphs so far hold.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.graph.by_call.values().flatten().chain(&self.graph.lasting)
    }
}
