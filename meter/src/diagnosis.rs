//! What a meter finds in a loop of the user's own: growth, and the lines that allocate.

use crate::text::{bytes, count};
use serde::{Deserialize, Serialize};

/// What is piling up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    Graph,
    Tensors,
    NotTensors,
    ThreadPools,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Line {
    /// The user's line that allocated, and then its callers. Empty where no code of the user's was on the stack.
    pub places: Vec<String>,
    /// An estimate from samples. Within [`Growth`], for each step.
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Growth {
    pub bytes_per_step: u64,
    pub since_step: u32,
    /// Where it stopped, if it did.
    pub until_step: Option<u32>,
    /// The steps from one jump to the next; `None` for steady growth.
    pub period: Option<u32>,
    pub is_between_steps: Option<bool>,
    /// Alive after a step, before the growth and at the end.
    pub from_bytes: u64,
    pub to_bytes: u64,
    /// A limit in bytes, and the steps until the peak reaches it.
    pub limit: Option<(u64, u64)>,
    pub kept: Option<Kept>,
    pub lines: Vec<Line>,
}

/// The `diagnosis` cell of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Diagnosis {
    pub growth: Option<Growth>,
    /// What was alive at the peak or, if memory ran out, at that moment. The largest first.
    pub lines: Vec<Line>,
    /// What the diagnosis could not tell, and why.
    pub gaps: Vec<String>,
}

impl Line {
    pub fn place(&self) -> String {
        match &self.places[..] {
            [] => "no named code of the program (a library's thread, or inlined)".to_owned(),
            [only] => only.clone(),
            [first, callers @ ..] => format!("{first}, from {}", callers.join(", ")),
        }
    }
}

impl Kept {
    fn description(self) -> &'static str {
        match self {
            Self::Graph => {
                "It is a kept graph: Burn frees one only in a backward pass that nothing of it outlives."
            }
            Self::Tensors => "It is kept tensors, with no graph behind them.",
            Self::NotTensors => "It is not tensors, but other memory of the program.",
            Self::ThreadPools => "It is the buffer that the matrix kernels keep for each thread.",
        }
    }

    /// Growth that has stopped is bounded already, but a graph is a waste even then.
    fn advice(self, has_stopped: bool) -> Option<&'static str> {
        match self {
            Self::Graph => Some(
                "Run what needs no gradient on `model.valid()`, and keep `tensor.inner()` in place of a tracked tensor.",
            ),
            _ if has_stopped => Some("It has reached its full size, so it is not a leak."),
            Self::Tensors => Some(
                "Bound the collection that holds them, or keep a number from `into_scalar()` in their place.",
            ),
            Self::NotTensors => None,
            Self::ThreadPools => {
                Some("Reuse a few threads in place of starting new ones that stay.")
            }
        }
    }
}

impl Growth {
    pub fn sentences(&self) -> Vec<String> {
        let manner = match self.period {
            Some(period) => format!(
                "in jumps of {} every {} steps",
                bytes(self.bytes_per_step.saturating_mul(period.into())),
                count(period.into())
            ),
            None => "steadily".to_owned(),
        };
        let place = match self.is_between_steps {
            Some(true) => ", between steps",
            Some(false) => ", inside the step",
            None => "",
        };
        let until = self.until_step.map_or_else(String::new, |step| {
            format!(", and stopped at step {}", count(step.into()))
        });
        let mut sentences = vec![format!(
            "Memory grows by {} a step since step {}, {manner}{place}{until}: from {} to {}.",
            bytes(self.bytes_per_step),
            count(self.since_step.into()),
            bytes(self.from_bytes),
            bytes(self.to_bytes),
        )];
        sentences.extend(self.limit.map(|(limit, steps)| {
            format!("At that rate it reaches {} in {} more steps.", bytes(limit), count(steps))
        }));
        sentences.extend(self.kept.map(|kept| {
            let advice = kept.advice(self.until_step.is_some());
            Vec::from_iter([kept.description()].into_iter().chain(advice)).join(" ")
        }));
        sentences
    }
}

impl Diagnosis {
    /// As plain lines for a terminal. Given the peak, the source lines are followed by what they leave of it.
    pub fn text(&self, title_of_lines: &str, peak: Option<u64>) -> Vec<String> {
        const SHOWN: usize = 5;
        let listed = |lines: &[Line], unit: &str| {
            Vec::from_iter(
                lines
                    .iter()
                    .take(SHOWN)
                    .map(|line| format!("{:>12}{unit}  {}", bytes(line.bytes), line.place())),
            )
        };
        let mut text = Vec::new();
        if let Some(growth) = &self.growth {
            text.extend(growth.sentences().into_iter().chain(listed(&growth.lines, " a step")));
        }
        text.extend((!self.lines.is_empty()).then(|| title_of_lines.to_owned()));
        text.extend(listed(&self.lines, ""));
        let shown: u64 = self.lines.iter().take(SHOWN).map(|line| line.bytes).sum();
        let rest =
            peak.filter(|peak| shown > 0 && shown < peak - peak / 100).map(|peak| peak - shown);
        text.extend(rest.map(|rest| format!("{:>12}  other lines", bytes(rest))));
        [text, self.gaps.clone()].concat()
    }
}
