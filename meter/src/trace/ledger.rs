//! Books each change of the live bytes to a kind, by where it happened.
//!
//! It needs nothing but the memory at each mark, so it serves the CPU, a GPU and a prediction alike.
//! What a stretch between two marks holds beyond both its ends is workspace.

use super::Kind::{self, *};
use super::{Breakdown, Buffer, Kinds, LayerRow, Level, Mark, Moment, Pages};
use crate::Phase;
use crate::card::CardUse;
use std::collections::{HashMap, VecDeque};

/// A stretch of time in one layer or phase.
#[derive(Clone, Debug)]
pub struct Span {
    pub at: Moment,
    pub start_ms: f64,
    pub time_ms: f64,
    /// At its highest.
    pub held: Kinds,
}

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    held: Kinds,
    step: u32,
    skipped_steps: u32,
    phase: Option<Phase>,
    /// In [`Phase::Passes`], until the backward pass shows itself. `phase` is then the forward pass.
    has_both_passes: bool,
    now_ms: f64,
    /// Rows of the layers that are running, the outermost first.
    open: Vec<usize>,
    /// The row of the layer that the backward pass is in.
    unwinding: Option<usize>,
    /// How many layers are running again within it.
    recomputing: usize,
    /// For each call in this step: its row, and what its forward phase had kept before its output.
    calls: HashMap<u64, (usize, u64)>,
    /// What the current phase has added and not freed, in its order, with the rows of the layers that added it.
    made: Vec<(Option<usize>, u64)>,
    /// Activations when the current phase began; in the backward pass, those of other graphs.
    base: u64,
    /// What each forward phase that still awaits its backward pass has kept.
    graphs: VecDeque<u64>,
    /// What the current set-up phase has declared.
    declared: [Option<u64>; 2],
    /// What was held when the current phase began.
    held_at_start: Kinds,
    /// The step in which the optimizer builds its state; later growth there is something else.
    state_step: Option<u32>,
    /// Parameters by the path of the module that holds them.
    params: HashMap<String, u64>,
    rows: Vec<(LayerRow, u32)>,
    row_of: HashMap<String, usize>,
    peak: Option<(Kinds, Moment, u64)>,
    /// The size of the optimizer's state, if the loop has declared it.
    state_bytes: Option<u64>,
    /// What the gradients of all the weights that train would take.
    gradient_bytes: u64,
    /// What has come outside any phase since the last backward pass, as a loader's batch does.
    loaded: u64,
    /// Whether layers' backward passes are interleaved, so that no layer has a time of its own.
    has_branches: bool,
    /// Where rows may be padded.
    is_gpu: bool,
    pages: Option<Pages>,
    pub card: Option<CardUse>,
    pub spans: Vec<Span>,
}

impl Ledger {
    pub fn apply(&mut self, mark: &Mark, level: &Level) {
        let (before, at) = (self.held, self.moment());
        if self.has_both_passes && matches!(mark, Mark::Backward { .. } | Mark::PhaseEnd) {
            self.phase = Some(Phase::Backward);
        }
        self.is_gpu = level.is_gpu;
        if level.page > self.pages.as_ref().map_or(0, |pages| pages.page_bytes) {
            let is_from_tuning = level.is_largest_from_tuning;
            let set_by = Buffer { bytes: level.largest_buffer, at: at.clone(), is_from_tuning };
            self.pages = Some(Pages { page_bytes: level.page, set_by });
        }
        let tensors = level.live.saturating_sub(level.pooled);
        let change = i128::from(tensors) - i128::from(before.total() - before[Workspace]);
        self.held[Workspace] = level.pooled.min(level.live);
        self.book(change, mark);

        let mut top = if self.held.total() > before.total() { self.held } else { before };
        let scratch = level.peak.saturating_sub(top.total());
        // Without a mark between the two passes, activations cannot be told from scratch.
        top[if self.has_both_passes && self.open.is_empty() { Other } else { Workspace }] +=
            scratch;
        if self.peak.as_ref().is_none_or(|(peak, ..)| top.total() > peak.total())
            && self.phase.is_some()
        {
            self.peak = Some((top, at.clone(), level.pooled));
        }
        if let Some(row) = self.open.last().copied().or(self.unwinding) {
            let (row, is_forward) = (&mut self.rows[row].0, self.unwinding.is_none());
            row.scratch_bytes = row.scratch_bytes.max(scratch);
            if is_forward && change > 0 {
                row.kept_bytes = row.kept_bytes.saturating_add(change as u64);
            }
            if let Some(launches) = level.launches {
                *row.launches.get_or_insert(0) += launches;
            }
            if let Some(time) = level.time_ms {
                *if is_forward { &mut row.forward_ms } else { &mut row.backward_ms }
                    .get_or_insert(0.0) += time;
            }
        }
        if self.phase != Some(Phase::Backward) {
            self.follow_kept(change);
        }
        if self.phase.is_some() {
            let time_ms = level.time_ms.unwrap_or(1.0);
            self.spans.push(Span { at, start_ms: self.now_ms, time_ms, held: top });
            self.now_ms += time_ms;
        }
        self.follow(mark);
    }

