//! Records a user's model and loss for `burn-repro import`.

mod error;
pub(crate) mod file;
mod panics;
pub(crate) mod record;
mod sizes;
mod weights;

pub use error::CaptureError;
pub use sizes::Sizes;
pub use weights::recordable;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use file::Trace;
use record::Passes;
use std::io::Read;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

/// With more ops than this, a model probably loops over one of its sizes.
const MANY_OPS: usize = 10_000;

/// Records a model and its loss in a trace, which `burn-repro import` turns into a scenario file.
///
/// `build` makes the model and one batch on the device that it is given, and returns the model with its loss. That
/// device records ops and computes nothing, so a model of any size can be captured on any machine. `build` is called
/// several times, with other values for each of its [`Sizes`].
///
/// The trace has the ops, their shapes and the modules' names. It has no weights, data or paths.
///
/// ```
/// use burn::{nn::{LinearConfig, loss::CrossEntropyLossConfig}, prelude::*};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("classifier.trace");
/// burn_meter::capture(path, |device, sizes| {
///     let (model, batch) = (LinearConfig::new(784, 10).init(device), sizes.get("batch", 64));
///     let logits = model.forward(Tensor::<2>::zeros([batch, 784], device));
///     let loss = CrossEntropyLossConfig::new().init(device).forward(logits, Tensor::zeros([batch], device));
///     (model, loss)
/// })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// If the model reads a computed value, is quantized or panics, or if `path` is a file other than a trace. A model
/// that has both batch norm and dropout must go through [`recordable`].
pub fn capture<M: Module>(
    path: impl AsRef<Path>,
    mut build: impl FnMut(&Device, &Sizes) -> (M, Tensor<1>),
) -> Result<(), CaptureError> {
    /// The panic hook and Burn's counter of tensor ids belong to the whole process.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (path, _turn) =
        (path.as_ref(), ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner));
    check_replaceable(path)?;

    let defaults = Sizes::default();
    let mut first = record::record(&mut |device| build(device, &defaults), Passes::Both, true)?;
    let named = defaults.into_named();
    named.iter().try_for_each(check_size)?;
    first.sizes = named.iter().map(|(_, default)| *default).collect();
    let has_autodiff = first.has_autodiff;
    let mut run_at = |values: &[u64], wants_backward: bool| {
        let passes = match (has_autodiff, wants_backward) {
            (true, true) => Passes::Both,
            (true, false) => Passes::Forward,
            (false, _) => Passes::WithoutAutodiff,
        };
        let sizes = Sizes::new(named.clone(), values.to_vec());
        let run = record::record(&mut |device| build(device, &sizes), passes, false).ok()?;
        Some(file::Run { sizes: values.to_vec(), ..run })
    };

    // Burn takes shortcuts for an axis of size 1, which other sizes would not follow.
    if first.sizes.contains(&1) {
        first = run_at(&Vec::from_iter(first.sizes.iter().map(|size| *size.max(&2))), true)
            .unwrap_or(first);
    }
    let (base, is_long, mut runs) = (first.sizes.clone(), first.ops.len() > MANY_OPS, vec![first]);
    let mut all_changed = base.clone();
    for (at, (name, _)) in named.iter().enumerate() {
        let with = |value: u64| {
            let mut values = base.clone();
            values[at] = value;
            // `import --check` runs the smallest batch, and needs its gradients.
            run_at(&values, name == "batch" && value == 2)
        };
        let found = Vec::from_iter(
            other_values(name, base[at], is_long).into_iter().filter_map(with).take(2),
        );
        all_changed[at] = found.last().map_or(base[at], |run| run.sizes[at]);
        runs.extend(found);
    }
    runs.extend((named.len() > 1).then(|| run_at(&all_changed, false)).flatten());

    let type_name = std::any::type_name::<M>().split('<').next().unwrap_or_default();
    let model = type_name
        .rsplit("::")
        .next()
        .unwrap_or_default()
        .trim_matches(|c: char| !c.is_alphanumeric());
    let trace = Trace { model: model.to_owned(), sizes: named, runs };
    std::fs::write(path, trace.to_bytes())
        .map_err(|cause| CaptureError::NotWritten { path: path.to_owned(), cause })
}

/// The values to try for a size, best first. Multiples keep whatever the size is divisible by.
fn other_values(name: &str, value: u64, prefers_less: bool) -> Vec<u64> {
    let (more, less) = ([2, 3].map(|times| value.saturating_mul(times)), [value / 2, value / 4]);
    let scaled = if prefers_less { [less, more] } else { [more, less] }.concat();
    let mut values = Vec::new();
    for own in (name == "batch")
        .then_some(2)
        .into_iter()
        .chain(scaled)
        .chain([1, 2].map(|by| value.saturating_sub(by)))
    {
        values.extend((own >= 2 && own != value && !values.contains(&own)).then_some(own));
    }
    values
}

fn check_size((name, default): &(String, u64)) -> Result<(), CaptureError> {
    let is_word = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    match default {
        _ if !is_word => Err(CaptureError::Invalid(format!(
            "the size `{name}` needs a name of letters, digits and `_` that starts with a letter"
        ))),
        0 => Err(CaptureError::Invalid(format!("the size `{name}` must be at least 1"))),
        _ => Ok(()),
    }
}

fn check_replaceable(path: &Path) -> Result<(), CaptureError> {
    let mut start = Vec::new();
    // A file that cannot be read fails to be written too, with the better message.
    let _ = std::fs::File::open(path)
        .and_then(|file| file.take(Trace::MAGIC.len() as u64).read_to_end(&mut start));
    match Trace::MAGIC.starts_with(&start) {
        true => Ok(()),
        false => Err(CaptureError::Invalid(format!(
            "{} exists and is not a trace, so it stays as it is",
            path.display()
        ))),
    }
}
