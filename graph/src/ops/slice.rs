//! A part of one axis, as Python slices it.

use super::prelude::*;
use burn::tensor::Slice;

inventory::submit!(Kind { names: "slice", parse });

#[derive(Debug)]
struct Cut {
    axis: usize,
    start: Size,
    end: Option<Size>,
    step: usize,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let (axis, keys) = (layer.axis_or_last(), &mut layer.keys);
    let [start, end] = ["start", "end"].map(|key| {
        keys.read(&[key], "a whole number, negative from the end", |keys, value| {
            keys.formula(value, i32::MIN.into())
        })
    });
    Arc::new(Cut {
        axis,
        start: start.unwrap_or_default(),
        end,
        step: keys.count(&["step"]).unwrap_or(1),
    })
}

impl Cut {
    /// The start and the end on an axis of this length.
    fn bounds(&self, len: Size) -> [Size; 2] {
        [self.start, self.end.unwrap_or(len)].map(|given| {
            match if given.value() < 0 { given + len } else { given } {
                at if at.value() < 0 => Size::derived(0, &[at]),
                at if at.value() > len.value() => Size::derived(len.value(), &[at, len]),
                at => at,
            }
        })
    }

    fn range(&self, dims: &[usize]) -> std::ops::Range<usize> {
        let [start, end] = self.bounds(dims[self.axis].into());
        start.get()..end.get()
    }
}

impl Op for Cut {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let mut y = inputs[0].sizes.to_vec();
        let [start, end] = self.bounds(y[self.axis]);
        let len = (end - start + self.step - 1) / self.step;
        y[self.axis] = if len.value() > 0 { len } else { 0.into() };
        floats(y)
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

    fn pytorch(&self, call: &mut Python) -> String {
        format!(
            "{}[{}{}:{}:{}]",
            call.inputs[0],
            ":, ".repeat(self.axis),
            self.start,
            self.end.map_or_else(String::new, |end| end.to_string()),
            self.step
        )
    }

    fn rust(&self, call: &mut Rust) -> String {
        let start = call.of_shapes(|dims| self.bounds(dims[0][self.axis])[0].to_string());
        let end = call.of_shapes(|dims| self.bounds(dims[0][self.axis])[1].to_string());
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
