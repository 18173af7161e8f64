//! Reads the keys of one TOML table, and refuses those that nobody asked for.

use crate::error::Error;
use crate::expression::evaluate;
use crate::size::{Size, Sizes};
use crate::types::checked;
use burn_repro_model::text;
use toml::{Table, Value};

/// No real layer comes near it, and two such numbers multiply without overflow.
pub const MAX_NUMBER: i64 = 1 << 31;

pub struct Keys<'a> {
    table: Table,
    known: Vec<&'static str>,
    sizes: &'a Sizes,
    /// The first mistake. An unknown key goes before it, since a misspelt key also leaves one missing.
    mistake: Option<(&'static str, Error)>,
}

/// A mistake, and the key that it is about.
pub type Mistake = (String, Error);

/// Without case or separators, so that `MaxPool2d` is `max_pool2d`.
pub fn plain(name: &str) -> String {
    let name = name.trim().trim_start_matches("torch.").trim_start_matches("nn.");
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Also `4.0` and `1e2`.
pub fn whole_number(value: &Value) -> Option<i64> {
    value
        .as_integer()
        .or(value.as_float().filter(|number| number.fract() == 0.0).map(|number| number as i64))
}

/// With each expression in it worked out.
pub fn evaluated(value: &Value, sizes: &Sizes) -> Value {
    match value {
        Value::String(text) => evaluate(text, sizes)
            .map_or_else(|| value.clone(), |size| Value::Integer(size.value() as i64)),
        Value::Array(items) => {
            Vec::from_iter(items.iter().map(|item| evaluated(item, sizes))).into()
        }
        Value::Table(table) => {
            let entry = |(key, item): (&String, _)| (key.clone(), evaluated(item, sizes));
            Value::Table(table.iter().map(entry).collect())
        }
        _ => value.clone(),
    }
}

/// A whole number, or an expression of the sizes.
pub fn size_of(value: &Value, sizes: &Sizes) -> Option<Size> {
    match value {
        Value::String(text) => evaluate(text, sizes),
        _ => whole_number(value).map(|number| Size::constant(number.into())),
    }
}

impl<'a> Keys<'a> {
    pub fn new(table: &Table, sizes: &'a Sizes) -> Self {
        Self { table: table.clone(), known: Vec::new(), sizes, mistake: None }
    }

    /// The keys that have not been read yet. Those among `names` stay as they are written.
    pub fn evaluated(&self, names: &[&str]) -> Table {
        let value = |key: &str, value: &Value| {
            if names.contains(&key) { value.clone() } else { evaluated(value, self.sizes) }
        };
        self.table.iter().map(|(key, given)| (key.clone(), value(key, given))).collect()
    }

    pub fn refuse(&mut self, key: &'static str, cause: String) {
        self.mistake.get_or_insert((key, cause.into()));
    }

    /// `names` are the key and then its other spellings.
    pub fn take(&mut self, names: &[&'static str]) -> Option<Value> {
        self.known.push(names[0]);
        let mut given = names
            .iter()
            .filter_map(|name| Some((name, self.table.remove(*name)?)))
            .collect::<Vec<_>>();
        if let [(first, _), (second, _), ..] = &given[..] {
            self.refuse(names[0], format!("`{first}` and `{second}` are the same key; keep one"));
        }
        given.pop().map(|(_, value)| value)
    }

    /// A value that `parse` accepts; `expected` describes such values.
    pub fn read<T>(
        &mut self,
        names: &[&'static str],
        expected: &str,
        parse: impl FnOnce(&Self, &Value) -> Option<T>,
    ) -> Option<T> {
        let value = self.take(names)?;
        let parsed = parse(self, &value);
        if parsed.is_none() {
            let shown: String = value.to_string().chars().take(60).collect();
            self.refuse(names[0], format!("`{}` is {shown}, but must be {expected}", names[0]));
        }
        parsed
    }

    pub fn need<T: Default>(&mut self, key: &'static str, value: Option<T>) -> T {
        if value.is_none() {
            self.refuse(key, format!("`{key}` is missing"));
        }
        value.unwrap_or_default()
    }

    /// A whole number from `least` on, or an expression of the scenario's sizes. An op that keeps the formula
    /// lets exported source name those sizes.
    pub fn formula(&self, value: &Value, least: i64) -> Option<Size> {
        size_of(value, self.sizes)
            .filter(|size| (least.into()..=MAX_NUMBER.into()).contains(&size.value()))
    }

    pub fn formulas(&self, value: &Value, least: i64) -> Option<Vec<Size>> {
        value.as_array()?.iter().map(|item| self.formula(item, least)).collect()
    }

    /// [`Self::formula`] for an op that needs only the value.
    pub fn integer(&self, value: &Value, least: i64) -> Option<i64> {
        self.formula(value, least).map(|size| self.fix(size) as i64)
    }

    pub fn fix(&self, size: Size) -> i128 {
        self.sizes.fix(size)
    }

    /// A positive size, with its formula.
    pub fn size(&mut self, names: &[&'static str]) -> Option<Size> {
        let expected = format!(
            "a whole number from 1 to {MAX_NUMBER}, or an expression of the names in [sizes]"
        );
        self.read(names, &expected, |keys, value| keys.formula(value, 1))
    }

    /// [`Self::size`] for an op that needs only the value.
    pub fn count(&mut self, names: &[&'static str]) -> Option<usize> {
        self.size(names).map(|size| self.fix(size) as usize)
    }

    /// Positive sizes with their formulas: one for all `axes`, or one for each.
    pub fn sizes(&mut self, names: &[&'static str], axes: usize) -> Option<Vec<Size>> {
        let expected = format!("a whole number from 1 to {MAX_NUMBER}, or a list of {axes}");
        self.read(names, &expected, |keys, value| keys.spread_formulas(value, axes, 1))
    }

    fn spread_formulas(&self, value: &Value, axes: usize, least: i64) -> Option<Vec<Size>> {
        let sizes = self.formula(value, least).map(|size| vec![size; axes]);
        sizes.or_else(|| self.formulas(value, least)).filter(|sizes| sizes.len() == axes)
    }

    /// One number for all `axes`, or one for each.
    pub fn per_axis(
        &mut self,
        names: &[&'static str],
        axes: usize,
        least: i64,
    ) -> Option<Vec<usize>> {
        let expected = format!("a whole number from {least} to {MAX_NUMBER}, or a list of {axes}");
        self.read(names, &expected, |keys, value| keys.spread(value, axes, least))
    }

    pub fn spread(&self, value: &Value, axes: usize, least: i64) -> Option<Vec<usize>> {
        Some(
            self.spread_formulas(value, axes, least)?
                .into_iter()
                .map(|size| self.fix(size) as usize)
                .collect(),
        )
    }

    /// An axis of a tensor of this rank, counted from the front or the back.
    pub fn axis(&self, value: &Value, rank: usize) -> Option<usize> {
        let axis = self.integer(value, -(rank as i64))?;
        (axis < rank as i64).then(|| axis.rem_euclid(rank as i64) as usize)
    }

    /// Any number, or an expression of the sizes.
    pub fn number(&mut self, names: &[&'static str]) -> Option<f64> {
        self.read(names, "a number", Self::real)
    }

    pub fn real(&self, value: &Value) -> Option<f64> {
        let whole =
            || Some(value.as_integer().or_else(|| self.integer(value, -MAX_NUMBER))? as f64);
        value.as_float().or_else(whole).filter(|number| !number.is_nan())
    }

    /// A list of at least one number.
    pub fn numbers(&mut self, key: &'static str) -> Option<Vec<f64>> {
        self.read(&[key], "a list of numbers", |keys, value| {
            value
                .as_array()
                .filter(|all| !all.is_empty())?
                .iter()
                .map(|one| keys.real(one))
                .collect()
        })
    }

    pub fn positive(&mut self, names: &[&'static str]) -> Option<f64> {
        self.read(names, "a number above 0", |keys, value| {
            keys.real(value).filter(|number| *number > 0.0 && number.is_finite())
        })
    }

    /// At least 0 and below 1.
    pub fn rate(&mut self, key: &'static str) -> Option<f64> {
        self.read(&[key], "at least 0 and below 1", |keys, value| {
            keys.real(value).filter(|rate| (0.0..1.0).contains(rate))
        })
    }

    pub fn shape(&mut self, key: &'static str) -> Option<Vec<Size>> {
        let sizes = |keys: &Self, value: &Value| checked(key, keys.formulas(value, 1)?).ok();
        self.read(&[key], "a list of 1 to 6 sizes, each a whole number or an expression", sizes)
    }

    /// One name, or a list of them.
    pub fn names(&mut self, key: &'static str) -> Option<Vec<String>> {
        let names = |_: &Self, value: &Value| match value.as_array() {
            Some(names) => names.iter().map(|name| name.as_str().map(str::to_owned)).collect(),
            None => Some(vec![value.as_str()?.to_owned()]),
        };
        self.read(&[key], "a name, or a list of names", names)
            .filter(|names: &Vec<String>| !names.is_empty())
    }

    pub fn flag(&mut self, key: &'static str) -> Option<bool> {
        self.read(&[key], "true or false", |_, value| value.as_bool())
    }

    pub fn text(&mut self, names: &[&'static str]) -> Option<String> {
        self.read(names, "text in quotes", |_, value| value.as_str().map(str::to_owned))
    }

    /// Each choice has its name and then its other spellings, separated by spaces.
    pub fn choice<T: Copy>(&mut self, key: &'static str, choices: &[(&str, T)]) -> Option<T> {
        let given = self.text(&[key])?;
        let find = |is_it: &dyn Fn(&str) -> bool| {
            choices.iter().find(|(names, _)| names.split(' ').any(is_it))
        };
        let found = find(&|name| name == given).or_else(|| {
            let given = plain(&given);
            find(&|name| plain(name) == given)
        });
        if found.is_none() {
            let names: Vec<&str> =
                choices.iter().filter_map(|(names, _)| names.split(' ').next()).collect();
            let message = text::unknown(key, &given, &names);
            self.mistake.get_or_insert((key, Error::UnknownChoice { key, message }));
        }
        found.map(|(_, choice)| *choice)
    }

    /// The first mistake so far, before all keys have been asked for.
    pub fn check(&mut self) -> Result<(), Mistake> {
        self.mistake.take().map_or(Ok(()), |(key, cause)| Err((key.to_owned(), cause)))
    }

    pub fn finish(mut self) -> Result<(), Mistake> {
        match self.table.keys().next() {
            Some(key) => Err((key.clone(), text::unknown("key", key, &self.known).into())),
            None => self.check(),
        }
    }
}