    /// What a forward pass frees is taken to be what it made last, so that the layers' bytes add up to its own.
    fn follow_kept(&mut self, change: i128) {
        if change > 0 {
            self.made.push((self.open.last().copied(), change as u64));
        }
        let mut freed = (-change).max(0) as u64;
        while let Some((row, bytes)) = self.made.pop_if(|_| freed > 0) {
            let taken = freed.min(bytes);
            freed -= taken;
            if let Some((row, _)) = row.map(|row| &mut self.rows[row]) {
                row.kept_bytes = row.kept_bytes.saturating_sub(taken);
            }
            self.made.extend((taken < bytes).then_some((row, bytes - taken)));
        }
    }

    /// Memory ran out with `live` bytes in use. That moment then stands in for the peak.
    pub fn ran_out(&mut self, live: u64) {
        let mut held = self.held;
        let kind = match self.phase {
            Some(Phase::Setup) | None => Other,
            Some(Phase::Forward) if self.open.is_empty() => Activations,
            _ => Workspace,
        };
        let change = i128::from(live) - i128::from(held.total());
        held.adjust(change, &[kind, Gradients, Activations]);
        self.peak = Some((held, self.moment(), self.held[Workspace].min(held[Workspace])));
    }

    /// Where the loop is, until the next mark.
    pub fn moment(&self) -> Moment {
        let layer =
            self.open.last().copied().or(self.unwinding).map(|row| self.rows[row].0.name.clone());
        Moment {
            step: self.step,
            phase: if self.has_both_passes {
                Phase::Passes
            } else {
                self.phase.unwrap_or_default()
            },
            layer,
        }
    }

    fn book(&mut self, change: i128, mark: &Mark) {
        let held = &mut self.held;
        if self.phase.is_none() {
            self.loaded = self.loaded.saturating_add_signed(change as i64);
        }
        match self.phase {
            _ if matches!(mark, Mark::Skipped { .. }) => held.adjust(change, &[EarlierGraphs]),
            _ if !self.open.is_empty() || self.recomputing > 0 => {
                held.adjust(change, &[Activations, Inputs, EarlierGraphs])
            }
            None if self.step == 0 => held.adjust(change, &[Inputs]),
            None | Some(Phase::Teardown) => {
                held.adjust(change, &[Other, Gradients, Activations, EarlierGraphs])
            }
            Some(Phase::Forward | Phase::Passes) => {
                held.adjust(change, &[Activations, Inputs, EarlierGraphs])
            }
            Some(Phase::Backward) => {
                // Behind the point that the pass has reached, activations are gone and gradients have come.
                let activations = match mark {
                    Mark::Backward { call } => {
                        self.calls.get(call).map(|(_, kept)| self.base + kept)
                    }
                    Mark::PhaseEnd => Some(self.base),
                    _ => None,
                };
                let freed = held[Activations].saturating_sub(activations.unwrap_or(u64::MAX));
                held[Activations] -= freed;
                let mut gained = change + i128::from(freed);
                // A batch that the passes have consumed would otherwise hide as many bytes of gradients.
                if *mark == Mark::PhaseEnd {
                    let missing =
                        i128::from(self.gradient_bytes) - i128::from(held[Gradients]) - gained;
                    let loaded = std::mem::take(&mut self.loaded).min(held[Other] + held[Inputs]);
                    let consumed = missing.clamp(0, loaded.into());
                    held.adjust(-consumed, &[Other, Inputs]);
                    gained += consumed;
                }
                held.adjust(gained, &[Gradients, Activations, EarlierGraphs]);
            }
            Some(Phase::Optimizer) => {
                let is_first = *self.state_step.get_or_insert(self.step) == self.step;
                let left = change + i128::from(std::mem::take(&mut held[Gradients]));
                let first = if is_first { OptimizerState } else { EarlierGraphs };
                match self.state_bytes.filter(|_| self.is_gpu) {
                    // On a GPU an update also adds or removes the padding of rows, which is `other`.
                    Some(declared) if is_first => {
                        held.adjust(left, &[Other, Activations]);
                        let built = declared.saturating_sub(held[OptimizerState]).min(held[Other]);
                        held[Other] -= built;
                        held[OptimizerState] += built;
                    }
                    Some(_) => held.adjust(left, &[first, Other, Activations, OptimizerState]),
                    None => held.adjust(left, &[first, Activations, OptimizerState]),
                }
            }
            Some(_setup) => self.book_setup(change, mark),
        }
    }

