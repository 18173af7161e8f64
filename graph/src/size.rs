//! A whole number that remembers how it follows from the file's `[sizes]`, so that exported source can name them.

use burn_repro_model::Settings;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Add, Div, Mul, Sub};
use std::rc::Rc;

/// A set of a file's sizes: one bit for each of [`Sizes::named`].
pub type Names = u32;

/// A value and its formula, `factor · (the product of the names) + offset`. Arithmetic saturates, and `/` rounds down.
///
/// Two sizes are equal only if their formulas are too. To compare values, use [`Size::value`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Size {
    value: i128,
    /// Empty for a constant.
    names: Names,
    /// The factor and the offset, or `None` where the value depends on the names in some other way.
    linear: Option<(i32, i32)>,
}

impl Size {
    pub const fn constant(value: i128) -> Self {
        Self { value, names: 0, linear: None }
    }

    fn new(value: i128, names: Names, linear: Option<(i128, i128)>) -> Self {
        let narrow = |(factor, offset): (i128, i128)| {
            Some((factor.try_into().ok()?, offset.try_into().ok()?))
        };
        match linear {
            _ if names == 0 => Self::constant(value),
            Some((0, _)) => Self::constant(value),
            _ => Self { value, names, linear: linear.and_then(narrow) },
        }
    }

    pub fn value(self) -> i128 {
        self.value
    }

    /// The value of a size that is known to be in range.
    pub fn get(self) -> usize {
        self.value as usize
    }

    pub fn names(self) -> Names {
        self.names
    }

    /// The factor and the offset, if the formula has that form. A constant is all offset.
    pub fn linear(self) -> Option<(i128, i128)> {
        match self.names {
            0 => Some((0, self.value)),
            _ => self.linear.map(|(factor, offset)| (factor.into(), offset.into())),
        }
    }

    /// A value that depends on these sizes in a way that has no formula.
    pub fn derived(value: i128, from: &[Self]) -> Self {
        Self::new(value, from.iter().fold(0, |names, size| names | size.names), None)
    }

    /// A product of names and a factor, divided by one of those names, which has this value.
    pub fn without(self, name: Names, value: i128) -> Self {
        self / Self::new(value, name, Some((1, 0)))
    }

    /// Its text in a [template](crate::source), where Rust needs an `f64`.
    pub fn as_f64(self) -> String {
        if self.names == 0 { format!("{}.0", self.value) } else { format!("{self}f") }
    }

    /// Its text in a [template](crate::source), where Rust needs an `i64`.
    pub fn as_i64(self) -> String {
        if self.names == 0 { self.to_string() } else { format!("{self}i") }
    }

    /// Reads what `Display` wrote between `#{` and `}`.
    pub fn from_template(fields: &str) -> Option<Self> {
        let mut fields = fields.split(' ').map(|field| field.parse::<i128>().ok());
        let (value, names) = (fields.next()??, fields.next()??.try_into().ok()?);
        Some(Self::new(value, names, fields.next().flatten().zip(fields.next().flatten())))
    }
}

/// Its text in a [template](crate::source): digits for a constant, and else a placeholder. A message shows [`Size::value`].
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self { value, names: 0, .. } => write!(f, "{value}"),
            Self { value, names, linear: None } => write!(f, "#{{{value} {names}}}"),
            Self { value, names, linear: Some((factor, offset)) } => {
                write!(f, "#{{{value} {names} {factor} {offset}}}")
            }
        }
    }
}

/// As `Display`, so that `{:?}` writes a list of sizes into a template.
impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<usize> for Size {
    fn from(value: usize) -> Self {
        Self::constant(value as i128)
    }
}

impl From<i32> for Size {
    fn from(value: i32) -> Self {
        Self::constant(value.into())
    }
}

impl<T: Into<Size>> Add<T> for Size {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        let are_alike = self.names == other.names || self.names == 0 || other.names == 0;
        let both = self.linear().zip(other.linear()).filter(|_| are_alike);
        let linear = both.map(|(a, b)| (a.0 + b.0, a.1.saturating_add(b.1)));
        Self::new(self.value.saturating_add(other.value), self.names | other.names, linear)
    }
}

