//! Folds a stream of events into a record.

use crate::event::{Event, Failure, Platform, Reading};
use crate::privacy::scrub;
use crate::record::SCHEMA;
use crate::trace::Ledger;
use crate::{Phase, PhaseRow, Record, RunRow, Status};

#[derive(Clone, Debug)]
pub struct Fold {
    record: Record,
    /// The row of the latest phase to begin.
    current: Option<usize>,
    /// Empty unless the run is traced.
    pub ledger: Ledger,
}

impl Fold {
    pub fn new(run: RunRow) -> Self {
        let run = RunRow { steps_done: Some(0), ..run };
        Self {
            record: Record { run, phases: Vec::new() },
            current: None,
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
            Event::Loss { value } => self.record.run.loss = value.parse().ok(),
            Event::StepEnded { step } => self.record.run.steps_done = Some(*step),
            Event::Failed(failure) => self.fail(failure),
            Event::Idle { .. } | Event::Finished => {}
        }
    }

    /// Takes the times, any failure and any process figure from a second pass that ran without the memory probe.
    pub fn adopt_times(&mut self, timed: &Fold) {
        for row in &mut self.record.phases {
            row.time_ms = timed.record.phase(row.step, row.phase).and_then(|row| row.time_ms);
        }
        let (run, timed) = (&mut self.record.run, &timed.record.run);
        run.process_bytes = timed.process_bytes.or(run.process_bytes);
        if timed.status != Status::Ok {
            run.status = timed.status;
            run.error = format!("in the timed pass: {}", timed.error);
            run.failed_step = timed.failed_step;
            run.failed_phase = timed.failed_phase;
            run.steps_done = timed.steps_done;
        }
    }

    pub fn finish(self) -> Record {
        let Record { mut run, mut phases } = self.record;
        let breakdown =
            self.ledger.breakdown().and_then(|found| serde_json::to_string(&found.abridged()).ok());
        run.breakdown = breakdown.unwrap_or_default();
        for row in &mut phases {
            row.run_id.clone_from(&run.run_id);
            row.time_ms = row.time_ms.map(to_microseconds);
        }
        run.peak_bytes = phases.iter().filter_map(|row| row.peak_bytes).max();
        run.peak_phase = run
            .peak_bytes
            .and_then(|peak| phases.iter().find(|row| row.peak_bytes == Some(peak)))
            .map(|row| row.phase);
        run.reserved_bytes = phases.iter().filter_map(|row| row.reserved_bytes).max();

        let mut times = vec![None; run.steps_done.unwrap_or(0) as usize + 1];
        for row in phases.iter().filter(|row| row.phase != Phase::Teardown) {
            if let (Some(total), Some(time)) = (times.get_mut(row.step as usize), row.time_ms) {
                *total = Some(to_microseconds(total.unwrap_or(0.0) + time));
            }
        }
        run.first_step_ms = times.get(1).copied().flatten();
        let later: Vec<f64> = times.iter().skip(2).flatten().copied().collect();
        run.step_ms_min = later.iter().copied().reduce(f64::min);
        run.step_ms_max = later.iter().copied().reduce(f64::max);
        run.step_ms = median(later).map(to_microseconds);
        Record { run, phases }
    }

    fn place(&mut self, platform: Platform) {
        let run = &mut self.record.run;
        run.device = if platform.device.is_empty() { run.cpu.clone() } else { platform.device };
        run.backend = platform.backend;
        run.driver = platform.driver;
        run.dtype = platform.dtype;
        run.framework_version = platform.framework_version;
        run.features = platform.features;
        run.memory_source = platform.memory_source;
        run.threads = platform.threads;
    }

    fn begin(&mut self, step: u32, phase: Phase) {
        let rows = &mut self.record.phases;
        let this_step = rows.iter().enumerate().rev().take_while(|(_, row)| row.step == step);
        let earlier = this_step.filter(|(_, row)| row.phase == phase).map(|(at, _)| at).next();
        self.current = Some(earlier.unwrap_or_else(|| {
            rows.push(PhaseRow { step, phase, schema: SCHEMA, ..Default::default() });
            rows.len() - 1
        }));
    }

    fn measure(&mut self, time_ms: Option<f64>, reading: &Reading) {
        let run = &mut self.record.run;
        run.process_bytes = run.process_bytes.max(reading.process_peak_bytes);
        let Some(row) = self.current.map(|at| &mut self.record.phases[at]) else { return };
        if let Some(time) = time_ms {
            *row.time_ms.get_or_insert(0.0) += time;
        }
        if let Some(launches) = reading.launches {
            *row.launches.get_or_insert(0) += launches;
        }
        row.live_bytes = reading.live_bytes;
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
        run.failed_step = Some(row.map_or(0, |row| row.step));
        run.failed_phase = Some(row.map_or(Phase::Setup, |row| row.phase));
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
        probed.adopt_times(&with_steps(&[8.0, 4.0]));
        let run = probed.finish().run;
        assert_eq!((run.first_step_ms, run.step_ms), (Some(8.0), Some(4.0)));
    }
}