    /// Set-up is told what it builds. Until its end, all of that waits as `other`.
    fn book_setup(&mut self, change: i128, mark: &Mark) {
        let (held, [weights, inputs]) = (&mut self.held, &mut self.declared);
        match mark {
            Mark::Weights { bytes, .. } => *weights.get_or_insert(0) += bytes,
            Mark::Inputs { bytes } => *inputs.get_or_insert(0) += bytes,
            _ => {}
        }
        let replaced =
            [(Parameters, *weights), (Inputs, *inputs), (OptimizerState, weights.map(|_| 0))];
        // Whether a drop was of the model or of the batch shows only when its replacement is declared.
        // So at each mark, the whole phase is booked again from its start.
        let total = i128::from(held.total()) + change;
        let workspace = held[Workspace];
        *held = self.held_at_start;
        held[Workspace] = workspace;
        for (kind, _) in replaced.iter().filter(|(_, bytes)| bytes.is_some()) {
            held[Other] += std::mem::take(&mut held[*kind]);
        }
        held.adjust(total - i128::from(held.total()), &[Other, OptimizerState, Parameters, Inputs]);
        let mut rest = std::mem::take(&mut held[Other]);
        for (kind, bytes) in replaced {
            let taken = bytes.unwrap_or(0).min(rest);
            held[kind] += taken;
            rest -= taken;
        }
        // On a GPU, what the weights and inputs take beyond their declared size is the padding of rows.
        if self.is_gpu && inputs.is_some() {
            held[Other] += rest;
            return;
        }
        // A model's own bookkeeping.
        let overhead = weights.filter(|_| !self.is_gpu || *mark == Mark::PhaseEnd);
        let overhead = overhead.map_or(0, |bytes| rest.min(bytes / 8 + (256 << 10)));
        held[Parameters] += overhead;
        held[match mark {
            Mark::PhaseEnd if self.step == 0 => Inputs,
            Mark::PhaseEnd => EarlierGraphs,
            _ => Other,
        }] += rest - overhead;
    }

    fn follow(&mut self, mark: &Mark) {
        self.has_both_passes &= self.phase == Some(Phase::Forward);
        match mark {
            Mark::PhaseStart { step, phase: Phase::Passes } => {
                self.follow(&Mark::PhaseStart { step: *step, phase: Phase::Forward });
                self.has_both_passes = true;
            }
            Mark::PhaseStart { step, phase } => {
                (self.step, self.phase, self.declared) =
                    (step + self.skipped_steps, Some(*phase), [None; 2]);
                self.held_at_start = self.held;
                self.made.clear();
                let own_graph =
                    if *phase == Phase::Backward { self.graphs.pop_front() } else { Some(0) };
                self.base = own_graph.map_or(0, |kept| self.held[Activations].saturating_sub(kept));
            }
            Mark::PhaseEnd => {
                let kept = self.held[Activations].saturating_sub(self.base);
                self.graphs.extend(
                    (self.phase.take() == Some(Phase::Forward) && kept > 0).then_some(kept),
                );
                (self.unwinding, self.recomputing) = (None, 0);
                self.open.clear();
                self.made.clear();
            }
            Mark::StepEnd => {
                self.held[EarlierGraphs] += std::mem::take(&mut self.held[Activations]);
                self.graphs.clear();
                self.made.clear();
                self.calls.clear();
            }
            // A recomputed layer counts toward the layer that recomputes it.
            Mark::LayerStart { .. } if self.phase == Some(Phase::Backward) => self.recomputing += 1,
            Mark::LayerParams { .. } if self.recomputing > 0 => {}
            Mark::LayerEnd { call, bytes, .. } if self.recomputing > 0 => {
                self.recomputing -= 1;
                let kept = self.held[Activations].saturating_sub(self.base + bytes);
                self.calls.extend(self.unwinding.map(|row| (*call, (row, kept))));
            }
            Mark::LayerStart { name } => {
                let row = self.row(name);
                self.open.push(row);
            }
            Mark::LayerEnd { call, outputs, bytes } => {
                let Some(row) = self.open.pop() else { return };
                self.rows[row].0.output_shapes.clone_from(outputs);
                self.calls
                    .insert(*call, (row, self.held[Activations].saturating_sub(self.base + bytes)));
            }
            Mark::LayerParams { count } => {
                // Such layers' names are not paths, and may only look like one.
                self.params.clear();
                self.open.last().into_iter().for_each(|row| self.rows[*row].0.params = *count)
            }
            Mark::Backward { call } => {
                self.unwinding = self.calls.get(call).map(|(row, _)| *row).or(self.unwinding)
            }
            Mark::Weights { tensors, bytes } => {
                let trainable: u64 = tensors.iter().map(|(_, count)| count).sum();
                self.gradient_bytes = trainable.saturating_mul(size_of::<f32>() as u64).min(*bytes);
                if self.state_step.take().is_some() {
                    self.state_bytes = None;
                }
                self.params.clear();
                for (path, count) in tensors {
                    *self
                        .params
                        .entry(path.rsplit_once('.').map_or("", |(module, _)| module).to_owned())
                        .or_default() += count;
                }
            }
            Mark::Kept { bytes } => {
                let moved = self.held[Activations].min(*bytes);
                self.held[Activations] -= moved;
                self.held[EarlierGraphs] += moved;
            }
            Mark::OptimizerState { bytes } => *self.state_bytes.get_or_insert(0) += bytes,
            Mark::Branch => self.has_branches = true,
            Mark::Skipped { steps } => self.skipped_steps += steps,
            Mark::Inputs { .. } | Mark::StepStart { .. } | Mark::Outside | Mark::Graph { .. } => {}
        }
    }

