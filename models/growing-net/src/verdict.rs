//! Tells a leak from honest growth and from the allocator's cache.

use crate::search::generations;
use crate::stock::{Candidate, IMAGE};
use crate::{FRESH, KEPT};
use burn::prelude::*;
use burn_meter::{Phase, Record};
use burn_repro_model::text::{bytes, percent};
use burn_repro_model::{Evidence, Table, Verdict};

/// Where a variant stands at the end of its last finished generation.
struct End {
    blocks: usize,
    /// The batch, and the population's weights and Adam moments.
    needed: u64,
    live: u64,
    /// What the allocator holds, or on the CPU the process.
    held: Option<u64>,
    /// What was alive beyond the need after the first generation, such as the backend's own scratch.
    constant: u64,
}

impl End {
    fn of(record: &Record, evidence: &Evidence) -> Option<Self> {
        let first = Self::after(1, record, evidence)?;
        let last = Self::after(record.run.steps_done?, record, evidence)?;
        Some(Self { constant: first.unexplained(), ..last })
    }

    fn after(step: u32, record: &Record, evidence: &Evidence) -> Option<Self> {
        let settings = evidence.settings;
        let blocks =
            *generations(&record.run.variant, settings).get((step as usize).checked_sub(1)?)?;
        let row = record.phase(step, Phase::Optimizer)?;
        let batch = settings.get("batch") * IMAGE.iter().product::<usize>();
        // Parameters are initialised lazily, so counting them allocates next to nothing.
        let state =
            3 * settings.get("population") * Candidate::new(blocks, &Device::flex()).num_params();
        let held = row.reserved_bytes.or(row.process_bytes);
        Some(Self {
            blocks,
            needed: 4 * (batch + state) as u64,
            live: row.live_bytes?,
            held,
            constant: 0,
        })
    }

    fn unexplained(&self) -> u64 {
        self.live.saturating_sub(self.needed + self.constant)
    }

    /// Beyond what padding and bookkeeping account for.
    fn leaks(&self) -> bool {
        self.unexplained() > self.needed / 4 + (4 << 20)
    }
}

pub fn of_search(evidence: &Evidence) -> Verdict {
    let ends: Vec<(&Record, End)> = evidence
        .runs
        .iter()
        .filter_map(|record| Some((record, End::of(record, evidence)?)))
        .collect();
    let has_pool = evidence.runs.iter().any(|record| record.run.reserved_bytes.is_some());
    let held_name = if has_pool { "reserved" } else { "resident" };
    let mut table =
        Table::new(&["after the last generation", "blocks", "needed", "live", held_name, "leak"]);
    let mut verdict = Verdict::default();

    for (record, end) in &ends {
        let (variant, held) = (&record.run.variant, end.held.map_or_else(String::new, bytes));
        let leak = if end.leaks() { bytes(end.unexplained()) } else { "none".into() };
        table.rows.push(vec![
            variant.clone(),
            end.blocks.to_string(),
            bytes(end.needed),
            bytes(end.live),
            held,
            leak,
        ]);
        if end.leaks() {
            let cause = if variant == KEPT.name {
                ", because each kept output holds its whole graph"
            } else {
                ""
            };
            verdict.findings.push(format!(
                "{variant} leaks: since the first generation, {} has piled up beyond the population{cause}.",
                bytes(end.unexplained())
            ));
        }
    }
    let end_of = |variant: &str| ends.iter().find(|(record, _)| record.run.variant == variant);
    if let Some((record, stock)) = end_of("stock") {
        verdict.outcome = stock.leaks().into();
        if !stock.leaks() {
            verdict.findings.push(format!(
                "stock does not leak: it grows with its models, and peaks at {} because all candidates' graphs are alive at once.",
                bytes(record.run.peak_bytes.unwrap_or(stock.live))
            ));
        }
        if let Some(held) = stock.held {
            let spare = if has_pool {
                "the allocator's cache, which is reused"
            } else {
                "the program and freed memory"
            };
            verdict.findings.push(format!(
                "Of stock's {} {held_name}, {} is not alive: {spare}.",
                bytes(held),
                bytes(held.saturating_sub(stock.live))
            ));
        }
        let fresh = end_of(FRESH.name)
            .filter(|(_, fresh)| fresh.blocks == stock.blocks)
            .and_then(|(_, fresh)| fresh.held);
        if let (Some(held), Some(fresh)) = (stock.held, fresh) {
            verdict.findings.push(format!(
                "The same generation in a fresh process has {} {held_name}: growing into it costs {} in fragmentation.",
                bytes(fresh),
                bytes(held.saturating_sub(fresh))
            ));
            // The thread's complaint in either form: the history costs half as much again.
            verdict.outcome = (stock.leaks() || 2 * held > 3 * fresh).into();
        }
    }
    verdict.table = Some(table).filter(|table| !table.rows.is_empty());
    verdict
}

pub fn of_candidate(evidence: &Evidence) -> Verdict {
    let mut verdict = Verdict::default();
    let Some(stock) = evidence.finished("stock") else { return verdict };
    if let (Some(kept), Some(peak)) = (Evidence::kept_for_backward(stock), stock.run.peak_bytes) {
        verdict.findings.push(format!(
            "One candidate keeps {} of activations, {} of its {} peak.",
            bytes(kept),
            percent(kept, peak),
            bytes(peak)
        ));
    }
    let steps = stock.run.steps_done.unwrap_or(0);
    let after = |step| Evidence::live(stock, step, Phase::Optimizer);
    if let (Some(first), Some(last), true) = (after(1), after(steps), steps > 1) {
        verdict.findings.push(format!(
            "Live bytes go from {} after the first step to {} after the last.",
            bytes(first),
            bytes(last)
        ));
        verdict.outcome = (last > first + first / 20 + (1 << 20)).into();
    }
    verdict
}
