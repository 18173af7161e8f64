//! Walks a file's layers, and puts each use of a named block in its place.

use crate::builder::Builder;
use crate::keys::{Keys, evaluated, whole_number};
use crate::outline::Entry;
use burn_repro_model::{Settings, text};
use std::collections::BTreeMap;
use std::sync::Arc;
use toml::{Table, Value};

const MOST_DEPTH: usize = 16;
/// Layers and uses of blocks, those that `when` skips included.
const MOST_VISITS: usize = 100_000;
/// Their values name things, and so are never a parameter's.
const NAMING_KEYS: [&str; 9] =
    ["op", "name", "names", "from", "with", "mask", "filter", "tied", "weights"];
const USE_KEYS: [&str; 6] = ["op", "name", "from", "repeat", "first", "when"];

/// Each with its line.
pub type Layers = Vec<(usize, Table)>;

pub struct Block {
    /// Its parameters, with their defaults.
    pub parameters: Table,
    pub layers: Layers,
}

/// What names mean within one use of a block.
#[derive(Clone)]
struct Arguments {
    values: Table,
    /// The file's sizes, and over them the arguments that are whole numbers.
    sizes: Settings,
}

impl Arguments {
    fn substitute(&self, layer: &Table) -> Table {
        let value = |key: &str, value: &Value| {
            value
                .as_str()
                .filter(|_| !NAMING_KEYS.contains(&key))
                .and_then(|name| self.values.get(name))
                .unwrap_or(value)
                .clone()
        };
        layer.iter().map(|(key, given)| (key.clone(), value(key, given))).collect()
    }
}

pub struct Expansion<'a> {
    blocks: &'a BTreeMap<String, Block>,
    builder: &'a mut Builder,
    file: Arguments,
    visits: usize,
}

impl<'a> Expansion<'a> {
    pub fn run(
        blocks: &'a BTreeMap<String, Block>,
        layers: &Layers,
        sizes: &Settings,
        builder: &'a mut Builder,
    ) -> Result<(), String> {
        let file = Arguments { values: Table::new(), sizes: sizes.clone() };
        Self { blocks, builder, file: file.clone(), visits: 0 }.layers(layers, &file, 0)
    }

    fn layers(
        &mut self,
        layers: &Layers,
        arguments: &Arguments,
        depth: usize,
    ) -> Result<(), String> {
        for (number, (line, layer)) in (1..).zip(layers) {
            let op: String =
                layer.get("op").and_then(Value::as_str).unwrap_or("?").chars().take(40).collect();
            let (place, layer) =
                (format!("line {line}: layer {number} ({op})"), arguments.substitute(layer));
            self.layer(layer, &format!("{number}:{op}"), &place, arguments, depth).map_err(
                |cause| match cause.starts_with("line ") {
                    true if depth > 0 => cause,
                    true => format!("{cause}; in the block that line {line} uses"),
                    false => format!("{place}: {cause}"),
                },
            )?;
        }
        Ok(())
    }

    fn visit(&mut self) -> Result<(), String> {
        self.visits += 1;
        if self.visits > MOST_VISITS {
            Err(format!("the blocks unfold to more than {MOST_VISITS} entries"))
        } else {
            Ok(())
        }
    }

    fn layer(
        &mut self,
        layer: Table,
        default_name: &str,
        place: &str,
        arguments: &Arguments,
        depth: usize,
    ) -> Result<(), String> {
        self.visit()?;
        let mut keys = Keys::new(&layer, &arguments.sizes);
        let is_wanted = keys.read(
            &["when"],
            "true, false or an expression, which is false at 0",
            |keys, value| {
                value.as_bool().or_else(|| Some(keys.integer(value, i32::MIN.into())? != 0))
            },
        );
        if is_wanted == Some(false) {
            let [from, name] = ["from", "name"].map(|key| keys.text(&[key]));
            return self.builder.pass_on(from.as_deref(), name);
        }
        let op = layer.get("op").and_then(Value::as_str).unwrap_or_default();
        let Some(block) = self.blocks.get(op) else {
            return self.builder.add(keys, default_name, place).map_err(|cause| {
                match cause.starts_with("unknown op") && !self.blocks.is_empty() {
                    true => format!(
                        "{cause}; the blocks are {}",
                        text::some_of(&Vec::from_iter(self.blocks.keys()))
                    ),
                    false => cause,
                }
            });
        };
        if depth >= MOST_DEPTH {
            return Err(format!(
                "blocks may use each other at most {MOST_DEPTH} deep, and never themselves"
            ));
        }
        let inner = self.arguments(block, &layer, arguments)?;
        let [from, name] = ["from", "name"].map(|key| keys.text(&[key]));
        let [repeat, first] = ["repeat", "first"].map(|key| {
            keys.read(&[key], "a whole number from 0, or an expression", |keys, value| {
                keys.integer(value, 0)
            })
        });
        keys.check().map_err(|(_, cause)| cause)?;
        self.builder.pass_on(from.as_deref(), None)?;
        let own_name = name.as_deref().unwrap_or(default_name);
        let entry =
            Entry { name: Entry::plain_name(name.as_deref(), default_name), ..Entry::default() };
        let entry = Arc::new(entry);
        let number = |name: &String| Some((name.clone(), *inner.sizes.0.get(name)?));
        let numbers = Vec::from_iter(block.parameters.keys().filter_map(number));
        for copy in 0..repeat.unwrap_or(1) {
            self.visit()?;
            let numbered = repeat.map(|_| format!("{own_name}.{}", first.unwrap_or(0) + copy));
            self.builder.enter(numbered.as_deref().unwrap_or(own_name), op, numbers.clone());
            self.layers(&block.layers, &inner, depth + 1)?;
            self.builder.leave(entry.clone());
            self.builder.pass_on(None, numbered.filter(|_| name.is_some()))?;
        }
        // A later part of a sequence leaves the plain name to the first.
        self.builder.pass_on(None, name.filter(|_| first.is_none()))
    }

    fn arguments(
        &self,
        block: &Block,
        layer: &Table,
        outer: &Arguments,
    ) -> Result<Arguments, String> {
        let mut inner = self.file.clone();
        if let Some(key) = layer
            .keys()
            .find(|key| !USE_KEYS.contains(&key.as_str()) && !block.parameters.contains_key(*key))
        {
            return Err(text::unknown(
                "key",
                key,
                &Vec::from_iter(block.parameters.keys().map(String::as_str).chain(USE_KEYS)),
            ));
        }
        for (name, default) in &block.parameters {
            if USE_KEYS.contains(&name.as_str()) {
                return Err(format!("a block's parameter may not be called `{name}`"));
            }
            // Now, since the block may give the names in an expression other meanings.
            let value = layer.get(name).map_or_else(
                || evaluated(default, &self.file.sizes),
                |given| evaluated(given, &outer.sizes),
            );
            match whole_number(&value).and_then(|number| u64::try_from(number).ok()) {
                Some(size) => inner.sizes.0.insert(name.clone(), size),
                None => inner.sizes.0.remove(name),
            };
            inner.values.insert(name.clone(), value);
        }
        Ok(inner)
    }
}
