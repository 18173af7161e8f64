//! A scenario's keys, and the values that flags give them.

use burn_repro_model::{MAX_ELEMENTS, Settings, text};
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
    pub fn check_key(&self, key: &str, knobs: &[&str]) -> Result<(), String> {
        let keys: Vec<&str> =
            self.full.keys().map(String::as_str).chain(knobs.iter().copied()).collect();
        if keys.contains(&key) { Ok(()) } else { Err(text::unknown("key", key, &keys)) }
    }

    pub fn check_limits(&self, settings: &Settings) -> Result<(), String> {
        self.limits.iter().try_for_each(|(key, Limit { min, max })| {
            settings.check_at_least(key, min.unwrap_or(0), "for this model's [limits]")?;
            settings.check_at_most(key, max.unwrap_or(u64::MAX), "for this model's [limits]")
        })
    }

    /// `knobs` are keys that exist only once they are set, and that may be 0.
    pub fn resolve(
        &self,
        is_quick: bool,
        assignments: &[String],
        knobs: &[&str],
    ) -> Result<Settings, String> {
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
                .ok_or_else(|| format!("`{assignment}` is not KEY=VALUE"))?;
            self.check_key(key.trim(), knobs)?;
            sizes.insert(key.trim().to_owned(), Size::Number(number(key.trim(), value.trim())?));
        }
        let resolve = |(key, size): (&String, &Size)| {
            let size = if let Size::Follows(other) = size { sizes.get(other) } else { Some(size) };
            match size {
                Some(Size::Number(value)) => Ok((key.clone(), number(key, &value.to_string())?)),
                Some(Size::Written(value)) => Ok((key.clone(), number(key, &value.to_string())?)),
                _ => Err(format!("`{key}` must be a number, or the name of a key that is one")),
            }
        };
        sizes.iter().map(resolve).collect::<Result<_, _>>().map(Settings)
    }
}

/// Also `1_000` and `1e6`. Every allowed size is exact as a float.
fn number(key: &str, text: &str) -> Result<u64, String> {
    match text.replace('_', "").parse::<f64>() {
        Ok(value) if value < 1.0 => Err(format!("{key}={text} is too small; the least is {key}=1")),
        Ok(value) if value > MAX_ELEMENTS as f64 => {
            Err(format!("{key}={text} is too large; the most is {key}={MAX_ELEMENTS}"))
        }
        Ok(value) if value.fract() == 0.0 => Ok(value as u64),
        _ => Err(format!("{key}={text} is not a whole number, such as {key}=8")),
    }
}
