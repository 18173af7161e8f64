//! What fits a budget, and the commands that run it.

use super::{breakdown, cell, document::Document};
use crate::engine::Backend;
use crate::planning::{Goal, Inexact, Point, Within};
use crate::shell;
use burn_repro_model::text::{bytes, count};
use burn_repro_model::{Table, Variant};
use burn_repro_plan::budget::{Choice, Largest};
use serde_json::{Value, json};

pub struct Budget<'a> {
    /// Its name or path, for the commands.
    pub scenario: &'a str,
    pub backend: Backend,
    pub goal: &'a Goal,
    pub within: &'a Within,
}

impl Budget<'_> {
    fn flags(&self, variant: &str, assignments: &[String]) -> String {
        let Goal { is_quick, assignments: given, steps, .. } = self.goal;
        let mut flags = vec!["--variant".to_owned(), variant.to_owned()];
        flags.extend(is_quick.then(|| "--quick".to_owned()));
        flags.extend(steps.iter().flat_map(|steps| ["--steps".to_owned(), steps.to_string()]));
        let key = |assignment: &str| assignment.split('=').next().map(|key| key.trim().to_owned());
        let stays = |old: &&String| assignments.iter().all(|new| key(new) != key(old));
        let all = given.iter().filter(stays).chain(assignments);
        flags.extend(all.flat_map(|assignment| ["--set".to_owned(), assignment.clone()]));
        shell::line(flags)
    }

    fn flags_of_largest(&self, variant: &str, Largest { size, assignments }: &Largest) -> String {
        self.flags(variant, &[&[format!("{}={size}", self.goal.key)], &assignments[..]].concat())
    }

    fn command(&self, flags: &str) -> String {
        shell::run(self.scenario, &format!("--backend {} {flags}", self.backend))
    }

    pub fn show(&self, document: &mut Document, has_the_key: bool) {
        let (is_gpu, size) = (self.backend.is_cubecl(), bytes(self.goal.bytes));
        document.subheading(if is_gpu {
            format!("On a card of {size}")
        } else {
            format!("Within {size}")
        });
        if has_the_key {
            document.list(self.largest_sizes());
        }
        let Within { curve, choice: Choice { assignments, prediction, need }, fits, .. } =
            self.within;
        if curve.len() > 1 {
            document.table(curve_table(curve, is_gpu));
        }
        document.paragraph(match (fits, need) {
            (true, _) => format!(
                "At the sizes as given, the quickest that fits should peak at {}:",
                bytes(prediction.peak())
            ),
            (false, Some(need)) => format!(
                "Nothing fits at the sizes as given. With a safety margin, the floor is {}{}.",
                if is_gpu { "a card of " } else { "" },
                bytes(*need)
            ),
            (false, None) => "Nothing fits at the sizes as given: at every setting, one buffer is \
                above the adapter's limit."
                .to_owned(),
        });
        if !fits {
            breakdown::by_kind(document, &prediction.breakdown, None);
        }
        document.code("sh", self.command(&self.flags(Variant::LEAN.name, assignments)));
        let line = |Inexact { assignments, needs_bytes }: &Inexact| {
            format!("`--set {}` needs {}", assignments.join(" --set "), bytes(*needs_bytes))
        };
        if !self.within.inexact.is_empty() {
            document.paragraph("With any of these added it would fit. They are inexact, since they change what is computed or trained:");
            document.list(self.within.inexact.iter().map(line).collect());
        }
    }

    fn largest_sizes(&self) -> Vec<String> {
        let (key, Within { stock, lean_by_default, lean, .. }) = (&self.goal.key, self.within);
        let what = if key == "batch" { key.to_owned() } else { format!("value of `{key}`") };
        let line = |variant: &str, largest: &Option<Largest>| match largest {
            Some(Largest { size, .. }) => {
                format!("The largest {what} for {variant} is {}.", count(*size))
            }
            None => format!("No {what} fits for {variant}."),
        };
        let mut lines = vec![line(Variant::STOCK.name, stock), line(Variant::LEAN.name, lean)];
        if let Some(largest) = lean.as_ref().filter(|largest| !largest.assignments.is_empty()) {
            let command = self.command(&self.flags_of_largest(Variant::LEAN.name, largest));
            lines[1] += &format!(" It takes these settings: `{command}`");
            lines.extend(
                (key == "batch").then(|| line("lean with its default settings", lean_by_default)),
            );
        }
        lines
    }

    pub fn json(&self) -> Value {
        let Within { stock, lean_by_default, lean, curve, choice, fits, inexact } = self.within;
        let size = |largest: &Option<Largest>| largest.as_ref().map(|largest| largest.size);
        let flags = |variant: Variant, largest: &Option<Largest>| {
            largest.as_ref().map(|largest| self.flags_of_largest(variant.name, largest))
        };
        let by_default = json!({ "stock": size(stock), "lean": size(lean_by_default) });
        json!({
            "bytes": self.goal.bytes,
            "over": self.goal.key,
            "largest": { "stock": size(stock), "lean": size(lean) },
            "largest_flags": { "stock": flags(Variant::STOCK, stock), "lean": flags(Variant::LEAN, lean) },
            "largest_batch": (self.goal.key == "batch").then_some(&by_default),
            "fits": fits,
            "flags": self.flags(Variant::LEAN.name, &choice.assignments),
            "peak_bytes": choice.prediction.peak(),
            "needs_bytes": choice.need,
            "by_kind": choice.prediction.breakdown.by_kind,
            "curve": curve,
            "inexact": inexact,
        })
    }
}

fn curve_table(points: &[Point], is_gpu: bool) -> Table {
    let mut table = Table::new(&["lean with", "peak", "work", "card"][..3 + usize::from(is_gpu)]);
    for Point { set, peak_bytes, needs_bytes, extra_work } in points {
        let work = extra_work
            .map_or_else(|| "unknown".to_owned(), |share| format!("+{:.0}%", 100.0 * share));
        let card = is_gpu.then(|| cell(*needs_bytes, bytes));
        table.rows.push([set.clone(), bytes(*peak_bytes), work].into_iter().chain(card).collect());
    }
    table
}
