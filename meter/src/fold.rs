//! Folds a stream of events into a record.

use crate::card::{Card, CardUse, Occupancy};
use crate::event::{Event, Platform, Reading};
use crate::failure::Failure;
use crate::privacy::scrub;
use crate::trace::Ledger;
use crate::{Phase, PhaseRow, Record, RunRow, Status};
use burn_repro_results::SCHEMA;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeBounds;

#[derive(Clone, Debug)]
pub struct Fold {
    record: Record,
    /// The row of the latest phase to begin.
    current: Option<usize>,
    /// Of the later steps, those that this divides keep their rows.
    stride: u32,
    card: Option<Card>,
    /// Empty unless the run is traced.
    pub ledger: Ledger,
}

impl Fold {
    pub fn new(mut run: RunRow) -> Self {
        run.steps_done = Some(0);
        Self {
            record: Record::new(run, Vec::new()),
            current: None,
            stride: 1,
            card: None,
            ledger: Ledger::default(),
        }
    }

    pub fn status(&self) -> Status {
        self.record.run.status
    }

    pub fn apply(&mut self, event: &Event) {
        match event {
            Event::Started(platform) => self.place(platform.clone()),
            Event::Params { count } => {
                self.record.run.params = self.record.run.params.max(Some(*count));
            }
            Event::PhaseStarted { step, phase } => self.begin(*step, *phase),
            Event::PhaseEnded { time_ms, reading } => self.measure(*time_ms, reading),
            Event::PhaseCut { reading } => self.measure(None, reading),
            Event::Mark { mark, level } => self.ledger.apply(mark, level),
            Event::CacheReleased(held) => match &mut self.ledger.card {
                Some(card) => card.after_drop_bytes = Some(held.cache_bytes),
                None => self.note_card(*held),
            },
            Event::Loss { value } => {
                let run = &mut self.record.run;
                run.loss = value.parse().ok();
                if run.loss.is_some_and(|loss| !loss.is_finite()) {
                    run.warn("a loss was NaN or infinite; the memory holds, but the model did not train and the times may differ");
                }
            }
            Event::StepEnded { step } => self.record.run.steps_done = Some(*step),
            Event::Setting { text } => {
                let config = &mut self.record.run.runtime_config;
                *config = format!("{config} {text}").trim().to_owned();
            }
            Event::Warning { text } => self.record.run.warn(&scrub(text)),
            Event::Failed(failure) => self.fail(failure),
            Event::StepStarted { .. }
            | Event::Stage { .. }
            | Event::Loaded
            | Event::Answer { .. }
            | Event::Idle { .. }
            | Event::Finished => {}
        }
    }

    /// Bounds the memory that a long run takes. It keeps the first steps, the latest, the one with the
    /// peak, and evenly spaced ones between.
    pub(crate) fn thin(&mut self) {
        const MOST_ROWS: usize = 4096;
        const FIRST_STEPS: u32 = 64;
        self.ledger.thin();
        let rows = &mut self.record.phases;
        let Some(current) = self
            .current
            .map(|at| (rows[at].step, rows[at].phase))
            .filter(|_| rows.len() > MOST_ROWS)
        else {
            return;
        };
        let peak = rows.iter().rev().max_by_key(|row| row.peak_bytes).map(|row| row.step);
        let is_kept = |step: u32, stride: u32| {
            step <= FIRST_STEPS
                || step.is_multiple_of(stride)
                || step == current.0
                || Some(step) == peak
        };
        while rows.len() > MOST_ROWS / 2 {
            rows.retain(|row| is_kept(row.step, self.stride));
            self.stride *= if rows.len() > MOST_ROWS / 2 { 2 } else { 1 };
        }
        self.current = rows.iter().rposition(|row| (row.step, row.phase) == current);
    }

    /// A failure that ends the run now, with `live` bytes in use. Its place is left to the caller.
    pub(crate) fn fail_with(&mut self, failure: &Failure, live: Option<u64>) {
        if self.status() == Status::Ok {
            self.fail(failure);
            (self.record.run.failed_step, self.record.run.failed_phase) = (None, None);
            live.filter(|_| failure.status == Status::Oom)
                .into_iter()
                .for_each(|live| self.ledger.ran_out(live));
        }
    }

