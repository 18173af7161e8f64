//! What is known of a tensor before it exists. No arithmetic here wraps.

use burn_repro_model::MAX_ELEMENTS;

pub const MAX_RANK: usize = 6;

pub type Shape = Vec<usize>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    Float,
    Int,
    Bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Type {
    pub dims: Shape,
    pub element: Element,
}

impl Type {
    pub fn elements(&self) -> usize {
        self.dims.iter().product()
    }
}

pub fn show(shape: &[impl std::fmt::Debug]) -> String {
    format!("{shape:?}").replace(' ', "")
}

/// Refuses a shape that no tensor may have.
pub fn checked(sizes: impl IntoIterator<Item = i128>) -> Result<Shape, String> {
    let sizes: Vec<i128> = sizes.into_iter().collect();
    let elements = sizes.iter().fold(1i128, |product, size| product.saturating_mul(*size));
    match () {
        () if !(1..=MAX_RANK).contains(&sizes.len()) => {
            Err(format!("{} must have 1 to {MAX_RANK} axes", show(&sizes)))
        }
        () if sizes.iter().any(|size| *size < 1) => {
            Err(format!("{} has an axis with nothing on it", show(&sizes)))
        }
        () if elements > i128::from(MAX_ELEMENTS) => {
            Err(format!("{} has more than {MAX_ELEMENTS} elements", show(&sizes)))
        }
        () => Ok(sizes.into_iter().map(|size| size as usize).collect()),
    }
}

pub fn wide(sizes: &[usize]) -> Vec<i128> {
    sizes.iter().map(|size| *size as i128).collect()
}

pub fn require(holds: bool, cause: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(cause()) }
}

pub fn require_axes(x: &[usize], axes: usize) -> Result<(), String> {
    require(x.len() == axes + 2, || {
        format!("its input {} must be batch, channels and {axes} more", show(x))
    })
}

pub fn require_spatial(x: &[usize]) -> Result<(), String> {
    require(x.len() > 2, || format!("its input {} has no axes after batch and channels", show(x)))
}

/// The result of an op that gives one tensor of floats.
pub fn floats(dims: impl IntoIterator<Item = i128>) -> Result<Vec<Type>, String> {
    let dims = checked(dims).map_err(|cause| format!("its output {cause}"))?;
    Ok(vec![Type { dims, element: Element::Float }])
}

/// The shape that these give together, aligned at their last axes. The error names the last.
pub fn broadcast(a: &[usize], b: &[usize], name: &str) -> Result<Shape, String> {
    let rank = a.len().max(b.len());
    let at = |dims: &[usize], axis: usize| {
        (axis + dims.len()).checked_sub(rank).map_or(1, |own| dims[own])
    };
    let size = |axis| match (at(a, axis), at(b, axis)) {
        (1, size) | (size, 1) => Some(size),
        (size, other) => (size == other).then_some(size),
    };
    (0..rank)
        .map(size)
        .collect::<Option<_>>()
        .ok_or_else(|| format!("{} doesn't match `{name}` {}", show(a), show(b)))
}
