//! Repeated runs as one row.

use super::{grouped, is_own_loop};
use burn_meter::rows::median;
use burn_meter::{Record, RunRow, Status};
use std::collections::BTreeSet;

/// Runs that differ in nothing but when they ran.
pub struct Summary<'a> {
    pub runs: Vec<&'a RunRow>,
}

/// A median, and the range of what it was taken from.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    /// Other programs had the processor during every run, so no ratio may rest on it.
    pub was_busy: bool,
}

impl Timing {
    /// Whether the two ranges overlap. A single sample has no range, so it gets 10% either way.
    pub fn is_within_noise_of(&self, other: &Self) -> bool {
        let range =
            |t: &Self| if t.min == t.max { (t.min * 0.9, t.max * 1.1) } else { (t.min, t.max) };
        let (own, other) = (range(self), range(other));
        own.0 <= other.1 && other.0 <= own.1
    }
}

pub fn label(run: &RunRow) -> String {
    format!("{}/{}", run.backend, run.variant)
}

pub fn summarise<'a>(records: impl IntoIterator<Item = &'a Record>) -> Vec<Summary<'a>> {
    let key = |run: &&'a RunRow| {
        let texts = [
            &run.scenario,
            &run.settings,
            &run.scenario_file,
            &run.variant,
            &run.backend,
            &run.dtype,
        ];
        let build = [
            &run.device,
            &run.cpu,
            &run.driver,
            &run.features,
            &run.framework_version,
            &run.git_commit,
        ];
        (
            texts,
            build,
            run.params.filter(|_| is_own_loop(run)),
            run.threads,
            run.steps,
            run.memory_limit_bytes,
        )
    };
    grouped(records.into_iter().map(|record| &record.run), key)
        .into_iter()
        .flat_map(by_peak)
        .map(|runs| Summary { runs })
        .collect()
}

/// A loop of the user's own may have changed in ways that its row does not say. Its peak tells.
fn by_peak(mut runs: Vec<&RunRow>) -> Vec<Vec<&RunRow>> {
    if !is_own_loop(runs[0]) {
        return vec![runs];
    }
    runs.sort_by_key(|run| run.peak_bytes);
    let mut lowest = runs[0].peak_bytes.unwrap_or(0);
    let mut groups = grouped(
        runs.into_iter().map(|run| {
            let peak = run.peak_bytes.unwrap_or(0);
            lowest = if peak - lowest > lowest / 20 { peak } else { lowest };
            (lowest, run)
        }),
        |(lowest, _)| *lowest,
    );
    groups.sort_by_key(|group| &group[0].1.run_id);
    groups.into_iter().map(|group| group.into_iter().map(|(_, run)| run).collect()).collect()
}

impl<'a> Summary<'a> {
    pub fn first(&self) -> &'a RunRow {
        self.runs[0]
    }

    pub fn finished(&self) -> impl Iterator<Item = &'a RunRow> {
        self.runs.iter().copied().filter(|run| run.status == Status::Ok)
    }

    pub fn failure(&self) -> Option<&'a RunRow> {
        self.runs.iter().copied().find(|run| run.status != Status::Ok)
    }

    /// The highest of the finished runs.
    pub fn bytes(&self, column: fn(&RunRow) -> Option<u64>) -> Option<u64> {
        self.finished().filter_map(column).max()
    }

    /// The finished runs that had the machine to themselves, or else all of them.
    fn timed(&self) -> impl Iterator<Item = &'a RunRow> {
        let has_quiet_run = self.finished().any(|run| !run.was_busy());
        self.finished().filter(move |run| !has_quiet_run || !run.was_busy())
    }

    pub fn first_step(&self) -> Option<f64> {
        median(self.timed().filter_map(|run| run.first_step_ms).collect())
    }

    pub fn step(&self) -> Option<Timing> {
        Some(Timing {
            median: median(self.timed().filter_map(|run| run.step_ms).collect())?,
            min: self.timed().filter_map(|run| run.step_ms_min.or(run.step_ms)).reduce(f64::min)?,
            max: self.timed().filter_map(|run| run.step_ms_max.or(run.step_ms)).reduce(f64::max)?,
            was_busy: self.timed().all(RunRow::was_busy),
        })
    }

    /// Each warning of its runs once.
    pub fn warnings(&self) -> Vec<String> {
        let all = self.runs.iter().flat_map(|run| run.warnings.lines());
        let others = all.filter(|line| !line.starts_with(RunRow::BUSY));
        let busy = self.finished().filter(|run| run.was_busy()).count();
        let about_busy = match self.finished().count() {
            _ if busy == 0 => None,
            all if all == busy => Some("so its times are too long and have no ratio".to_owned()),
            all => Some(format!("so the times of {busy} of its {all} runs are left out")),
        };
        let distinct = grouped(others, |line| *line).into_iter().map(|equal| equal[0].to_owned());
        distinct.chain(about_busy.map(|text| format!("{}, {text}", RunRow::BUSY))).collect()
    }
}

/// Where rows of one scenario are not like for like.
pub fn warnings(summaries: &[Summary]) -> Vec<String> {
    let mut warnings = Vec::new();
    let own = summaries.iter().map(Summary::first).filter(|run| is_own_loop(run));
    for alike in grouped(own, |run| (&run.scenario, &run.settings, label(run)))
        .iter()
        .filter(|alike| alike.len() > 1)
    {
        warnings.push(format!(
            "warning: runs of {} {} differ though their settings are the same, so they are {} rows; `variant` and `setting` of `Meter::builder` name the difference",
            alike[0].scenario, label(alike[0]), alike.len()
        ));
    }
    for runs in grouped(summaries.iter().map(Summary::first), |run| run.scenario.clone()) {
        let mut differs = |what: &str, runs: &[&RunRow], column: fn(&RunRow) -> String| {
            let values: BTreeSet<String> = runs.iter().map(|run| column(run)).collect();
            let mut shown: Vec<&str> = values.iter().map(String::as_str).take(4).collect();
            shown.extend((values.len() > 4).then_some("…"));
            if values.len() > 1 {
                warnings.push(format!(
                    "warning: rows of {} differ in {what}: {}",
                    runs[0].scenario,
                    shown.join(" | ")
                ));
            }
        };
        differs("sizes, so each size has its own table", &runs, |run| run.settings.clone());
        differs("hardware", &runs, |run| run.cpu.clone());
        let started: Vec<&RunRow> =
            runs.iter().copied().filter(|run| run.threads.is_some()).collect();
        differs("threads", &started, |run| run.threads.unwrap_or(0).to_string());
        for on_backend in grouped(started.into_iter().filter(|run| run.device != run.cpu), |run| {
            run.backend.clone()
        }) {
            differs("hardware", &on_backend, |run| run.device.clone());
        }
    }
    warnings
}