    /// Takes the times of `steps` from another pass, and forgets them where that has none.
    pub fn adopt_times(&mut self, timed: &Fold, steps: impl RangeBounds<u32>) {
        let rows: HashMap<_, _> =
            timed.record.phases.iter().map(|row| ((row.step, row.phase), row)).collect();
        for row in self.record.phases.iter_mut().filter(|row| steps.contains(&row.step)) {
            let other = rows.get(&(row.step, row.phase));
            (row.time_ms, row.cpu_ms, row.compiles) =
                other.map_or((None, None, None), |row| (row.time_ms, row.cpu_ms, row.compiles));
        }
    }

    /// Books as tuning what an earlier pass in the same process needed beyond this one.
    pub fn adopt_tuning(&mut self, cold: &Fold) {
        let [cold, warm] = [&cold.record, &self.record].map(|record| highest(&record.phases));
        self.record.run.tuning_bytes = cold.filter(|_| cold > warm);
    }

    /// Takes any failure, warnings and process figure from a pass that ran without the memory probe.
    pub fn adopt_outcome(&mut self, timed: &Fold) {
        let (run, timed) = (&mut self.record.run, &timed.record.run);
        run.process_bytes = timed.process_bytes.or(run.process_bytes);
        timed.warnings.lines().for_each(|text| run.warn(text));
        if timed.status != Status::Ok {
            run.status = timed.status;
            run.error = format!("{} (in the timed pass)", timed.error);
            run.failed_step = timed.failed_step;
            run.failed_phase = timed.failed_phase;
            run.steps_done = timed.steps_done;
        }
    }

    pub fn finish(self) -> Record {
        let Record { mut run, mut phases, .. } = self.record;
        if let Some(found) = self.ledger.breakdown() {
            run.layers = crate::trace::pack(&found.layers);
            run.breakdown = serde_json::to_string(&found.abridged()).unwrap_or_default();
        }
        for row in &mut phases {
            row.run_id.clone_from(&run.run_id);
            [row.time_ms, row.cpu_ms] = [row.time_ms, row.cpu_ms].map(|ms| ms.map(to_microseconds));
        }
        find_peak(&mut run, &phases);
        run.reserved_bytes = phases.iter().filter_map(|row| row.reserved_bytes).max();

        let (mut times, done) = (BTreeMap::<u32, f64>::new(), run.steps_done.unwrap_or(0));
        for row in phases.iter().filter(|row| row.phase != Phase::Teardown && row.step <= done) {
            if let Some(time) = row.time_ms {
                let total = times.entry(row.step).or_default();
                *total = to_microseconds(*total + time);
            }
        }
        run.first_step_ms = times.get(&1).copied();
        let compiling: HashSet<u32> =
            phases.iter().filter(|row| row.compiles > Some(0)).map(|row| row.step).collect();
        let timed = times.split_off(&2).into_iter();
        let (unsteady, later): (Vec<_>, Vec<_>) =
            timed.partition(|(step, _)| compiling.contains(step));
        let later: Vec<f64> = later.into_iter().map(|(_, time)| time).collect();
        if later.is_empty() && !unsteady.is_empty() {
            run.warn("every step compiled kernels, so none was steady; run more steps");
        }
        if run.status == Status::Ok
            && let Some((tuning, limit)) = run.tuning_bytes.zip(run.memory_limit_bytes)
            && tuning > limit
        {
            run.warn("tuning took more than the limit; a card of that size would probe with less, and pass over the kernels that do not fit");
        }
        warn_of_a_busy_machine(&mut run, &phases);
        run.step_ms_min = later.iter().copied().reduce(f64::min);
        run.step_ms_max = later.iter().copied().reduce(f64::max);
        run.step_ms = median(later).map(to_microseconds);
        Record::new(run, phases)
    }

    fn note_card(&mut self, held: Occupancy) {
        self.ledger.card = self.card.map(|card| CardUse {
            held: Occupancy { context_bytes: card.context(), ..held },
            after_drop_bytes: None,
            is_context_measured: card.measured_context.is_some(),
        });
    }

    fn place(&mut self, platform: Platform) {
        self.card = platform.card;
        let run = &mut self.record.run;
        run.device = if platform.device.is_empty() { run.cpu.clone() } else { platform.device };
        run.backend = platform.backend;
        run.driver = platform.driver;
        run.dtype = platform.dtype;
        run.framework_version = platform.framework_version;
        run.features = platform.features;
        run.memory_source = platform.memory_source;
        run.runtime_config = platform.runtime_config;
        run.threads = platform.threads;
    }

