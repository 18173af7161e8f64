//! A scenario's sizes.

use crate::{Precision, Rule};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// The most elements in one tensor: far beyond any machine, and far from overflowing.
pub const MAX_ELEMENTS: u64 = 1 << 46;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings(pub BTreeMap<String, u64>);

/// The top-level keys of a scenario file that `--set` can replace. An entry has a colon before its key, as no size can.
const OPTIONS: [&str; 4] = ["dtype", "lora", "optimizer", "quantize"];
const DTYPES: [Precision; 3] = [Precision::F32, Precision::F16, Precision::Bf16];
const QUANTIZATIONS: [(&str, Option<usize>); 3] =
    [("none", None), ("8bit", Some(8)), ("4bit", Some(4))];
const MOST_RANK: u64 = 1 << 16;

/// The words that an option takes. Its entry holds a word's place here, or the number itself if there are none.
fn words(option: &str) -> Vec<String> {
    match option {
        "dtype" => DTYPES.map(|dtype| dtype.to_string()).into(),
        "optimizer" => Rule::ALL.map(|rule| rule.name().to_owned()).into(),
        "quantize" => QUANTIZATIONS.map(|(name, _)| name.to_owned()).into(),
        _ => Vec::new(),
    }
}

impl Settings {
    pub fn is_option(key: &str) -> bool {
        OPTIONS.contains(&key)
    }

    fn option(&self, key: &str) -> Option<usize> {
        self.0.get(&format!(":{key}")).map(|value| *value as usize)
    }

    /// The type that `--set dtype=…` has chosen in place of the scenario's own.
    pub fn dtype(&self) -> Option<Precision> {
        DTYPES.get(self.option("dtype")?).copied()
    }

    /// The rank from `--set lora=…`, which is 0 for no adapters.
    pub fn lora(&self) -> Option<usize> {
        self.option("lora")
    }

    /// The rule from `--set optimizer=…`.
    pub fn optimizer(&self) -> Option<Rule> {
        Rule::ALL.get(self.option("optimizer")?).copied()
    }

    /// The bits from `--set quantize=…`, which are `Some(None)` for `none`.
    pub fn quantize(&self) -> Option<Option<usize>> {
        QUANTIZATIONS.get(self.option("quantize")?).map(|(_, bits)| *bits)
    }

    /// Sets a key that [`Self::is_option`].
    pub fn set_option(&mut self, key: &str, text: &str) -> Result<(), String> {
        let (words, usual) =
            (words(key), text.trim().to_lowercase().replace("float", "f").replace(['_', '-'], ""));
        let value = match words.iter().position(|known| *known == usual) {
            Some(place) => place as u64,
            None if words.is_empty() => {
                let rank = text.trim().parse().ok().filter(|rank| *rank <= MOST_RANK);
                rank.ok_or_else(|| {
                    format!("{key}={text} must be a rank of up to {MOST_RANK}, or 0 for none")
                })?
            }
            None => return Err(crate::text::unknown(key, text, &words)),
        };
        self.0.insert(format!(":{key}"), value);
        Ok(())
    }

    /// Each entry's key, and the `KEY=VALUE` that sets it.
    pub fn assignments(&self) -> impl Iterator<Item = (&str, String)> {
        self.0.iter().map(|(key, value)| {
            let option = key.strip_prefix(':');
            let word = option.and_then(|option| words(option).get(*value as usize).cloned());
            (
                key.as_str(),
                format!("{}={}", option.unwrap_or(key), word.unwrap_or_else(|| value.to_string())),
            )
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
        for (key, word) in text.split_whitespace().filter_map(|pair| pair.split_once('=')) {
            if Self::is_option(key) && !settings.0.contains_key(key) {
                _ = settings.set_option(key, word);
            }
        }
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
