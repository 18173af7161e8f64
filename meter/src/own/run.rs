//! Folds an own loop's events, and diagnoses it.

use super::attribution::{Traced, piled_up};
use super::growth::History;
use crate::diagnosis::{Diagnosis, Kept};
use crate::environment::blank_run;
use crate::event::Event;
use crate::fold::{Fold, set_first_step_apart};
use crate::lines::{sampler, symbols::Symbols};
use crate::trace::{Breakdown, Kind, Mark};
use crate::{Record, Status};
use burn_repro_results::Position;
use std::time::Instant;

const NO_LINES: &str = "This build has no line tables, so functions stand in for lines. Add `debug = \"line-tables-only\"` to its profile in Cargo.toml.";
const ON_GPU: &str = "A GPU's pools do not say who allocated. A run on flex, the CPU backend, names the lines and what they keep.";
const NOT_NAMED: &str = "The run ended before its latest lines were looked up.";

/// What the user has said about the run.
#[derive(Clone, Debug, Default)]
pub(crate) struct Identity {
    pub name: String,
    pub variant: String,
    pub settings: String,
    pub memory_limit: Option<u64>,
}

pub(super) struct OwnRun {
    pub fold: Fold,
    pub position: Position,
    history: History,
    symbols: Symbols,
    /// The highest level outside any phase, from the first step on.
    outside_peak: Option<u64>,
    step_began: Option<Instant>,
}

impl OwnRun {
    pub fn new(identity: &Identity) -> Self {
        let mut run = blank_run();
        (run.scenario, run.variant, run.settings) =
            (identity.name.clone(), identity.variant.clone(), identity.settings.clone());
        run.memory_limit_bytes = identity.memory_limit;
        let (fold, position) = (Fold::new(run), Position::default());
        Self {
            fold,
            position,
            history: History::default(),
            symbols: Symbols::default(),
            outside_peak: None,
            step_began: None,
        }
    }

    pub fn apply(&mut self, event: &Event) {
        let at = &mut self.position;
        match event {
            Event::PhaseStarted { phase, .. } => at.phase = Some(*phase),
            Event::PhaseEnded { reading, .. } => {
                (at.phase, at.peak_bytes) = (None, at.peak_bytes.max(reading.peak_bytes))
            }
            Event::StepStarted { step } => {
                (at.step, at.is_in_step, self.step_began) = (*step, true, Some(Instant::now()));
                sampler::begin_step(*step);
            }
            Event::StepEnded { .. } => {
                at.is_in_step = false;
                sampler::end_step(self.step_began.map(|began| began.elapsed()).unwrap_or_default());
            }
            Event::Mark { mark, level } => {
                if at.phase.is_none() && at.step > 0 && level.peak > 0 {
                    self.outside_peak = self.outside_peak.max(Some(level.peak));
                }
                match mark {
                    Mark::StepStart { step } => self.history.begin_step(*step, level.live),
                    Mark::StepEnd => self.history.end_step(at.step, level.live),
                    _ => {}
                }
            }
            _ => {}
        }
        self.fold.apply(event);
        if matches!(event, Event::PhaseEnded { .. } | Event::StepEnded { .. }) {
            self.fold.thin();
        }
    }

    pub fn held_between_steps(&self) -> Option<u64> {
        self.history.after_latest_step()
    }

    pub fn grows(&self) -> bool {
        self.history.growth().is_some()
    }

    /// The innermost line of the user's on this thread's stack.
    pub fn current_line(&mut self) -> Option<String> {
        sampler::with_stack(|stack| {
            self.symbols.learn([stack].into_iter());
            self.symbols.origin(stack)?.places.into_iter().next()
        })
    }

    /// `fold` is this run's, perhaps with a failure. Looking up new lines takes a moment.
    pub fn record(&mut self, fold: Fold, looks_up_lines: bool) -> Record {
        let mut record = fold.finish();
        let is_tuned = record.run.reserved_bytes.is_some() && cfg!(feature = "autotune");
        if is_tuned {
            set_first_step_apart(&mut record);
        }
        let run = &mut record.run;
        run.steps = Some(self.position.step);
        if self.outside_peak > run.peak_bytes && !is_tuned {
            (run.peak_bytes, run.peak_phase) = (self.outside_peak, None);
        }
        if run.status != Status::Ok {
            self.position.place_failure(run);
        }
        if run.peak_bytes.is_none() {
            return record;
        }
        let diagnosis = self.diagnose(&record, looks_up_lines);
        let run = &mut record.run;
        // The ledger takes whatever a step leaves behind for a graph.
        let kept = diagnosis.growth.as_ref().map(|growth| growth.kept);
        let is_no_graph = kept
            .map_or(self.position.step > 16, |kept| kept.is_some_and(|kept| kept != Kept::Graph));
        if let Some(mut breakdown) =
            serde_json::from_str::<Breakdown>(&run.breakdown).ok().filter(|_| is_no_graph)
        {
            breakdown.rebook(Kind::EarlierGraphs, Kind::Other);
            run.breakdown = serde_json::to_string(&breakdown).unwrap_or_default();
        }
        run.diagnosis = serde_json::to_string(&diagnosis).unwrap_or_default();
        record
    }

    fn diagnose(&mut self, Record { run, .. }: &Record, looks_up_lines: bool) -> Diagnosis {
        let mut diagnosis = Diagnosis { growth: self.history.growth(), ..Default::default() };
        let samples = sampler::now_and_at_peak();
        if let Some(growth) = diagnosis
            .growth
            .as_mut()
            .filter(|growth| growth.until_step.is_none() && run.status != Status::Oom)
        {
            let of_host = || {
                Some(crate::host::available_memory()? + growth.to_bytes)
                    .filter(|_| samples.is_some())
            };
            let steps_to = |limit: u64| {
                (limit, limit.saturating_sub(run.peak_bytes.unwrap_or(0)) / growth.bytes_per_step)
            };
            growth.limit = run.memory_limit_bytes.or_else(of_host).map(steps_to);
        }
        let Some([alive, at_peak]) = samples else {
            diagnosis.gaps.push(ON_GPU.to_owned());
            return diagnosis;
        };
        let piled = diagnosis
            .growth
            .as_ref()
            .map(|growth| piled_up(&alive, growth, self.position.step))
            .unwrap_or_default();
        let highest = if run.status == Status::Oom { alive } else { at_peak };
        if looks_up_lines {
            self.symbols.learn(piled.iter().chain(&highest).map(|sample| &*sample.stack));
        }
        let [piled, highest] =
            [&piled, &highest].map(|samples| Traced::new(samples, &self.symbols));
        diagnosis.gaps.extend((piled.is_none() || highest.is_none()).then(|| NOT_NAMED.to_owned()));
        diagnosis.gaps.extend(
            highest.as_ref().filter(|traced| traced.lacks_lines()).map(|_| NO_LINES.to_owned()),
        );
        diagnosis.lines = highest.map(|traced| traced.lines(1.0)).unwrap_or_default();
        if let Some((traced, growth)) = piled.zip(diagnosis.growth.as_mut()) {
            traced.explain(growth);
        }
        diagnosis
    }
}
