//! Talks to the Python process that imports a model, and then runs the original for `--check`.

use crate::Fallible;
use crate::views::progress::Activity;
use crate::worker::{catch_interruptions, python, reason_to_stop};
use burn_meter::{Status, events::Failure};
use serde::Serialize;
use serde_json::Value;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(50);

/// One `--input`.
#[derive(Clone, Debug, Serialize)]
pub struct Input {
    axes: Vec<(Option<String>, u64)>,
    is_int: bool,
}

impl std::str::FromStr for Input {
    type Err = String;

    fn from_str(text: &str) -> Fallible<Self> {
        let (shape, kind) = text.split_once(':').unwrap_or((text, "float"));
        let is_int = match kind.trim() {
            "int" => true,
            "float" => false,
            other => return Err(format!("the type `{other}` must be `int` or `float`")),
        };
        let axis = |(at, axis): (usize, &str)| {
            let (name, size) =
                axis.split_once('=').map_or((None, axis), |(name, size)| (Some(name.trim()), size));
            let is_word = |name: &str| {
                name.starts_with(|c: char| c.is_ascii_alphabetic())
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            };
            let size = size
                .trim()
                .parse()
                .ok()
                .filter(|size| (1..=1 << 31).contains(size) && name.is_none_or(is_word));
            let size = size.ok_or_else(|| {
                format!("`{axis}` must be a positive size or NAME=SIZE, as in 2,tokens=1024:int")
            })?;
            Ok((name.or((at == 0).then_some("batch")).map(str::to_owned), size))
        };
        let axes = shape
            .trim()
            .trim_matches(['[', ']', '(', ')'])
            .split(',')
            .enumerate()
            .map(axis)
            .collect::<Fallible<Vec<_>>>()?;
        if axes.len() > 6 {
            Err("an input may have at most 6 axes".to_owned())
        } else {
            Ok(Self { axes, is_int })
        }
    }
}

/// A later input whose first axis has another size is not by sample, as a table or a mask is not.
pub fn with_one_batch(inputs: &[Input]) -> Vec<Input> {
    let mut inputs = inputs.to_vec();
    let batch = inputs.first().map(|first| first.axes[0].clone());
    for input in inputs.iter_mut().filter(|input| Some(&input.axes[0]) != batch.as_ref()) {
        input.axes[0].0.take_if(|name| name == "batch");
    }
    inputs
}

pub struct Importer {
    process: Child,
    answers: Receiver<String>,
    started: Instant,
    timeout: Duration,
    _folder: tempfile::TempDir,
}

impl Importer {
    /// `timeout` is for all its answers together.
    pub fn start(interpreter: Option<&Path>, timeout: Duration) -> Fallible<Self> {
        catch_interruptions();
        let (mut command, _folder) =
            python::importer(interpreter).map_err(|error| error.to_string())?;
        // So that whatever the model starts can be stopped with it.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let program = command.get_program().display().to_string();
        let mut process = started.map_err(|error| format!("cannot start `{program}`: {error}; name a Python that has PyTorch (`pip install torch`) with --python"))?;
        let output = BufReader::new(process.stdout.take().ok_or("Python has no output")?);
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { process, answers, started: Instant::now(), timeout, _folder })
    }

    pub fn ask(&mut self, request: &impl Serialize) -> Result<Value, Failure> {
        let failed = |cause: &str| Failure::new(Status::Crashed, cause);
        // A process that has ended shows in the missing answer.
        let _ = self
            .process
            .stdin
            .as_mut()
            .map(|input| writeln!(input, "{}", serde_json::json!(request)));
        let activity = Activity::new("Waiting for Python");
        loop {
            if let Some(failure) = reason_to_stop(self.started, self.timeout) {
                return Err(failure);
            }
            let answer: Value = match self.answers.recv_timeout(POLL) {
                Ok(line) => serde_json::from_str(&line).unwrap_or_default(),
                Err(RecvTimeoutError::Timeout) => Value::Null,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(failed(
                        "Python ended without an answer; BURN_REPRO_DEBUG=1 shows what it printed",
                    ));
                }
            };
            match (answer["progress"].as_str(), answer["error"].as_str()) {
                (Some(stage), _) => activity.show(stage),
                (_, Some(cause)) => return Err(failed(cause)),
                _ if answer.is_null() => {}
                _ => return Ok(answer),
            }
        }
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        // SAFETY: it only sends a signal, to the group of a child that has not been waited for.
        #[cfg(unix)]
        unsafe {
            libc::killpg(self.process.id() as libc::pid_t, libc::SIGKILL)
        };
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
