//! Talks to the Python process that imports a model, and then runs the original for `--check`.

use super::Engine;
use super::process::{Deadline, Output, Process, StartError};
use super::progress::Progress;
use super::python;
use burn_meter::{Status, events::Failure};
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    NotUnpacked(#[from] std::io::Error),
    #[error("{0}; name a Python that has PyTorch (`pip install torch`) with --python")]
    NoPython(StartError),
}

pub struct Importer {
    process: Process,
    deadline: Deadline,
    progress: &'static dyn Progress,
    _folder: tempfile::TempDir,
}

impl Importer {
    /// The engine's timeout is for all its answers together.
    pub fn start(engine: &Engine) -> Result<Self, Error> {
        let deadline = Deadline::after(engine.options.timeout_or_usual());
        let (command, _folder) = python::importer(engine.options.python.as_deref())?;
        let process = Process::start(command).map_err(Error::NoPython)?;
        Ok(Self { process, deadline, progress: engine.progress, _folder })
    }

    pub fn ask(&mut self, request: &Value) -> Result<Value, Failure> {
        let failed = |cause: &str| Failure::new(Status::Crashed, cause);
        self.process.send(&format!("{request}\n"));
        let show_stage = self.progress.of_wait("Waiting for Python");
        loop {
            self.deadline.check()?;
            let answer: Value = match self.process.poll() {
                Output::Stdout(line) => serde_json::from_str(&line).unwrap_or_default(),
                Output::Stderr(line) => {
                    self.progress.tell(&line);
                    continue;
                }
                Output::Idle => continue,
                Output::Closed => {
                    return Err(failed(
                        "Python ended without an answer; BURN_REPRO_DEBUG=1 shows what it printed",
                    ));
                }
            };
            match (answer["progress"].as_str(), answer["error"].as_str()) {
                (Some(stage), _) => show_stage(stage),
                (_, Some(cause)) => return Err(failed(cause)),
                _ if answer.is_null() => {}
                _ => return Ok(answer),
            }
        }
    }
}

/// Shows the rest of what Python has printed, such as the traceback behind its last answer.
impl Drop for Importer {
    fn drop(&mut self) {
        while let Output::Stderr(line) = self.process.poll()
            && self.deadline.check().is_ok()
        {
            self.progress.tell(&line);
        }
    }
}