impl<T: Into<Size>> Sub<T> for Size {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self + other.into() * -1
    }
}

impl<T: Into<Size>> Mul<T> for Size {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        let linear = match (self.linear(), other.linear()) {
            (Some((0, by)), Some((factor, offset))) | (Some((factor, offset)), Some((0, by))) => {
                Some((factor.saturating_mul(by), offset.saturating_mul(by)))
            }
            (Some((a, 0)), Some((b, 0))) if self.names & other.names == 0 => Some((a * b, 0)),
            _ => None,
        };
        Self::new(self.value.saturating_mul(other.value), self.names | other.names, linear)
    }
}

/// The divisor must not be 0.
impl<T: Into<Size>> Div<T> for Size {
    type Output = Self;

    fn div(self, other: T) -> Self {
        let other = other.into();
        let value = self.value.div_euclid(other.value);
        match (self.linear(), other.linear()) {
            (Some((factor, offset)), Some((0, by @ 1..))) if factor % by == 0 => {
                Self::new(value, self.names, Some((factor / by, offset.div_euclid(by))))
            }
            (Some((a, 0)), Some((b @ 1.., 0))) if other.names & !self.names == 0 && a % b == 0 => {
                Self::new(value, self.names & !other.names, Some((a / b, 0)))
            }
            _ => Self::derived(value, &[self, other]),
        }
    }
}

pub fn product(sizes: &[Size]) -> Size {
    sizes.iter().fold(Size::constant(1), |product, size| product * *size)
}

pub fn values(sizes: &[Size]) -> Vec<usize> {
    sizes.iter().map(|size| size.get()).collect()
}

/// What the names in an expression stand for: a file's sizes, and within a block its arguments.
#[derive(Clone, Default)]
pub struct Sizes {
    by_name: BTreeMap<String, Size>,
    /// Shared with the copies for blocks.
    fixed: Rc<Cell<Names>>,
}

impl Sizes {
    pub fn of(settings: &Settings) -> Self {
        let constant =
            |(name, value): (&String, &u64)| (name.clone(), Size::constant((*value).into()));
        let mut by_name = BTreeMap::from_iter(settings.0.iter().map(constant));
        for (bit, (name, value)) in Self::named(settings).into_iter().enumerate() {
            by_name.insert(name, Size::new(value.into(), 1 << bit, Some((1, 0))));
        }
        Self { by_name, fixed: Rc::default() }
    }

    /// The sizes that can become constants of a program, in the order of their bits. In upper case, a
    /// name must be an identifier that differs from the others and from a generic parameter.
    pub fn named(settings: &Settings) -> Vec<(String, u64)> {
        let is_fit = |name: &str| {
            name.len() > 1
                && name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name == name.to_ascii_lowercase()
        };
        let fit = settings.0.iter().filter(|(name, _)| is_fit(name)).take(Names::BITS as usize);
        fit.map(|(name, value)| (name.clone(), *value)).collect()
    }

    pub fn get(&self, name: &str) -> Option<Size> {
        self.by_name.get(name).copied()
    }

    pub fn set(&mut self, name: &str, size: Option<Size>) {
        match size {
            Some(size) => self.by_name.insert(name.to_owned(), size),
            None => self.by_name.remove(name),
        };
    }

    /// The value alone. Source cannot follow the names in this size from here on, so none of them becomes a constant.
    pub fn fix(&self, size: Size) -> i128 {
        self.fixed.update(|fixed| fixed | size.names);
        size.value
    }

    pub fn fixed(&self) -> Names {
        self.fixed.get()
    }
}

#[test]
fn a_formula_survives_what_keeps_it_linear() {
    let sizes = Sizes::of(&Settings::parse("side=8 width=6"));
    let [side, width] = ["side", "width"].map(|name| sizes.get(name).unwrap());
    assert_eq!((side + 2 - 3) / 1 + 1, side);
    assert_eq!(side * width * 4 / (width * 2), side * 2);
    assert_eq!((side * 2 - 2) / 2 + 1, side);
    assert_eq!(side - side, Size::constant(0));
    for size in [side / 2, side * side, side + width, (side + 1) * width] {
        assert_eq!((size.linear(), size.names() & side.names()), (None, side.names()));
    }
}
