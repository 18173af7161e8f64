//! What goes to standard error while a command runs.

use super::{cell, ending};
use crate::engine::{Progress, RunProgress};
use burn_meter::Record;
use burn_meter::events::{Event, Pass};
use burn_repro_model::text;
use indicatif::{ProgressBar, ProgressStyle};
use std::cell::Cell;
use std::io::Write;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub fn tell(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Shows the engine's progress on standard error.
pub struct Terminal;

impl Progress for Terminal {
    fn tell(&self, text: &str) {
        tell(text);
    }

    fn of_run(&self, title: String, steps: u32) -> Box<dyn RunProgress> {
        Box::new(Steps::new(title, steps))
    }

    fn of_wait(&self, stage: &str) -> Box<dyn Fn(&str)> {
        let activity = Activity::new(stage);
        Box::new(move |stage| activity.show(stage))
    }
}

/// A bar over one worker's steps or, where standard error is not a terminal, a line now and then.
struct Steps {
    bar: ProgressBar,
    title: String,
    last_line: Cell<Instant>,
}

impl Steps {
    const BETWEEN_LINES: Duration = Duration::from_mins(1);

    fn new(title: String, steps: u32) -> Self {
        let bar = ProgressBar::new(steps.into());
        if let Ok(style) =
            ProgressStyle::with_template("{prefix} [{bar:24}] {pos}/{len} {elapsed} {wide_msg}")
        {
            bar.set_style(style.progress_chars("=> "));
        }
        bar.set_prefix(title.clone());
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(500));
        }
        Self { bar, title, last_line: Cell::new(Instant::now()) }
    }
}

impl RunProgress for Steps {
    fn begin(&self, pass: Option<Pass>) {
        let note = if pass == Some(Pass::Time) { " (timed pass)" } else { "" };
        self.bar.set_prefix(format!("{}{note}", self.title));
        self.bar.set_position(0);
    }

    fn show(&self, event: &Event) {
        match event {
            Event::PhaseStarted { phase, step } => {
                self.bar.set_message(phase.to_string());
                if self.bar.is_hidden() && self.last_line.get().elapsed() >= Self::BETWEEN_LINES {
                    self.last_line.set(Instant::now());
                    let steps = self.bar.length().unwrap_or_default();
                    tell(format_args!("{}: step {step} of {steps}, {phase}…", self.bar.prefix()));
                }
            }
            Event::StepEnded { step } => self.bar.set_position((*step).into()),
            _ => {}
        }
    }
}

/// One line for a run that has ended.
pub fn summarise(Record { run, .. }: &Record) {
    let (peak, step) = (cell(run.peak_bytes, text::bytes), cell(run.step_ms, text::milliseconds));
    tell(format_args!(
        "{} {}/{}: {}, peak {peak}, step {step}",
        run.scenario,
        run.backend,
        run.variant,
        ending(run)
    ));
}

impl Drop for Steps {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Says what a command is waiting for, once that has taken a second: as a spinner in a terminal,
/// and otherwise as a line now and then.
pub struct Activity {
    stages: Option<Sender<String>>,
    teller: Option<JoinHandle<()>>,
}

impl Activity {
    const QUIET_START: Duration = Duration::from_secs(1);
    const BETWEEN_LINES: Duration = Duration::from_secs(2);
    const TICK: Duration = Duration::from_millis(200);

    pub fn new(stage: &str) -> Self {
        let ((stages, received), stage) = (mpsc::channel(), stage.to_owned());
        let teller = std::thread::Builder::new().spawn(move || Self::tell_stages(stage, &received));
        Self { stages: Some(stages), teller: teller.ok() }
    }

    pub fn show(&self, stage: &str) {
        if let Some(stages) = &self.stages {
            let _ = stages.send(stage.to_owned());
        }
    }

    fn tell_stages(mut stage: String, stages: &Receiver<String>) {
        let spinner = ProgressBar::new_spinner();
        if let Ok(style) = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}") {
            spinner.set_style(style);
        }
        let (mut told, mut next_line) = (String::new(), Instant::now() + Self::QUIET_START);
        loop {
            match stages.recv_timeout(Self::TICK) {
                Ok(next) => stage = next,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return spinner.finish_and_clear(),
            }
            if Instant::now() < next_line {
                continue;
            }
            if !spinner.is_hidden() {
                spinner.set_message(stage.clone());
                spinner.tick();
            } else if told != stage {
                tell(format_args!("{stage}…"));
                (told, next_line) = (stage.clone(), Instant::now() + Self::BETWEEN_LINES);
            }
        }
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        drop(self.stages.take());
        // The spinner must be gone before the command prints.
        let _ = self.teller.take().map(JoinHandle::join);
    }
}
