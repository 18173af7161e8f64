//! What `import --input` says.

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

/// One `--input`.
#[derive(Clone, Debug, Serialize)]
pub struct Input {
    axes: Vec<(Option<String>, u64)>,
    is_int: bool,
}

impl std::str::FromStr for Input {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (shape, kind) = text.split_once(':').unwrap_or((text, "float"));
        let is_int = match kind.trim() {
            "int" => true,
            "float" => false,
            other => bail!("the type `{other}` must be `int` or `float`"),
        };
        let axis = |(at, axis): (usize, &str)| {
            let (name, size) =
                axis.split_once('=').map_or((None, axis), |(name, size)| (Some(name.trim()), size));
            let is_word = |name: &str| {
                name.starts_with(|c: char| c.is_ascii_alphabetic())
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            };
            let size = size
                .trim()
                .parse()
                .ok()
                .filter(|size| (1..=1 << 31).contains(size) && name.is_none_or(is_word));
            let size = size.with_context(|| {
                format!("`{axis}` must be a positive size or NAME=SIZE, as in 2,tokens=1024:int")
            })?;
            Ok((name.or((at == 0).then_some("batch")).map(str::to_owned), size))
        };
        let axes = shape
            .trim()
            .trim_matches(['[', ']', '(', ')'])
            .split(',')
            .enumerate()
            .map(axis)
            .collect::<Result<Vec<_>>>()?;
        ensure!(axes.len() <= 6, "an input may have at most 6 axes");
        Ok(Self { axes, is_int })
    }
}

/// A later input whose first axis has another size is not by sample, as a table or a mask is not.
pub fn with_one_batch(inputs: &[Input]) -> Vec<Input> {
    let mut inputs = inputs.to_vec();
    let batch = inputs.first().map(|first| first.axes[0].clone());
    for input in inputs.iter_mut().filter(|input| Some(&input.axes[0]) != batch.as_ref()) {
        input.axes[0].0.take_if(|name| name == "batch");
    }
    inputs
}
