//! Plays a recording on counted memory, and books it as a measured run would be.

use crate::bookkeeping::Bookkeeping;
use crate::capture::{Item, Recording, custom};
use crate::card::trace::{Event, Trace};
use crate::lifetimes::Lifetimes;
use crate::memory::{Block, Memory, Tensor};
use crate::rules::{Rules, lean};
use burn_ir::{OperationIr, TensorId, TensorIr, TensorStatus};
use burn_meter::Phase;
use burn_meter::ledger::{Ledger, Mark};
use burn_repro_model::notes;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// Far above the ids that a capture gives.
const FIRST_OWN_ID: u64 = 1 << 62;

pub struct Replayed {
    pub ledger: Ledger,
    pub ops_without_rule: BTreeSet<String>,
    /// Empty for the CPU.
    pub trace: Trace,
}

pub fn replay(recording: &Recording, rules: &dyn Rules, is_gpu: bool) -> Replayed {
    let mut next_id = FIRST_OWN_ID;
    let recorded = Vec::from_iter(recording.items());
    let spell_out = |item: &Item| rules.spell_out(item.op()?, &mut next_id);
    let spelled: Vec<Option<Vec<OperationIr>>> = recorded.iter().map(spell_out).collect();
    let mut items = Vec::with_capacity(spelled.len());
    for (item, parts) in recorded.into_iter().zip(&spelled) {
        match parts {
            Some(parts) => parts.iter().for_each(|op| enqueue(&mut items, Item::Op(op), rules)),
            None => enqueue(&mut items, item, rules),
        }
    }

    let mut player = Player {
        recording,
        rules,
        memory: Memory::new(rules.alignment(), is_gpu),
        lifetimes: Lifetimes::of(&items),
        ledger: Ledger::default(),
        phase: None,
        is_playing: true,
        tensors: Tensors::default(),
        bookkeeping: (!is_gpu).then(Bookkeeping::default),
        round_starts: FxHashMap::default(),
        without_rule: BTreeSet::new(),
    };
    // The ops of the kernel that is being gathered, and how many it will have.
    let (mut kernel, mut fused_len) = (Vec::new(), 0);
    for (at, item) in items.iter().enumerate().take(player.lifetimes.teardown + 1) {
        let op = match *item {
            Item::Mark(mark) => {
                player.mark(mark);
                if let Some(bookkeeping) = &mut player.bookkeeping {
                    bookkeeping.expect(items[at + 1..].iter().find_map(|item| match item {
                        Item::Mark(next) => Some(*next),
                        Item::Op(_) => None,
                    }));
                }
                if matches!(mark, Mark::PhaseStart { phase: Phase::Setup, step: 1.. }) {
                    player.tensors.spent.clear();
                }
                continue;
            }
            Item::Op(op) => op,
        };
        if kernel.is_empty() {
            let in_phase = |item: &&Item| {
                !matches!(item, Item::Mark(Mark::PhaseEnd | Mark::PhaseStart { .. }))
            };
            let ahead = items[at..].iter().take_while(in_phase);
            fused_len = rules.fused_len(&mut ahead.filter_map(Item::op));
        }
        kernel.push(op);
        if kernel.len() >= fused_len {
            player.run(&std::mem::take(&mut kernel), fused_len > 0, at);
        }
    }
    let trace = player.memory.take_trace();
    Replayed { ledger: player.ledger, ops_without_rule: player.without_rule, trace }
}

/// Puts `item` where the backend runs it. Nothing passes a mark.
fn enqueue<'a>(items: &mut Vec<Item<'a>>, item: Item<'a>, rules: &dyn Rules) {
    let overtaken =
        item.op().map_or(0, |op| rules.overtaken(op, &mut items.iter().rev().map_while(Item::op)));
    items.insert(items.len() - overtaken, item);
}

/// Every tensor that takes memory, by who holds it.
#[derive(Default)]
struct Tensors {
    /// A later op reads these.
    alive: FxHashMap<TensorId, Tensor>,
    /// Those of `alive` that the loop holds: data and weights.
    held: FxHashSet<TensorId>,
    /// What the loop holds after its last use. It goes when the next set-up replaces it.
    spent: Vec<Tensor>,
    /// Until the end of a backward pass.
    orphaned: Vec<Tensor>,
    /// A batch norm's statistic, and its update that waits for the next forward pass.
    statistics: FxHashMap<u64, Vec<Tensor>>,
    /// What rounds that were left out have kept.
    skipped: Vec<Rc<Block>>,
}