    fn begin(&mut self, step: u32, phase: Phase) {
        let rows = &mut self.record.phases;
        let this_step = rows.iter().enumerate().rev().take_while(|(_, row)| row.step == step);
        let earlier = this_step.filter(|(_, row)| row.phase == phase).map(|(at, _)| at).next();
        self.current = Some(earlier.unwrap_or_else(|| {
            let row = rows.push_mut(PhaseRow::default());
            (row.step, row.phase, row.schema) = (step, phase, SCHEMA);
            rows.len() - 1
        }));
    }

    fn measure(&mut self, time_ms: Option<f64>, reading: &Reading) {
        let run = &mut self.record.run;
        run.process_bytes = run.process_bytes.max(reading.process_peak_bytes);
        run.tuning_bytes = run.tuning_bytes.max(reading.tuning_bytes);
        let Some(row) = self.current.map(|at| &mut self.record.phases[at]) else { return };
        if let Some(time) = time_ms {
            *row.time_ms.get_or_insert(0.0) += time;
        }
        if let Some(launches) = reading.launches {
            *row.launches.get_or_insert(0) += launches;
        }
        if let Some(compiles) = reading.compiles {
            *row.compiles.get_or_insert(0) += compiles;
        }
        if let Some(time) = reading.cpu_ms.filter(|_| time_ms.is_some()) {
            *row.cpu_ms.get_or_insert(0.0) += time;
        }
        (row.live_bytes, row.pooled_bytes) = (reading.live_bytes, reading.pooled_bytes);
        row.process_bytes = reading.process_bytes;
        row.peak_bytes = row.peak_bytes.max(reading.peak_bytes);
        row.reserved_bytes = row.reserved_bytes.max(reading.reserved_bytes);
    }

    /// Only the first failure counts: later ones follow from it.
    fn fail(&mut self, failure: &Failure) {
        let run = &mut self.record.run;
        if run.status != Status::Ok {
            return;
        }
        let row = self.current.map(|at| &self.record.phases[at]);
        if let Some(live) = row
            .and_then(|row| row.live_bytes)
            .filter(|_| failure.status == Status::Oom && !self.ledger.spans.is_empty())
        {
            self.ledger.ran_out(live);
        }
        run.status = failure.status;
        run.error = scrub(&failure.error);
        if failure.status != Status::Skipped {
            run.failed_step = Some(row.map_or(0, |row| row.step));
            run.failed_phase = Some(row.map_or(Phase::Setup, |row| row.phase));
        }
    }
}

/// A CPU backend never waits, so time in which none of its threads ran went to other programs.
fn warn_of_a_busy_machine(run: &mut RunRow, phases: &[PhaseRow]) {
    const LEAST_MS: f64 = 100.0;
    let in_steps = phases.iter().filter(|row| !matches!(row.phase, Phase::Setup | Phase::Teardown));
    let timed = in_steps.filter_map(|row| row.time_ms.zip(row.cpu_ms));
    let (wall, cpu) = timed.fold((0.0, 0.0), |sums, row| (sums.0 + row.0, sums.1 + row.1));
    if matches!(run.backend.as_str(), "flex" | "pytorch") && wall > LEAST_MS && cpu < 0.8 * wall {
        let share = 100.0 * cpu / wall;
        run.warn(&format!("{}: the steps had a processor for {share:.0}% of their time, so the times are too long", RunRow::BUSY));
    }
}

fn highest(phases: &[PhaseRow]) -> Option<u64> {
    phases.iter().filter_map(|row| row.peak_bytes).max()
}

fn find_peak(run: &mut RunRow, phases: &[PhaseRow]) {
    run.peak_bytes = highest(phases);
    let first =
        run.peak_bytes.and_then(|peak| phases.iter().find(|row| row.peak_bytes == Some(peak)));
    run.peak_phase = first.map(|row| row.phase);
}

/// Where the tuner's launches cannot be told from the model's, the first step stands for them.
pub(crate) fn set_first_step_apart(Record { run, phases, .. }: &mut Record) {
    let (first, later) = phases.split_at(phases.partition_point(|row| row.step < 2));
    if later.is_empty() {
        return run.warn("the peak includes autotune's candidates; measure a second step");
    }
    if highest(first) > highest(later) {
        run.tuning_bytes = run.tuning_bytes.max(highest(first));
        find_peak(run, later);
        run.warn("the first step peaked higher than the later ones, which is taken to be tuning");
    }
}

