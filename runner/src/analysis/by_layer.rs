//! Several backends' or variants' figures for the same modules.

use super::grouped;
use super::modules::{self, Group};
use super::summary::{Summary, label};
use burn_meter::ledger::{LayerRow, unpack_layers};
use burn_meter::rows::median;
use burn_meter::{Phase, Record};
use std::collections::HashMap;

/// The row of the update, which is no layer's but part of the step's time.
const OPTIMIZER: &str = "the optimizer's step";

pub struct Row {
    pub name: String,
    /// For each side. `None` where that has no such layers.
    pub figures: Vec<Option<LayerRow>>,
}

pub struct Comparison {
    pub sides: Vec<String>,
    /// The largest difference first.
    pub rows: Vec<Row>,
}

pub fn saved(layer: &LayerRow) -> f64 {
    layer.kept_bytes as f64
}

pub fn workspace(layer: &LayerRow) -> f64 {
    layer.scratch_bytes as f64
}

pub fn time(layer: &LayerRow) -> f64 {
    layer.forward_ms.unwrap_or(0.0) + layer.backward_ms.unwrap_or(0.0)
}

impl Row {
    pub fn figure(&self, side: usize, of: fn(&LayerRow) -> f64) -> f64 {
        self.figures[side].as_ref().map_or(0.0, of)
    }

    fn spread(&self, of: fn(&LayerRow) -> f64) -> f64 {
        let all = || (0..self.figures.len()).map(|side| self.figure(side, of));
        let most = all().fold(0.0, f64::max);
        if self.figures.len() > 1 { most - all().fold(most, f64::min) } else { most }
    }
}

/// The bytes are the first run's, and each time is the median of the runs'.
fn layers_of(summary: &Summary, records: &[Record]) -> Vec<LayerRow> {
    let with_optimizer = |record: &Record| {
        let layers = modules::without_segments(&unpack_layers(&record.run.layers));
        let is_timed = layers.iter().any(|layer| layer.forward_ms.is_some());
        let last_update = record.phases.iter().rfind(|row| row.phase == Phase::Optimizer);
        let update = last_update.map(|row| LayerRow {
            name: OPTIMIZER.to_owned(),
            scratch_bytes: row.peak_bytes.zip(row.live_bytes).map_or(0, |(peak, live)| {
                peak.saturating_sub(live.max(live_before(record, row.step)))
            }),
            backward_ms: row.time_ms.filter(|_| is_timed),
            launches: row.launches,
            ..Default::default()
        });
        Vec::from_iter(layers.into_iter().chain(update))
    };
    let is_own = |record: &&Record| {
        !record.run.layers.is_empty()
            && summary.finished().any(|run| run.run_id == record.run.run_id)
    };
    let runs = Vec::from_iter(records.iter().filter(is_own).map(with_optimizer));
    let typical = |(at, first): (usize, &LayerRow)| {
        let alike =
            || runs.iter().filter_map(|run| run.get(at)).filter(|own| own.name == first.name);
        let time = |of: fn(&LayerRow) -> Option<f64>| median(alike().filter_map(of).collect());
        LayerRow {
            forward_ms: time(|own| own.forward_ms),
            backward_ms: time(|own| own.backward_ms),
            ..first.clone()
        }
    };
    runs.first().into_iter().flatten().enumerate().map(typical).collect()
}

/// What was alive when a step's backward pass ended.
fn live_before(record: &Record, step: u32) -> u64 {
    let backward =
        record.phases.iter().find(|row| (row.step, row.phase) == (step, Phase::Backward));
    backward.and_then(|row| row.live_bytes).unwrap_or(0)
}

