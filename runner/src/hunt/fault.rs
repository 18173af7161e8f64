//! Something wrong that one net has shown.

use crate::condition::Condition;
use crate::verify::Candidate;
use crate::verify::layers::Layer;
use crate::verify::locate::Sign;

#[derive(Clone)]
pub struct Fault {
    /// The scenario file.
    pub text: String,
    /// What `shrink` is to keep.
    pub condition: Condition,
    /// The one that fails, or the two of a ratio.
    pub subjects: Vec<Candidate>,
    /// Where it starts, if that was found.
    pub layer: Option<Layer>,
    pub sign: Option<Sign>,
    /// The first error of a crash.
    pub error: String,
    /// What was seen, in sentences.
    pub details: Vec<String>,
}

impl Fault {
    pub fn kind(&self) -> &'static str {
        match self.condition {
            Condition::Mismatch => "mismatch",
            Condition::Crashed => "crash",
            Condition::Oom => "oom",
            Condition::PeakRatio(_) => "memory",
            Condition::TimeRatio(_) => "time",
        }
    }

    pub fn op(&self) -> &str {
        self.layer.as_ref().map_or("net", |layer| &layer.op)
    }

    /// One sentence.
    pub fn summary(&self) -> String {
        let (subject, op) = (self.subjects[0], self.op());
        let what = if matches!(self.sign, Some(Sign::InputGradient | Sign::WeightGradient)) {
            "gradient"
        } else {
            "result"
        };
        match self.condition {
            Condition::Mismatch => {
                format!("`{op}` has another {what} on {subject} than on {}.", Candidate::REFERENCE)
            }
            Condition::Crashed | Condition::Oom => format!("`{op}` crashes on {subject}."),
            Condition::PeakRatio(limit) => format!(
                "`{op}` takes over {limit} times the memory on {subject} that it does on {}.",
                self.subjects[1]
            ),
            Condition::TimeRatio(limit) => format!(
                "`{op}` takes over {limit} times as long on {subject} as on {}.",
                self.subjects[1]
            ),
        }
    }

    /// Whether the layer has a number above 1 for this key, on any axis.
    pub fn exceeds_one(&self, key: &str) -> bool {
        let value = self.layer.as_ref().and_then(|layer| layer.keys.get(key));
        let numbers = value.map_or(&[][..], |value| {
            value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
        });
        numbers.iter().any(|number| number.as_integer() > Some(1))
    }
}
