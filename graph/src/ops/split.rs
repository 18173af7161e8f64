//! Cuts one axis into parts, each of which gets a name.

use super::prelude::*;

inventory::submit!(Kind { names: "split chunk", parse });

#[derive(Debug)]
struct Split {
    axis: usize,
    parts: usize,
    sizes: Option<Vec<Size>>,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let (axis, parts) = (layer.axis_or_last(), layer.names.len());
    layer.keys.need("names", (parts > 1).then_some(()));
    Arc::new(Split { axis, parts, sizes: layer.keys.sizes(&["sizes"], parts) })
}

impl Split {
    fn formulas(&self, whole: Size) -> Vec<Size> {
        self.sizes.clone().unwrap_or_else(|| vec![whole / self.parts; self.parts])
    }

    fn sizes(&self, x: &[usize]) -> Vec<usize> {
        values(&self.formulas(x[self.axis].into()))
    }
}

impl Op for Split {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let (x, sizes) = (inputs[0].dims, self.sizes(inputs[0].dims));
        require(sizes.iter().sum::<usize>() == x[self.axis], || {
            format!("parts of {} do not make axis {} of {}", show(&sizes), self.axis, show(x))
        })?;
        let x = inputs[0].sizes;
        let part = |size| {
            Type::new([&x[..self.axis], &[size], &x[self.axis + 1..]].concat(), Element::Float)
        };
        Ok(self.formulas(x[self.axis]).into_iter().map(part).collect())
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::keeping(0)
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Piece(
            "",
            Box::new(|mut call| {
                let parts =
                    burn_lean::branches::split(call.floats(), self.sizes(call.input), self.axis);
                parts.into_iter().map(Any::Float).collect()
            }),
        )
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (x, mut end) = (call.floats(), 0);
        let part = |size: usize| {
            end += size;
            ranked!(call.input.len(), D => cast::<1, D>(x.clone()).narrow(self.axis, end - size, size)).into()
        };
        self.sizes(call.input).into_iter().map(part).collect()
    }

    fn pytorch(&self, call: &mut Python) -> String {
        match &self.sizes {
            Some(sizes) => format!("{}.split({sizes:?}, {})", call.inputs[0], self.axis),
            None => format!("{}.chunk({}, {})", call.inputs[0], self.parts, self.axis),
        }
    }

    fn rust(&self, call: &mut Rust) -> String {
        if call.is_lean() {
            let sizes = match &self.sizes {
                Some(sizes) => format!("{sizes:?}"),
                None => call.of_shapes(|dims| format!("[{}; {}]", dims[1][self.axis], self.parts)),
            };
            return format!("burn_lean::layout::split($0, {sizes}, {})", self.axis);
        }
        let parts = match &self.sizes {
            Some(sizes) => format!("split_with_sizes(vec!{sizes:?}, {})", self.axis),
            None => format!("chunk({}, {})", self.parts, self.axis),
        };
        format!("$0.{parts}.try_into().unwrap()")
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 6],
        "{ op = 'split', names = ['a', 'b'], sizes = [2, 4] }, { op = 'relu', from = 'b' }",
        &[2, 4],
    );
    assert_refused(&[2, 7], "{ op = 'split', names = ['a', 'b'] }", "do not make");
}
