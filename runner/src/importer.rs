//! Talks to the Python process that imports a model, and then runs the original for `--check`.

use crate::{Fallible, worker::python};
use serde::Serialize;
use serde_json::Value;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};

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
    answers: BufReader<ChildStdout>,
    _folder: tempfile::TempDir,
}

impl Importer {
    pub fn start(interpreter: Option<&Path>) -> Fallible<Self> {
        let (mut command, _folder) =
            python::importer(interpreter).map_err(|error| error.to_string())?;
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let program = command.get_program().display().to_string();
        let mut process = started.map_err(|error| format!("cannot start `{program}`: {error}; name a Python that has PyTorch (`pip install torch`) with --python"))?;
        let answers = BufReader::new(process.stdout.take().ok_or("Python has no output")?);
        Ok(Self { process, answers, _folder })
    }

    pub fn ask(&mut self, request: &impl Serialize) -> Fallible<Value> {
        let mut line = String::new();
        // A process that has ended shows in the missing answer.
        let _ = self
            .process
            .stdin
            .as_mut()
            .map(|input| writeln!(input, "{}", serde_json::json!(request)));
        let _ = self.answers.read_line(&mut line);
        let answer: Value =
            serde_json::from_str(&line).map_err(|_| "Python ended without an answer".to_owned())?;
        answer["error"].as_str().map(str::to_owned).map_or(Ok(answer), Err)
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
