//! What goes to standard error while a command runs.

use super::{cell, ending};
use crate::backend::Backend;
use burn_meter::Record;
use burn_meter::internal::{Event, Pass};
use burn_repro_model::{Job, text};
use indicatif::{ProgressBar, ProgressStyle};
use std::io::Write;
use std::time::Duration;

pub fn tell(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// A bar over one worker's steps, hidden unless standard error is a terminal.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(scenario: &str, job: &Job, backend: Backend, pass: Pass) -> Self {
        let bar = ProgressBar::new(job.steps.into());
        if let Ok(style) =
            ProgressStyle::with_template("{prefix} [{bar:24}] {pos}/{len} {elapsed} {wide_msg}")
        {
            bar.set_style(style.progress_chars("=> "));
        }
        let pass = if pass == Pass::Memory { " (memory pass)" } else { "" };
        bar.set_prefix(format!("{scenario} {backend}/{}{pass}", job.variant));
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(500));
        }
        Self(bar)
    }

    pub fn show(&self, event: &Event) {
        match event {
            Event::PhaseStarted { phase, .. } => self.0.set_message(phase.to_string()),
            Event::StepEnded { step } => self.0.set_position((*step).into()),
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
        self.0.finish_and_clear();
    }
}
