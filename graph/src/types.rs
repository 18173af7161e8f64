//! What is known of a tensor before it exists. No arithmetic here wraps.

use crate::error::{Error, ShapeFault};
pub use crate::error::{MAX_RANK, show};
use crate::size::{Size, product, values};
use burn_repro_model::MAX_ELEMENTS;

pub type Shape = Vec<usize>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    Float,
    Int,
    Bool,
}

#[derive(Clone, Debug)]
pub struct Type {
    pub dims: Shape,
    /// The same numbers, with their formulas.
    pub sizes: Vec<Size>,
    pub element: Element,
}

impl Type {
    /// The sizes must have been [`checked`].
    pub fn new(sizes: Vec<Size>, element: Element) -> Self {
        Self { dims: values(&sizes), sizes, element }
    }

    pub fn elements(&self) -> usize {
        self.dims.iter().product()
    }
}

/// Refuses a shape that no tensor may have. The message starts with `subject`.
pub fn checked(subject: &'static str, sizes: Vec<Size>) -> Result<Vec<Size>, Error> {
    let fault = match () {
        () if !(1..=MAX_RANK).contains(&sizes.len()) => ShapeFault::Rank,
        () if sizes.iter().any(|size| size.value() < 1) => ShapeFault::EmptyAxis,
        () if product(&sizes).value() > MAX_ELEMENTS.into() => ShapeFault::TooLarge,
        () => return Ok(sizes),
    };
    Err(Error::Shape { subject, sizes: sizes.iter().map(|size| size.value()).collect(), fault })
}

pub fn constants(dims: &[usize]) -> Vec<Size> {
    dims.iter().map(|size| Size::from(*size)).collect()
}

pub fn require(holds: bool, cause: impl FnOnce() -> String) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(cause().into()) }
}

pub fn require_axes(x: &[usize], axes: usize) -> Result<(), Error> {
    require(x.len() == axes + 2, || {
        format!("its input {} must be batch, channels and {axes} more", show(x))
    })
}

pub fn require_spatial(x: &[usize]) -> Result<(), Error> {
    require(x.len() > 2, || format!("its input {} has no axes after batch and channels", show(x)))
}

/// The result of an op that gives one tensor of floats.
pub fn floats(sizes: impl Into<Vec<Size>>) -> Result<Vec<Type>, Error> {
    Ok(vec![Type::new(checked("its output", sizes.into())?, Element::Float)])
}

/// The shape that two shapes broadcast to, aligned at their last axes. The error calls the second `name`.
pub fn broadcast(a: &[Size], b: &[Size], name: &str) -> Result<Vec<Size>, Error> {
    let rank = a.len().max(b.len());
    let at = |sizes: &[Size], axis: usize| {
        (axis + sizes.len()).checked_sub(rank).map_or(1.into(), |own| sizes[own])
    };
    let size = |axis| match (at(a, axis), at(b, axis)) {
        // A named size that happens to be 1 still says more than a constant.
        (a, b) if a.value() == b.value() => Some(if a.names() == 0 { b } else { a }),
        (one, size) | (size, one) if one.value() == 1 => Some(size),
        _ => None,
    };
    let mismatch =
        || format!("{} doesn't match `{name}` {}", show(&values(a)), show(&values(b))).into();
    (0..rank).map(size).collect::<Option<_>>().ok_or_else(mismatch)
}
