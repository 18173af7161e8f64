//! How far one run's tensors are from another's.

use crate::exchange::Store;
use std::collections::BTreeMap;
use std::io;

/// A gradient this much smaller than the largest of its layer is zero but for rounding.
const NEGLIGIBLE: f64 = 1e-3;
/// Gradients below this come from a saturated softmax or the like, where `lean` gives exact zeros.
const VANISHED: f64 = 1e-18;

/// Relative L2 error by tensor name; infinite for a tensor that is missing or not finite.
pub type Errors = BTreeMap<String, f64>;

fn root_mean_square(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let len = values.len().max(1) as f64;
    (values.map(|value| value * value).sum::<f64>() / len).sqrt()
}

pub fn is_gradient(name: &str) -> bool {
    name.starts_with("gradient.")
}

fn layer_of(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(layer, _)| layer)
}

/// The figures of a tensor and of the others in its layer, one of which may be its scale.
pub fn in_layer<'a>(errors: &'a Errors, name: &'a str) -> impl Iterator<Item = f64> {
    let near = errors
        .range(layer_of(name).to_owned()..)
        .take_while(move |(other, _)| other.starts_with(layer_of(name)));
    near.filter(move |(other, _)| layer_of(other) == layer_of(name)).map(|(_, error)| *error)
}

#[derive(Debug, thiserror::Error)]
#[error("the reference's gradients are all zero or have vanished, so agreeing would prove nothing")]
pub struct AllZero;

pub struct Reference {
    store: Store,
    /// What each tensor's error is divided by.
    scales: BTreeMap<String, f64>,
    largest_gradient: f64,
}

impl Reference {
    /// Refuses a reference that could not show a wrong gradient.
    pub fn new(store: Store) -> io::Result<Self> {
        let mut sizes = BTreeMap::new();
        for name in store.names()? {
            let size = root_mean_square(store.read(&name)?.into_iter().map(f64::from));
            if !size.is_finite() {
                return Err(io::Error::other(format!("the reference's {name} is NaN or infinite")));
            }
            sizes.insert(name, size);
        }
        let mut by_layer = BTreeMap::<&str, f64>::new();
        for (name, size) in sizes.iter().filter(|(name, _)| is_gradient(name)) {
            let largest = by_layer.entry(layer_of(name)).or_default();
            *largest = largest.max(*size);
        }
        let overall = by_layer.values().copied().reduce(f64::max);
        if overall.is_some_and(|size| size < VANISHED) || sizes.is_empty() {
            return Err(io::Error::other(AllZero));
        }
        // A bias before a batch norm has a true gradient of zero, so it is held against its layer's weight.
        let scale = |(name, &size): (&String, &f64)| {
            let in_layer = by_layer.get(layer_of(name)).copied().unwrap_or(size);
            let scale = if size >= NEGLIGIBLE * in_layer { size } else { in_layer };
            (name.clone(), if scale > 0.0 { scale } else { overall.unwrap_or(1.0) })
        };
        Ok(Self {
            scales: sizes.iter().map(scale).collect(),
            largest_gradient: overall.unwrap_or(1.0),
            store,
        })
    }

    /// Another run of `first`, on its scales: a true zero's size is chance, and its error no more telling.
    pub fn beside(store: Store, first: &Self) -> Self {
        Self { store, scales: first.scales.clone(), largest_gradient: first.largest_gradient }
    }

    /// How many times smaller a gradient is than the net's largest, or any other tensor than 1.
    pub fn faintness(&self, name: &str) -> f64 {
        let usual = if is_gradient(name) { self.largest_gradient } else { 1.0 };
        self.scales.get(name).map_or(1.0, |scale| usual / scale)
    }

    /// Whether even the largest gradient is mostly rounding, going by its errors against `f64`.
    pub fn has_only_rounding(&self, against_f64: &Errors) -> bool {
        let mut largest =
            against_f64.iter().filter(|(name, _)| is_gradient(name) && self.faintness(name) == 1.0);
        largest.any(|(_, error)| error.is_finite() && *error > 0.5)
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn errors(&self, other: &Store) -> io::Result<Errors> {
        let mut errors = Errors::new();
        for (name, scale) in &self.scales {
            let expected = self.store.read(name)?;
            let error = match other.read(name) {
                Ok(found) if found.len() == expected.len() => {
                    root_mean_square(
                        found.iter().zip(&expected).map(|(a, b)| f64::from(*a) - f64::from(*b)),
                    ) / scale
                }
                _ => f64::INFINITY,
            };
            errors.insert(name.clone(), if error.is_nan() { f64::INFINITY } else { error });
        }
        // A gradient where the reference has none must be zero.
        for name in other
            .names()?
            .into_iter()
            .filter(|name| is_gradient(name) && !self.scales.contains_key(name))
        {
            if other.read(&name)?.iter().any(|value| *value != 0.0) {
                errors.insert(name, f64::INFINITY);
            }
        }
        Ok(errors)
    }
}