struct Player<'a> {
    recording: &'a Recording,
    rules: &'a dyn Rules,
    memory: Rc<Memory>,
    lifetimes: Lifetimes,
    ledger: Ledger,
    phase: Option<Phase>,
    is_playing: bool,
    tensors: Tensors,
    /// On the CPU, where it shares the memory with the tensors.
    bookkeeping: Option<Bookkeeping>,
    /// For each depth of loop, the number of its latest round's first block.
    round_starts: FxHashMap<u64, u64>,
    without_rule: BTreeSet<String>,
}

impl Player<'_> {
    fn mark(&mut self, mark: &Mark) {
        if let Some(bookkeeping) = &mut self.bookkeeping {
            bookkeeping.follow(mark, self.phase, &self.memory);
        }
        if matches!(mark, Mark::Graph { .. }) {
            return;
        }
        if *mark == Mark::PhaseEnd && self.phase.take() == Some(Phase::Backward) {
            self.tensors.orphaned.clear();
        }
        self.ledger.apply(mark, &self.memory.lap());
        match mark {
            Mark::PhaseStart { phase, .. } => self.phase = Some(*phase),
            Mark::Weights { .. } => {
                self.tensors.statistics.clear();
                self.memory.with_trace(Trace::mark_weights);
            }
            _ => {}
        }
        self.memory.record(|| Event::At(self.ledger.moment()));
    }

    /// Runs one op or a fused chain, which ends at `at` among the items.
    fn run(&mut self, kernel: &[&OperationIr], is_fusable: bool, at: usize) {
        let (rules, memory, note) = (self.rules, self.memory.clone(), custom(kernel[0]));
        let new = |tensor: &TensorIr| rules.allocate(&memory, tensor);
        let all_read = || kernel.iter().flat_map(|op| op.inputs());
        match note {
            Some((notes::UNPLAYED, [is_start, ..])) => self.is_playing = is_start == 0,
            Some((notes::HELD, _)) => self.tensors.held.extend(all_read().map(|input| input.id)),
            // The norm replaces it, so the loop does not hold it.
            Some((notes::STATISTIC, _)) => {
                all_read().for_each(|input| _ = self.tensors.held.remove(&input.id))
            }
            Some((notes::ROUND, [depth, ..])) => {
                _ = self.round_starts.insert(depth, memory.next_number())
            }
            Some((notes::SKIPPED, [depth, rounds, share])) => {
                self.skip(depth, rounds, f64::from_bits(share))
            }
            _ => {}
        }
        if !self.is_playing {
            all_read().for_each(|input| drop(self.tensors.alive.remove(&input.id)));
            return;
        }
        if let Some(bookkeeping) = &mut self.bookkeeping {
            bookkeeping.count(kernel[0], self.phase, &memory);
        }
        let (last_uses, tensors) = (&self.lifetimes.last_uses, &mut self.tensors);
        // One op is fused too, with the drop of an input that follows it.
        let is_dropped = |input: &TensorIr| {
            input.status == TensorStatus::ReadOnly
                && last_uses[&input.id] <= at
                && !tensors.held.contains(&input.id)
        };
        let is_fused = is_fusable && (kernel.len() > 1 || all_read().any(is_dropped));
        let mut written: Vec<&TensorIr> = kernel.iter().flat_map(|op| op.outputs()).collect();
        let mut seen: FxHashSet<TensorId> =
            written.iter().filter(|_| is_fused).map(|output| output.id).collect();
        let read: Vec<&TensorIr> =
            all_read().filter(|input| !is_fused || seen.insert(input.id)).collect();
        let is_consumed = |id: TensorId| {
            all_read().any(|input| input.id == id && input.status == TensorStatus::ReadWrite)
        };
        let inputs: Vec<Tensor> = read
            .iter()
            .map(|input| tensors.alive.entry(input.id).or_insert_with(|| new(input)).clone())
            .collect();

        // Where the op was not the last owner, another one held the tensor while it ran.
        let mut lent = Vec::new();
        for input in read.iter().filter(|input| last_uses[&input.id] <= at) {
            let is_gone =
                input.status == TensorStatus::ReadWrite || note.is_none() && is_consumed(input.id);
            let tensor = tensors.alive.remove(&input.id).filter(|_| !is_gone);
            // An optimizer replaces the weights that it reads.
            if tensors.held.remove(&input.id) && self.phase != Some(Phase::Optimizer) {
                tensors.spent.extend(tensor);
            } else if self.lifetimes.orphaned.contains(&input.id) {
                tensors.orphaned.extend(tensor);
            } else if !is_fused {
                lent.extend(tensor);
            }
        }
        let outputs = match (note, self.recording.kernel(kernel[0])) {
            _ if is_fused => {
                let is_saved = |id| self.lifetimes.orphaned.contains(id);
                written.retain(|output| {
                    is_saved(&output.id) || last_uses.get(&output.id).is_none_or(|last| *last > at)
                });
                rules.fuse(&memory, kernel, read.into_iter().zip(inputs).collect(), &written)
            }
            (_, Some(needs)) => lean::apply(needs, inputs),
            (Some((notes::STATISTIC, [which, ..])), _) => {
                let copies = tensors.statistics.entry(which).or_default();
                copies.retain(|copy| !Rc::ptr_eq(&copy.storage, &inputs[0].storage));
                copies.drain(..copies.len().saturating_sub(1));
                copies.extend(inputs);
                Vec::new()
            }
            (Some((notes::UPDATE, _)), _) => {
                drop((inputs, std::mem::take(&mut lent)));
                written.iter().map(|output| new(output)).collect()
            }
            (Some(_), _) => Vec::new(),
            (None, _) => rules.apply(kernel[0], inputs, &new).unwrap_or_else(|| {
                self.without_rule.insert(name_of(kernel[0]));
                written.iter().map(|output| new(output)).collect()
            }),
        };

        let is_held = self.phase == Some(Phase::Setup);
        for (output, tensor) in written.into_iter().zip(outputs) {
            if last_uses.get(&output.id).is_some_and(|last| *last > at) {
                tensors.held.extend(is_held.then_some(output.id));
                tensors.alive.insert(output.id, tensor);
            } else if is_held {
                tensors.spent.push(tensor);
            } else if self.lifetimes.orphaned.contains(&output.id) {
                tensors.orphaned.push(tensor);
            }
        }
    }

    /// Adds `share` times what the last round has left until the teardown.
    fn skip(&mut self, depth: u64, rounds: u64, share: f64) {
        let (Tensors { alive, orphaned, skipped, .. }, lifetimes) =
            (&self.tensors, &self.lifetimes);
        let lasting = alive.iter().filter(|(id, _)| lifetimes.last_uses[id] > lifetimes.teardown);
        let blocks = lasting
            .map(|(_, tensor)| tensor)
            .chain(orphaned)
            .map(|tensor| &tensor.storage)
            .chain(skipped)
            .map(Rc::as_ref)
            .chain(self.bookkeeping.iter().flat_map(Bookkeeping::blocks));
        let own = blocks.filter(|block| block.number >= self.round_starts[&depth]);
        let sizes: BTreeMap<u64, u64> = own.map(|block| (block.number, block.bytes)).collect();
        let bytes = sizes.values().map(|bytes| *bytes as f64).sum::<f64>() * share;
        let all = self.memory.count(bytes.min(u64::MAX as f64 / 16.0) as u64);
        self.tensors.skipped.push(Rc::new(all));
        self.memory.record(|| Event::Kept { buffers: sizes.into_values().collect(), times: share });
        self.mark(&Mark::Skipped { steps: if depth == 0 { rounds as u32 } else { 0 } });
    }
}

/// The innermost variant in the op's debug form, such as `CumSum`.
fn name_of(op: &OperationIr) -> String {
    let text = format!("{op:?}");
    let head = text.split_once(" {").map_or(&text[..], |(head, _)| head);
    head.rsplit(['(', ' ']).nth(1).unwrap_or(head).to_owned()
}