impl Comparison {
    fn new(sides: &[(&Summary, Vec<LayerRow>)], depth: Option<usize>) -> Self {
        let all = sides.iter().flat_map(|(_, layers)| {
            layers.iter().map(|layer| &*layer.name).zip(modules::weights(layers))
        });
        let by_name = grouped(all, |(name, _)| *name);
        let names = Vec::from_iter(by_name.iter().map(|own| own[0].0));
        let weights = Vec::from_iter(
            by_name.iter().map(|own| own.iter().map(|(_, weight)| weight).sum::<f64>()),
        );
        let found = Vec::from_iter(sides.iter().map(|(_, layers)| {
            HashMap::<_, _>::from_iter(layers.iter().map(|layer| (&*layer.name, layer)))
        }));
        let row = |group: Group| {
            let of_side = |found: &HashMap<&str, &LayerRow>| {
                let own = Vec::from_iter(
                    group.members.iter().filter_map(|at| found.get(names[*at]).copied()),
                );
                (!own.is_empty()).then(|| LayerRow::sum(group.name.clone(), &own))
            };
            Row { name: group.label(), figures: found.iter().map(of_side).collect() }
        };
        let rows = modules::groups(&names, &weights, depth).into_iter().map(row).collect();
        let mut comparison =
            Self { sides: sides.iter().map(|(summary, _)| label(summary.first())).collect(), rows };

        // Bytes count as a share of the peak, and times as a share of the step.
        let peak = sides
            .iter()
            .filter_map(|(summary, _)| summary.bytes(|run| run.peak_bytes))
            .max()
            .unwrap_or(0)
            .max(1) as f64;
        let step = (0..sides.len()).map(|side| comparison.total(side, time)).fold(1e-9, f64::max);
        let time_counts = f64::from(comparison.is_timed());
        let difference = |row: &Row| {
            let in_bytes = row.spread(saved).max(row.spread(workspace)) / peak;
            in_bytes.max(time_counts * row.spread(time) / step)
        };
        comparison.rows.sort_by(|a, b| difference(b).total_cmp(&difference(a)));
        comparison
    }

    pub fn total(&self, side: usize, of: fn(&LayerRow) -> f64) -> f64 {
        self.rows.iter().map(|row| row.figure(side, of)).sum()
    }

    /// Whether every side has times for its layers. A user's own loop may have none.
    pub fn is_timed(&self) -> bool {
        (0..self.sides.len()).all(|side| self.total(side, time) > 0.0)
    }

    /// Between the sides with the most and the least of a figure.
    pub fn gap(&self, of: fn(&LayerRow) -> f64) -> Option<Gap<'_>> {
        const ENOUGH: f64 = 0.8;
        const MOST_NAMED: usize = 4;
        /// A smaller gap is noise or rounding.
        const LEAST_SHARE: f64 = 0.05;
        let by_total = |a: &usize, b: &usize| self.total(*a, of).total_cmp(&self.total(*b, of));
        let (high, low) =
            ((0..self.sides.len()).max_by(by_total)?, (0..self.sides.len()).min_by(by_total)?);
        let amount = Some(self.total(high, of) - self.total(low, of))
            .filter(|gap| *gap > LEAST_SHARE * self.total(high, of))?;
        let mut excesses = Vec::from_iter(
            self.rows.iter().map(|row| (&*row.name, row.figure(high, of) - row.figure(low, of))),
        );
        excesses.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut gap = Gap {
            high: &self.sides[high],
            low: &self.sides[low],
            amount,
            layers: Vec::new(),
            explained: 0.0,
        };
        for (name, excess) in excesses.into_iter().take(MOST_NAMED) {
            if gap.explained < ENOUGH * amount {
                gap.layers.push(name);
                gap.explained += excess;
            }
        }
        Some(gap)
    }
}

pub struct Gap<'a> {
    pub high: &'a str,
    pub low: &'a str,
    pub amount: f64,
    /// The few that account for most of it, and how much that is.
    pub layers: Vec<&'a str>,
    pub explained: f64,
}

/// One for each scenario, size and variant. Where there is one backend, its variants are the sides.
pub fn comparisons(
    summaries: &[Summary],
    records: &[Record],
    depth: Option<usize>,
) -> Vec<Comparison> {
    let sides = summaries
        .iter()
        .map(|summary| (summary, layers_of(summary, records)))
        .filter(|(_, layers)| !layers.is_empty());
    let mut all = Vec::new();
    for of_net in
        grouped(sides, |(summary, _)| (&summary.first().scenario, &summary.first().settings))
    {
        let count = of_net.len();
        let by_variant = grouped(of_net, |(summary, _)| &summary.first().variant);
        let tables = if by_variant.len() == count {
            vec![by_variant.into_iter().flatten().collect()]
        } else {
            by_variant
        };
        all.extend(tables.iter().map(|sides: &Vec<_>| Comparison::new(sides, depth)));
    }
    all
}
