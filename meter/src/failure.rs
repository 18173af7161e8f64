//! Why a run failed. Burn passes a device's errors on as text, and this is the one place that reads it.

use burn_repro_results::{RunRow, Status};
use serde::{Deserialize, Serialize};

const FULL: [&str; 5] =
    ["out of device memory", "out of memory", "outofmemory", "out_of_memory", "capacity overflow"];
const BUFFER_TOO_LARGE: [&str; 5] = [
    "buffer_binding_size",
    "maximum buffer size",
    "can't allocate buffer",
    "buffertoobig",
    "one buffer may take",
];
/// The tuner's panics when every candidate has failed.
const NO_CANDIDATE: [&str; 2] = ["execute the autotune plan", "at least one kernel has to succeed"];
/// CubeCL lists the kernels that it skipped, and only then what went wrong.
const CAUSE_FOLLOWS: &str = "Caused by:";
const UNWRAPPED: &str = "called `Result::unwrap()` on an `Err` value: ";
const MOST_LINES: usize = 12;
const MOST_CHARACTERS: usize = 600;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{status}: {error}")]
pub struct Failure {
    pub status: Status,
    pub error: String,
}

fn mentions(text: &str, phrases: &[&str]) -> bool {
    let text = text.to_lowercase();
    phrases.iter().any(|phrase| text.contains(phrase))
}

impl Failure {
    pub fn new(status: Status, error: impl Into<String>) -> Self {
        Self { status, error: error.into() }
    }

    /// Tells a lack of memory from the rest, and leads with the cause.
    pub fn from_device(message: &str) -> Self {
        // A panic quotes the error with its line breaks escaped.
        let message = message.replace("\\n", "\n").replace(UNWRAPPED, "");
        let is_oom = |text: &str| mentions(text, &FULL) || mentions(text, &BUFFER_TOO_LARGE);
        let Some(shortage) = message.lines().find(|line| is_oom(line)) else {
            let cause = message.rsplit(CAUSE_FOLLOWS).next().unwrap_or_default();
            return Self::new(Status::Crashed, summary(cause));
        };
        let in_tuner = mentions(&message, &NO_CANDIDATE);
        let during = if in_tuner { ", while tuning: no candidate fitted" } else { "" };
        Self::new(Status::Oom, summary(shortage) + during)
    }

    /// How a stored run failed, if it did.
    pub fn of(run: &RunRow) -> Option<Self> {
        (run.status != Status::Ok).then(|| Self::new(run.status, &run.error))
    }

    /// Whether one buffer was too large, whatever else was free.
    pub fn is_buffer_limit(&self) -> bool {
        self.status == Status::Oom && mentions(&self.error, &BUFFER_TOO_LARGE)
    }

    /// Whether it only says that another thread has died.
    pub fn is_echo(&self) -> bool {
        mentions(&self.error, &["recverror", "senderror", "poisonerror", "callerror"])
    }
}

/// The first lines, up to any backtrace, as one.
fn summary(text: &str) -> String {
    let is_trace = |line: &&str| {
        line.to_lowercase().contains("backtrace") || line.starts_with("0: ") || *line == "Asked at:"
    };
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let first = lines.next();
    let rest = lines.take_while(|line| !is_trace(line)).take(MOST_LINES);
    let joined = first.into_iter().chain(rest).collect::<Vec<_>>().join(" ");
    joined.chars().take(MOST_CHARACTERS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SKIPPED: &str = "kernel `a` was skipped, still claiming 3 buffer(s)\nCaused by:\n";

    #[test]
    fn the_cause_leads_and_decides_the_status() {
        for (cause, status, is_limit) in [
            ("out of device memory allocating 64 bytes", Status::Oom, false),
            ("can't allocate buffer of size: 64", Status::Oom, true),
            ("an illegal memory access was encountered", Status::Crashed, false),
        ] {
            let failure = Failure::from_device(&format!("{SKIPPED}{SKIPPED}  {cause}\nBacktrace:"));
            assert_eq!(failure, Failure::new(status, cause));
            assert_eq!(failure.is_buffer_limit(), is_limit);
        }
    }

    #[test]
    fn a_tuner_with_no_room_says_so() {
        let panic = format!("{UNWRAPPED}Can't execute the autotune plan\\nout of device memory");
        let error = "out of device memory, while tuning: no candidate fitted";
        assert_eq!(Failure::from_device(&panic), Failure::new(Status::Oom, error));
    }
}
