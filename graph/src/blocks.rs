//! Walks a file's layers, and puts each use of a named block in its place.

use crate::builder::{Builder, loop_count};
use crate::error::{Error, Place};
use crate::keys::{Keys, evaluated, size_of};
use crate::outline::Entry;
use crate::size::Sizes;
use burn_repro_model::text;
use std::collections::BTreeMap;
use std::sync::Arc;
use toml::{Table, Value};

const MOST_DEPTH: usize = 16;
/// Layers and uses of blocks, those that `when` skips included.
const MOST_VISITS: usize = 100_000;
/// Their values name things, and so are never a parameter's.
const NAMING_KEYS: [&str; 10] =
    ["op", "name", "names", "from", "with", "mask", "hide", "filter", "tied", "weights"];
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
    sizes: Sizes,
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
        sizes: &Sizes,
        builder: &'a mut Builder,
    ) -> Result<(), Error> {
        let file = Arguments { values: Table::new(), sizes: sizes.clone() };
        Self { blocks, builder, file: file.clone(), visits: 0 }.layers(layers, &file, 0)
    }

    fn layers(
        &mut self,
        layers: &Layers,
        arguments: &Arguments,
        depth: usize,
    ) -> Result<(), Error> {
        for (number, (line, layer)) in (1..).zip(layers) {
            let op: String =
                layer.get("op").and_then(Value::as_str).unwrap_or("?").chars().take(40).collect();
            let (default_name, place) =
                (format!("{number}:{op}"), Place { line: *line, number, op });
            let added =
                self.layer(arguments.substitute(layer), &default_name, &place, arguments, depth);
            added.map_err(|cause| match cause {
                Error::InLayer { .. } if depth > 0 => cause,
                Error::InLayer { .. } => Error::InBlock { line: *line, cause: Box::new(cause) },
                _ => Error::InLayer { place, cause: Box::new(cause) },
            })?;
        }
        Ok(())
    }

    fn visit(&mut self) -> Result<(), Error> {
        self.visits += 1;
        if self.visits > MOST_VISITS {
            Err(format!("the blocks unfold to more than {MOST_VISITS} entries").into())
        } else {
            Ok(())
        }
    }

    fn layer(
        &mut self,
        layer: Table,
        default_name: &str,
        place: &Place,
        arguments: &Arguments,
        depth: usize,
    ) -> Result<(), Error> {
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
            return self.builder.add(keys, default_name, place).map_err(|cause| match cause {
                Error::UnknownChoice { key: "op", message } if !self.blocks.is_empty() => {
                    let blocks = text::some_of(&Vec::from_iter(self.blocks.keys()));
                    format!("{message}; the blocks are {blocks}").into()
                }
                other => other,
            });
        };
        if depth >= MOST_DEPTH {
            return Err(format!(
                "blocks may use each other at most {MOST_DEPTH} deep, and never themselves"
            )
            .into());
        }
        let inner = self.arguments(block, &layer, arguments)?;
        let [from, name] = ["from", "name"].map(|key| keys.text(&[key]));
        let [repeat, first] = ["repeat", "first"].map(|key| {
            keys.read(&[key], "a whole number from 0, or an expression", |keys, value| {
                keys.formula(value, 0)
            })
        });
        let first = first.map(|first| keys.fix(first));
        keys.check().map_err(|(_, cause)| cause)?;
        self.builder.pass_on(from.as_deref(), None)?;
        let own_name = name.as_deref().unwrap_or(default_name);
        let entry = Entry {
            name: Entry::plain_name(name.as_deref(), default_name),
            repeat: loop_count(&keys, repeat),
            ..Entry::default()
        };
        let entry = Arc::new(entry);
        let number = |name: &String| Some((name.clone(), inner.sizes.get(name)?));
        let numbers = Vec::from_iter(block.parameters.keys().filter_map(number));
        for copy in 0..repeat.map_or(1, |count| count.value()) {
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
    ) -> Result<Arguments, Error> {
        let mut inner = self.file.clone();
        if let Some(key) = layer
            .keys()
            .find(|key| !USE_KEYS.contains(&key.as_str()) && !block.parameters.contains_key(*key))
        {
            return Err(text::unknown(
                "key",
                key,
                &Vec::from_iter(block.parameters.keys().map(String::as_str).chain(USE_KEYS)),
            )
            .into());
        }
        for (name, default) in &block.parameters {
            if USE_KEYS.contains(&name.as_str()) {
                return Err(format!("a block's parameter may not be called `{name}`").into());
            }
            // It is evaluated now, since the block may give the names in an expression other meanings.
            let (given, sizes) =
                layer.get(name).map_or((default, &self.file.sizes), |given| (given, &outer.sizes));
            let size = size_of(given, sizes);
            inner.sizes.set(name, size.filter(|size| size.value() >= 0));
            // An argument with a formula stays a name, which a layer looks up among the sizes.
            if inner.sizes.get(name).is_none_or(|size| size.names() == 0) {
                fix_all(given, sizes);
                inner.values.insert(name.clone(), evaluated(given, sizes));
            }
        }
        Ok(inner)
    }
}

/// Gives up the formula of each expression in a value.
fn fix_all(value: &Value, sizes: &Sizes) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| fix_all(item, sizes)),
        _ => _ = size_of(value, sizes).map(|size| sizes.fix(size)),
    }
}
