//! What goes to standard error while a command runs.

use super::{cell, ending};
use crate::backend::Backend;
use burn_meter::Record;
use burn_meter::events::{Event, Pass};
use burn_repro_model::{Job, text};
use indicatif::{ProgressBar, ProgressStyle};
use std::io::Write;
use std::time::Duration;

pub fn tell(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// A bar over one worker's steps, hidden unless standard error is a terminal.
pub struct Progress {
    bar: ProgressBar,
    title: String,
}

impl Progress {
    pub fn new(scenario: &str, job: &Job, backend: Backend) -> Self {
        let bar = ProgressBar::new(job.steps.into());
        if let Ok(style) =
            ProgressStyle::with_template("{prefix} [{bar:24}] {pos}/{len} {elapsed} {wide_msg}")
        {
            bar.set_style(style.progress_chars("=> "));
        }
        let title = format!("{scenario} {backend}/{}", job.variant);
        bar.set_prefix(title.clone());
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(500));
        }
        Self { bar, title }
    }

    pub fn begin(&self, pass: Option<Pass>) {
        let note = if pass == Some(Pass::Time) { " (timed pass)" } else { "" };
        self.bar.set_prefix(format!("{}{note}", self.title));
        self.bar.set_position(0);
    }

    pub fn show(&self, event: &Event) {
        match event {
            Event::PhaseStarted { phase, .. } => self.bar.set_message(phase.to_string()),
            Event::StepEnded { step } => self.bar.set_position((*step).into()),
            _ => {}
        }
    }

    pub fn summarise(Record { run, .. }: &Record) {
        let (peak, step) =
            (cell(run.peak_bytes, text::bytes), cell(run.step_ms, text::milliseconds));
        tell(format_args!(
            "{} {}/{}: {}, peak {peak}, step {step}",
            run.scenario,
            run.backend,
            run.variant,
            ending(run)
        ));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