    /// Bounds the memory that a long run takes: each stretch of time keeps its highest span.
    pub(crate) fn thin(&mut self) {
        const MOST_SPANS: usize = 4096;
        if self.spans.len() > MOST_SPANS {
            let stretch =
                |span: &Span| (span.start_ms / self.now_ms * (MOST_SPANS / 4) as f64) as usize;
            let stretches = self.spans.chunk_by(|a, b| stretch(a) == stretch(b));
            self.spans = stretches
                .filter_map(|spans| spans.iter().max_by_key(|span| span.held.total()).cloned())
                .collect();
        }
    }

    /// Each module's parameters count toward the innermost layer whose name leads to it.
    fn params_by_row(&self) -> HashMap<usize, u64> {
        let mut by_row = HashMap::new();
        for (path, count) in &self.params {
            let mut outward =
                std::iter::successors(Some(path.as_str()), |path| Some(path.rsplit_once('.')?.0));
            if let Some(row) = outward.find_map(|path| self.row_of.get(path)) {
                *by_row.entry(*row).or_default() += count;
            }
        }
        by_row
    }

    /// The row of a layer that starts now, cleared if an earlier step filled it.
    fn row(&mut self, name: &str) -> usize {
        let name = self.open.last().map_or_else(
            || name.to_owned(),
            |outer| format!("{}.{name}", self.rows[*outer].0.name),
        );
        let at = *self.row_of.entry(name.clone()).or_insert(self.rows.len());
        self.rows.resize_with(self.rows.len().max(at + 1), || (LayerRow::default(), u32::MAX));
        if self.rows[at].1 != self.step {
            self.rows[at] = (LayerRow { name, ..Default::default() }, self.step);
        }
        at
    }

    /// Takes the times from a pass that had no memory probe.
    pub fn adopt_times(&mut self, timed: &Self) {
        for ((row, _), (timed, _)) in self.rows.iter_mut().zip(&timed.rows) {
            (row.forward_ms, row.backward_ms) = (timed.forward_ms, timed.backward_ms);
        }
        for (span, timed) in self.spans.iter_mut().zip(&timed.spans) {
            (span.start_ms, span.time_ms) = (timed.start_ms, timed.time_ms);
        }
    }

    /// Takes each layer's workspace and launches from a pass that took the layers one at a time.
    pub fn adopt_workspace_and_launches(&mut self, ordered: &Self) {
        for ((row, _), (ordered, _)) in self.rows.iter_mut().zip(&ordered.rows) {
            (row.scratch_bytes, row.launches) = (ordered.scratch_bytes, ordered.launches);
        }
    }

    pub fn breakdown(&self) -> Option<Breakdown> {
        let (by_kind, at, pooled_bytes) =
            self.peak.clone().filter(|(peak, ..)| peak.total() > 0)?;
        let round = |ms: f64| (ms * 1e3).round() / 1e3;
        let by_path = self.params_by_row();
        let row = |(at, (row, _)): (usize, &(LayerRow, u32))| LayerRow {
            params: by_path.get(&at).copied().filter(|_| row.params == 0).unwrap_or(row.params),
            forward_ms: row.forward_ms.filter(|_| !self.has_branches).map(round),
            backward_ms: row.backward_ms.filter(|_| !self.has_branches).map(round),
            ..row.clone()
        };
        let point = |span: &Span| {
            (round(span.start_ms + span.time_ms), Kind::ALL.map(|kind| span.held[kind]))
        };
        Some(Breakdown {
            by_kind,
            at,
            pooled_bytes,
            layers: self.rows.iter().enumerate().map(row).collect(),
            timeline: self.spans.iter().map(point).collect(),
            pages: self.pages.clone(),
            card: self.card,
        })
    }
}
