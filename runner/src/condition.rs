//! What `--while` says.

use anyhow::{Context, Result, bail};
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Oom,
    /// With the same first error.
    Crashed,
    Mismatch,
    PeakRatio(f64),
    TimeRatio(f64),
}

impl FromStr for Condition {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.replace(' ', "").replace('_', "-").to_lowercase();
        let (name, number) =
            text.split_once('>').map_or((&*text, None), |(name, number)| (name, Some(number)));
        let limit = || {
            let limit = number
                .and_then(|number| number.parse::<f64>().ok())
                .filter(|limit| limit.is_finite() && *limit > 0.0);
            limit.with_context(|| {
                format!("expected a number above 0, as in '{name}>2'; a shell needs those quotes")
            })
        };
        match (name, number) {
            ("oom", None) => Ok(Self::Oom),
            ("crashed", None) => Ok(Self::Crashed),
            ("mismatch", None) => Ok(Self::Mismatch),
            ("peak-ratio", _) => limit().map(Self::PeakRatio),
            ("time-ratio", _) => limit().map(Self::TimeRatio),
            _ => bail!("expected oom, crashed, mismatch, peak-ratio>N or time-ratio>N"),
        }
    }
}
