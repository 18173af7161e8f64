//! A tensor whose values are in the file. Like `arange`, it is in `f32` or better.

use super::arange::{EXACT_IN_PYTHON, exact};
use super::prelude::*;

inventory::submit!(Kind { names: "constant", parse });

/// Each pass builds the values on the host, also in a prediction.
const MOST_VALUES: usize = 1 << 26;

#[derive(Debug)]
struct Constant {
    shape: Vec<Size>,
    /// In row-major order. A single one fills the whole shape.
    values: Vec<f64>,
    /// How often each value comes in a row, if not once.
    counts: Option<Vec<usize>>,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.is_source = true;
    let keys = &mut layer.keys;
    let (shape, values) = (keys.shape("shape"), keys.numbers("values"));
    let counts = keys.read(&["counts"], "a list of positive whole numbers", |keys, value| {
        value.as_array()?.iter().map(|count| Some(keys.integer(count, 1)? as usize)).collect()
    });
    Arc::new(Constant {
        shape: keys.need("shape", shape),
        values: keys.need("values", values),
        counts,
    })
}

impl Op for Constant {
    fn outputs(&self, _: &[Operand]) -> Result<Vec<Type>, Error> {
        let (listed, needed) = (self.values.len(), product(&self.shape).value());
        require(self.counts.as_ref().is_none_or(|counts| counts.len() == listed), || {
            "`counts` must be as long as `values`".into()
        })?;
        let given = self.counts.as_ref().map_or(listed, |counts| counts.iter().sum());
        require(listed == 1 || given as i128 == needed, || {
            format!("it has {given} values, and its shape takes {needed}")
        })?;
        require(given <= MOST_VALUES, || {
            format!("a constant may list at most {MOST_VALUES} values")
        })?;
        floats(&*self.shape)
    }

    bare!(Traits { is_exact_constant: true, ..Traits::keeping(0).in_full() });

    fn stock(&self, call: Call) -> Vec<Any> {
        let options = (call.device, exact(call.device));
        let flat = match (&self.values[..], &self.counts) {
            ([only], _) => Floats::full([product(&self.shape).get()], *only, options),
            (values, None) => Floats::from_data(values, options),
            (values, Some(counts)) => Floats::from_data(&repeated(values, counts)[..], options),
        };
        vec![reshaped(flat, call.output).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        call.field = Some("OnDevice()".to_owned());
        let values =
            Vec::from_iter(self.values.iter().map(|value| python_float(*value))).join(", ");
        let options = format!("dtype={EXACT_IN_PYTHON}, device=$m()");
        match &self.counts {
            _ if self.values.len() == 1 => {
                format!("torch.full({}, {values}, {options})", call.output)
            }
            None => format!("torch.tensor([{values}], {options}).reshape({})", call.output),
            Some(counts) => format!(
                "torch.tensor([{values}], {options}).repeat_interleave(torch.tensor({counts:?}, device=$m())).reshape({})",
                call.output
            ),
        }
    }

    fn rust(&self, call: &mut Rust) -> String {
        let Self { shape, values, counts } = self;
        let (list, options) = (
            Vec::from_iter(values.iter().map(|value| rust_float(*value))).join(", "),
            "(device, burn::tensor::DType::F32)",
        );
        match counts {
            _ if values.len() == 1 => {
                format!("Tensor::<{}>::full({shape:?}, {list}, {options})", shape.len())
            }
            None => format!("Tensor::<1>::from_data([{list}], {options}).reshape({shape:?})"),
            Some(counts) => {
                call.helper(include_str!("constant/repeated.rs"));
                format!(
                    "Tensor::<1>::from_data(&repeated(&[{list}], &{counts:?})[..], {options}).reshape({shape:?})"
                )
            }
        }
    }
}

include!("constant/repeated.rs");

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    for values in ["values = [7]", "values = [1, 2, 3]", "values = [0, -inf], counts = [2, 1]"] {
        assert_runs(
            &[2, 3],
            &format!(
                "{{ op = 'constant', shape = [3], {values} }}, {{ op = 'exp' }}, {{ op = 'mul', with = 'input' }}"
            ),
            &[2, 3],
        );
    }
    assert_refused(&[2, 3], "{ op = 'constant', shape = [3], values = [1, 2] }", "it has 2 values");
}
