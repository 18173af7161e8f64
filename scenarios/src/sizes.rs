//! A scenario's keys, and the values that flags give them.

use crate::Error;
use burn_repro_model::{MAX_ELEMENTS, Settings};
use serde::Deserialize;
use std::collections::BTreeMap;

#[derive(Clone, Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "a size must be a positive whole number, or the name of the key that it follows"
)]
pub enum Size {
    Number(u64),
    /// `1e2` and `4.0`.
    Written(f64),
    Follows(String),
}

pub type SizeTable = BTreeMap<String, Size>;

/// The values of a size that the model is built for.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { max = 1024 }")]
pub struct Limit {
    min: Option<u64>,
    max: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Sizes {
    pub limits: BTreeMap<String, Limit>,
    pub full: SizeTable,
    pub quick: SizeTable,
}

impl Sizes {
    pub fn check_key(&self, key: &str, knobs: &[&str]) -> Result<(), Error> {
        let keys: Vec<&str> =
            self.full.keys().map(String::as_str).chain(knobs.iter().copied()).collect();
        if keys.contains(&key) { Ok(()) } else { Err(Error::unknown("key", key, &keys)) }
    }

    pub fn check_limits(&self, settings: &Settings) -> Result<(), Error> {
        self.limits
            .iter()
            .try_for_each(|(key, Limit { min, max })| {
                settings.check_at_least(key, min.unwrap_or(0), "for this model's [limits]")?;
                settings.check_at_most(key, max.unwrap_or(u64::MAX), "for this model's [limits]")
            })
            .map_err(Error::Refused)
    }

    /// `knobs` are keys that exist only once they are set, and that may be 0.
    pub fn resolve(
        &self,
        is_quick: bool,
        assignments: &[String],
        knobs: &[&str],
    ) -> Result<Settings, Error> {
        let mut sizes = self.full.clone();
        if is_quick {
            sizes.extend(self.quick.clone());
        }
        let number = |key: &str, text: &str| {
            if knobs.contains(&key) && text == "0" { Ok(0) } else { number(key, text) }
        };
        for assignment in assignments {
            let (key, value) = assignment
                .split_once('=')
                .ok_or_else(|| Error::NotAnAssignment(assignment.clone()))?;
            self.check_key(key.trim(), knobs)?;
            sizes.insert(key.trim().to_owned(), Size::Number(number(key.trim(), value.trim())?));
        }
        let resolve = |(key, size): (&String, &Size)| {
            let size = if let Size::Follows(other) = size { sizes.get(other) } else { Some(size) };
            match size {
                Some(Size::Number(value)) => Ok((key.clone(), number(key, &value.to_string())?)),
                Some(Size::Written(value)) => Ok((key.clone(), number(key, &value.to_string())?)),
                _ => Err(Error::NotANumber(key.clone())),
            }
        };
        sizes.iter().map(resolve).collect::<Result<_, _>>().map(Settings)
    }
}

/// Also `1_000` and `1e6`. Every allowed size is exact as a float.
fn number(key: &str, text: &str) -> Result<u64, Error> {
    let (parsed, key, text) =
        (text.replace('_', "").parse::<f64>(), key.to_owned(), text.to_owned());
    match parsed {
        Ok(value) if value < 1.0 => Err(Error::TooSmall { key, text }),
        Ok(value) if value > MAX_ELEMENTS as f64 => Err(Error::TooLarge { key, text }),
        Ok(value) if value.fract() == 0.0 => Ok(value as u64),
        _ => Err(Error::NotWhole { key, text }),
    }
}
