//! Keeps an own loop's row up to date on disk, so that the process may end in any way.

use super::run::{Identity, OwnRun};
use super::summary::summary;
use crate::counters::own;
use crate::event::Event;
use crate::failure::Failure;
use crate::gauge::Gauge;
use crate::{Record, ResultsError, Status};
use burn_repro_results::Journal;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A chore waits this many times as long as it took.
const PAUSE: u32 = 200;

/// An own run, for its meter and for the hooks that see a crash.
#[derive(Default)]
pub(crate) struct Shared(Mutex<Option<Stored>>);

impl Shared {
    pub fn start(&self, identity: &Identity) {
        let stored = || {
            let (run, now) = (OwnRun::new(identity), Instant::now());
            Stored {
                run,
                journal: None,
                next_draft: now,
                next_lookup: now,
                has_seen_growth: false,
                panic: None,
            }
        };
        own(|| *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(stored()));
    }

    /// What `work` returns is the meter's own memory. `None` once the run has ended.
    pub fn with<T>(&self, work: impl FnOnce(&mut Stored) -> T) -> Option<T> {
        own(|| self.0.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map(work))
    }

    pub fn end(&self) {
        own(|| *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None);
    }
}

pub(crate) struct Stored {
    run: OwnRun,
    journal: Option<Journal>,
    next_draft: Instant,
    next_lookup: Instant,
    has_seen_growth: bool,
    /// The first of any thread since the loop last made progress. The program may yet catch it.
    panic: Option<Record>,
}

impl Stored {
    pub fn keep_in(&mut self, folder: &Path) -> Result<(), ResultsError> {
        burn_repro_results::check_appendable(folder)?;
        self.journal = Some(Journal::create(folder, &self.record())?);
        Ok(())
    }

    pub fn apply(&mut self, event: &Event) {
        self.run.apply(event);
        let Some(journal) = &self.journal else { return };
        match event {
            Event::PhaseStarted { .. } | Event::StepStarted { .. } => {
                journal.mark(&self.run.position)
            }
            Event::PhaseEnded { .. } | Event::StepEnded { .. } => {
                journal.mark(&self.run.position);
                let step = self.run.position.step;
                let is_milestone =
                    step <= 1 || step.is_power_of_two() && matches!(event, Event::StepEnded { .. });
                if self.panic.take().is_some() || is_milestone || Instant::now() >= self.next_draft
                {
                    self.draft();
                }
            }
            // A program goes on after a GPU's failure, and may then be killed.
            Event::Failed(_) => self.draft(),
            _ => {}
        }
    }

    fn draft(&mut self) {
        let started = Instant::now();
        let is_news = !self.has_seen_growth && self.run.grows();
        self.has_seen_growth |= is_news;
        let looks_up = is_news || self.run.position.step >= 2 && started >= self.next_lookup;
        let record = self.run.record(self.run.fold.clone(), looks_up);
        self.journal.iter().for_each(|journal| journal.draft(&record));
        let next = Instant::now() + (started.elapsed() * PAUSE).max(Duration::from_millis(250));
        *if looks_up { &mut self.next_lookup } else { &mut self.next_draft } = next;
    }

    pub fn record(&mut self) -> Record {
        self.run.record(self.run.fold.clone(), true)
    }

    /// With the figures of the phase that it cuts short.
    fn failed(&mut self, failure: Failure, gauge: &Arc<dyn Gauge>, looks_up_lines: bool) -> Record {
        let (mut fold, reading) = (self.run.fold.clone(), gauge.peek());
        if self.run.position.phase.is_some() {
            fold.apply(&Event::PhaseCut { reading });
        }
        fold.fail_with(&failure, reading.live_bytes);
        let mut record = self.run.record(fold, looks_up_lines);
        if reading.peak_bytes > record.run.peak_bytes && record.run.tuning_bytes.is_none() {
            (record.run.peak_bytes, record.run.peak_phase) =
                (reading.peak_bytes, self.run.position.phase);
        }
        record
    }

    /// Now, since the process may abort, and printing a backtrace or unwinding changes the figures.
    pub fn note_panic(&mut self, failure: Failure, gauge: &Arc<dyn Gauge>) {
        let is_echo =
            |record: &Record| Failure::of(&record.run).is_some_and(|failure| failure.is_echo());
        if self.journal.is_some() && self.panic.as_ref().is_none_or(is_echo) {
            let record = self.failed(failure, gauge, true);
            self.journal.iter().for_each(|journal| journal.draft(&record));
            self.panic = Some(record);
        }
    }

    pub fn run_out(&mut self, message: String, gauge: &Arc<dyn Gauge>) {
        if self.journal.is_none() {
            return;
        }
        // First without looking up lines, for which the memory may not suffice.
        let record = self.failed(Failure::new(Status::Oom, message.clone()), gauge, false);
        self.journal.iter().for_each(|journal| journal.draft(&record));
        let line = self.run.current_line().map_or_else(String::new, |line| format!(", at {line}"));
        let record = self.failed(Failure::new(Status::Oom, message + &line), gauge, true);
        eprintln!("burn-meter: {}", summary(&record.run, None));
        if let Err(error) = self.store(&record) {
            eprintln!("burn-meter: the run could not be stored: {error}");
        }
    }

    /// Appends the row, if there is a results folder and this has not happened yet.
    pub fn finish(
        &mut self,
        is_panicking: bool,
        gauge: &Arc<dyn Gauge>,
    ) -> Result<(), ResultsError> {
        if self.journal.is_none() {
            return Ok(());
        }
        let record = match (is_panicking, self.panic.take()) {
            (true, Some(record)) => record,
            (true, None) => self.failed(Failure::new(Status::Crashed, "a panic"), gauge, true),
            (false, _) => self.record(),
        };
        self.store(&record)
    }

    /// A run is in one folder once, so saving it to its own ends its journal.
    pub fn save(&mut self, folder: &Path, record: &Record) -> Result<(), ResultsError> {
        match self.journal.as_ref().is_some_and(|journal| journal.is_in(folder)) {
            true => self.store(record),
            false => burn_repro_results::append(folder, record),
        }
    }

    fn store(&mut self, record: &Record) -> Result<(), ResultsError> {
        let Some(journal) = self.journal.take() else { return Ok(()) };
        journal.draft_final(record);
        burn_repro_results::append(journal.folder(), record).map(|()| journal.remove())
    }

    pub fn summary(&mut self) -> String {
        summary(&self.record().run, self.run.held_between_steps())
    }
}
