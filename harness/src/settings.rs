//! A scenario's sizes.

use crate::Precision;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// The most elements in one tensor: far beyond any machine, and far from overflowing.
pub const MAX_ELEMENTS: u64 = 1 << 46;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings(pub BTreeMap<String, u64>);

/// The entry for `--set dtype=…`. No size can have this name.
const DTYPE: &str = ":dtype";
const DTYPES: [Precision; 3] = [Precision::F32, Precision::F16, Precision::Bf16];

impl Settings {
    /// The type that `--set dtype=…` has chosen in place of the scenario's own.
    pub fn dtype(&self) -> Option<Precision> {
        DTYPES.get(*self.0.get(DTYPE)? as usize).copied()
    }

    pub fn set_dtype(&mut self, name: &str) -> Result<(), String> {
        let names = DTYPES.map(|dtype| dtype.to_string());
        let usual = name.trim().to_lowercase().replace("float", "f");
        let place = names.iter().position(|known| *known == usual);
        let place = place.ok_or_else(|| crate::text::unknown("dtype", name, &names))?;
        self.0.insert(DTYPE.to_owned(), place as u64);
        Ok(())
    }

    /// Each entry's key, and the `KEY=VALUE` that sets it.
    pub fn assignments(&self) -> impl Iterator<Item = (&str, String)> {
        self.0.iter().map(|(key, value)| match self.dtype().filter(|_| key == DTYPE) {
            Some(dtype) => (key.as_str(), format!("dtype={dtype}")),
            None => (key.as_str(), format!("{key}={value}")),
        })
    }

    /// A key that the scenario's file defines.
    pub fn get(&self, key: &str) -> usize {
        self.0[key] as usize
    }

    /// Checks the size of a tensor: `factor` times the product of `keys`.
    pub fn check_tensor(&self, factor: u64, keys: &[&str]) -> Result<(), String> {
        let elements =
            keys.iter().try_fold(factor, |product, key| product.checked_mul(self.0[*key]));
        if elements.is_some_and(|elements| elements <= MAX_ELEMENTS) {
            return Ok(());
        }
        let largest = keys.iter().copied().max_by_key(|key| self.0[*key]).unwrap_or_default();
        Err(format!(
            "{largest}={} is too large: with the other sizes it makes a tensor of more than \
             {MAX_ELEMENTS} elements",
            self.0[largest]
        ))
    }

    pub fn check_at_least(&self, key: &str, least: u64, reason: &str) -> Result<(), String> {
        match self.0[key] {
            value if value < least => {
                Err(format!("{key}={value} is too small, {reason}; the least is {key}={least}"))
            }
            _ => Ok(()),
        }
    }

    pub fn check_at_most(&self, key: &str, most: u64, reason: &str) -> Result<(), String> {
        match self.0[key] {
            value if value > most => {
                Err(format!("{key}={value} is too large, {reason}; the most is {key}={most}"))
            }
            _ => Ok(()),
        }
    }

    /// The inverse of `to_string`. Anything else in the text is skipped.
    pub fn parse(text: &str) -> Self {
        let pair = |pair: &str| {
            pair.split_once('=')
                .and_then(|(key, value)| Some((key.to_owned(), value.parse().ok()?)))
        };
        let mut settings = Self(text.split_whitespace().filter_map(pair).collect());
        let dtype = text.split_whitespace().find_map(|pair| pair.strip_prefix("dtype="));
        dtype.map(|name| settings.set_dtype(name));
        settings
    }

    /// Whether the two differ in nothing but these keys.
    pub fn agree_but_for(&self, other: &Self, keys: &[&str]) -> bool {
        let is_compared = |(key, _): &(&String, &u64)| !keys.contains(&key.as_str());
        self.0.iter().filter(is_compared).eq(other.0.iter().filter(is_compared))
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let pairs = Vec::from_iter(self.assignments().map(|(_, assignment)| assignment));
        f.write_str(&pairs.join(" "))
    }
}