fn to_microseconds(ms: f64) -> f64 {
    (ms * 1e3).round() / 1e3
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = *values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn phase(fold: &mut Fold, step: u32, phase: Phase, time_ms: f64, peak: u64) {
        let reading = Reading { peak_bytes: Some(peak), ..Default::default() };
        fold.apply(&Event::PhaseStarted { step, phase });
        fold.apply(&Event::PhaseEnded { time_ms: Some(time_ms), reading });
    }

    fn with_steps(times: &[f64]) -> Fold {
        let mut fold = Fold::new(RunRow::default());
        phase(&mut fold, 0, Phase::Setup, 500.0, 10);
        for (step, time) in (1..).zip(times) {
            phase(&mut fold, step, Phase::Forward, time / 4.0, 20);
            phase(&mut fold, step, Phase::Backward, time / 2.0, 30);
            phase(&mut fold, step, Phase::Forward, time / 4.0, 25);
            fold.apply(&Event::StepEnded { step });
        }
        fold
    }

    #[test]
    fn the_first_step_stays_out_of_the_steady_figures() {
        let mut fold = with_steps(&[100.0, 8.0, 4.0, 40.0]);
        phase(&mut fold, 4, Phase::Teardown, 900.0, 5);
        let record = fold.finish();
        let run = &record.run;
        assert_eq!((run.first_step_ms, run.step_ms), (Some(100.0), Some(8.0)));
        assert_eq!((run.step_ms_min, run.step_ms_max), (Some(4.0), Some(40.0)));
        assert_eq!((run.peak_bytes, run.peak_phase), (Some(30), Some(Phase::Backward)));
        assert_eq!(record.phase(1, Phase::Forward).unwrap().peak_bytes, Some(25));
    }

    #[test]
    fn a_failure_keeps_the_first_error_and_no_time_for_its_step() {
        let mut fold = with_steps(&[100.0]);
        phase(&mut fold, 2, Phase::Forward, 1.0, 20);
        fold.apply(&Event::PhaseStarted { step: 2, phase: Phase::Backward });
        fold.apply(&Event::Failed(Failure::new(Status::Oom, "first")));
        fold.apply(&Event::Failed(Failure::new(Status::Crashed, "second")));
        let run = fold.finish().run;
        assert_eq!((run.status, run.error.as_str()), (Status::Oom, "first"));
        assert_eq!((run.failed_step, run.failed_phase), (Some(2), Some(Phase::Backward)));
        assert_eq!(run.step_ms, None);
    }

    #[test]
    fn times_come_from_the_timed_pass() {
        let mut probed = with_steps(&[1000.0, 1000.0]);
        probed.adopt_times(&with_steps(&[8.0, 4.0]), 2..);
        let run = probed.finish().run;
        assert_eq!((run.first_step_ms, run.step_ms), (Some(1000.0), Some(4.0)));
    }

    #[test]
    fn a_step_that_compiles_is_not_steady() {
        let compiling_in_step_2 = |times: &[f64]| {
            let mut fold = with_steps(times);
            fold.record
                .phases
                .iter_mut()
                .for_each(|row| row.compiles = Some((row.step == 2).into()));
            fold.finish().run
        };
        let run = compiling_in_step_2(&[100.0, 60.0, 4.0]);
        assert_eq!(
            (run.step_ms, run.step_ms_max, run.warnings.as_str()),
            (Some(4.0), Some(4.0), "")
        );
        let run = compiling_in_step_2(&[100.0, 60.0]);
        assert!(run.step_ms.is_none() && run.warnings.contains("none was steady"));
    }

    #[test]
    fn a_busy_machine_and_a_nan_are_named() {
        let warnings = |share: f64, loss: &str| {
            let mut fold = with_steps(&[400.0, 400.0]);
            fold.record.run.backend = "flex".into();
            fold.record
                .phases
                .iter_mut()
                .for_each(|row| row.cpu_ms = row.time_ms.map(|ms| ms * share));
            fold.apply(&Event::Loss { value: loss.into() });
            fold.finish().run.warnings
        };
        assert_eq!(warnings(1.0, "0.5"), "");
        assert!(warnings(0.25, "0.5").contains("25%") && warnings(1.9, "NaN").contains("NaN"));
    }

    #[test]
    fn what_only_a_cold_start_needs_is_tuning() {
        let mut cold = with_steps(&[1.0, 1.0]);
        cold.record.phases[1].peak_bytes = Some(900);
        let mut warm = with_steps(&[1.0, 1.0]);
        warm.adopt_tuning(&cold);
        let mut alone = cold.finish();
        set_first_step_apart(&mut alone);
        for run in [warm.finish().run, alone.run] {
            assert_eq!((run.peak_bytes, run.tuning_bytes), (Some(30), Some(900)));
        }
    }
}
