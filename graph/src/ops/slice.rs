//! A part of one axis, as Python slices it.

use super::prelude::*;
use burn::tensor::Slice;

inventory::submit!(Kind { names: "slice", parse });

#[derive(Debug)]
struct Cut {
    axis: usize,
    start: i64,
    end: i64,
    step: usize,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let (axis, keys) = (layer.axis_or_last(), &mut layer.keys);
    let [start, end] = ["start", "end"].map(|key| {
        keys.read(&[key], "a whole number, negative from the end", |keys, value| {
            keys.integer(value, i32::MIN.into())
        })
    });
    Arc::new(Cut {
        axis,
        start: start.unwrap_or(0),
        end: end.unwrap_or(i64::MAX),
        step: keys.size(&["step"]).unwrap_or(1),
    })
}

impl Cut {
    fn range(&self, dims: &[usize]) -> std::ops::Range<usize> {
        let len = dims[self.axis] as i64;
        let [start, end] = [self.start, self.end]
            .map(|at| (if at < 0 { at + len } else { at }).clamp(0, len) as usize);
        start..end
    }
}

impl Op for Cut {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, String> {
        let mut y = inputs[0].dims.to_vec();
        y[self.axis] = self.range(&y).len().div_ceil(self.step);
        floats(wide(&y))
    }

    bare!(Traits::keeping(0));

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let range = self.range(call.input);
        let slice = Slice::new(range.start as isize, Some(range.end as isize), self.step as isize);
        vec![
            ranked!(call.input.len(), D => cast::<1, D>(call.floats()).slice_dim(self.axis, slice))
                .into(),
        ]
    }

    fn pytorch(&self, call: &Source) -> String {
        format!(
            "{}[{}{}:{}:{}]",
            call.inputs[0],
            ":, ".repeat(self.axis),
            self.start,
            self.end,
            self.step
        )
    }

    fn rust(&self, call: &mut Rust) -> String {
        let start = call.of_shapes(|dims| self.range(dims[0]).start.to_string());
        let end = call.of_shapes(|dims| self.range(dims[0]).end.to_string());
        let step = if self.step > 1 { format!(";{}", self.step) } else { String::new() };
        format!("$0.slice_dim({}, s![{start}..{end}{step}])", self.axis)
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 9], "{ op = 'slice', start = 1, end = -1, step = 3 }", &[2, 3]);
    assert_refused(&[2, 3], "{ op = 'slice', start = 3 }", "nothing on it");
}
