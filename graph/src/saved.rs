//! How a layer says that a checkpoint departs from PyTorch's usual names and layouts.

use crate::keys::Keys;
use std::collections::BTreeMap;
use toml::Value;

/// A layer's keys `tensors` and `inputs_first`.
#[derive(Clone, Debug, Default)]
pub struct Saved {
    /// By Burn's field, where PyTorch's usual name is not the right one.
    pub(crate) names: BTreeMap<String, String>,
    pub(crate) is_inputs_first: bool,
}

pub(crate) fn texts(value: &Value) -> Option<BTreeMap<String, String>> {
    value
        .as_table()?
        .iter()
        .map(|(key, text)| Some((key.clone(), text.as_str()?.to_owned())))
        .collect()
}

impl Saved {
    pub(crate) fn read(keys: &mut Keys) -> Self {
        let names = keys.read(
            &["tensors"],
            "a table of names, such as { weight = \"in_proj_weight\" }",
            |_, value| texts(value),
        );
        Self {
            names: names.unwrap_or_default(),
            is_inputs_first: keys.flag("inputs_first").unwrap_or(false),
        }
    }
}
