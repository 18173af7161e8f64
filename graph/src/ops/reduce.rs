//! The sum, the mean or an extreme over some axes.

use super::prelude::*;
use super::row_major;

inventory::submit!(Kind { names: "sum", parse: |layer| parse(Function::Sum, layer) });
inventory::submit!(Kind { names: "mean", parse: |layer| parse(Function::Mean, layer) });
inventory::submit!(Kind { names: "max amax", parse: |layer| parse(Function::Max, layer) });
inventory::submit!(Kind { names: "min amin", parse: |layer| parse(Function::Min, layer) });

#[derive(Debug)]
enum Function {
    Sum,
    Mean,
    Max,
    Min,
}

#[derive(Debug)]
struct Reduce {
    function: Function,
    axes: Vec<usize>,
    keep: bool,
}

fn parse(function: Function, Layer { keys, rank, .. }: &mut Layer) -> Arc<dyn Op> {
    let axes = keys.read(
        &["axes", "axis", "dim"],
        &format!("an axis from 0 to {}, or a list of them", *rank - 1),
        |keys, value| {
            let listed = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            listed
                .iter()
                .map(|axis| keys.axis(axis, *rank))
                .collect::<Option<std::collections::BTreeSet<_>>>()
                .filter(|axes| !axes.is_empty())
        },
    );
    Arc::new(Reduce {
        function,
        axes: Vec::from_iter(keys.need("axes", axes)),
        keep: keys.flag("keep").unwrap_or(false),
    })
}

impl Op for Reduce {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let size = |(axis, size): (usize, &Size)| {
            if self.axes.contains(&axis) { self.keep.then_some(1.into()) } else { Some(*size) }
        };
        let left = Vec::from_iter(inputs[0].sizes.iter().enumerate().filter_map(size));
        floats(if left.is_empty() { vec![1.into()] } else { left })
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits { has_known_fault: true, ..Traits::keeping(0).in_full() }
    }

    fn lean(&self, rank: usize) -> Lean<'_> {
        row_major::lean(self, rank)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let reduced = ranked!(call.input.len(), D => self.axes.iter().rfold(cast::<1, D>(call.floats()), |x, &axis| match self.function {
            Function::Sum => x.sum_dim(axis),
            Function::Mean => x.mean_dim(axis),
            Function::Max => x.max_dim(axis),
            Function::Min => x.min_dim(axis),
        }));
        vec![Any::Float(if self.keep { reduced } else { reshaped(reduced, call.output) })]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let function = match self.function {
            Function::Sum => "sum",
            Function::Mean => "mean",
            Function::Max => "amax",
            Function::Min => "amin",
        };
        format!("{}.{function}({:?}).reshape({})", call.inputs[0], self.axes, call.output)
    }

    fn rust(&self, call: &mut Rust) -> String {
        let function = format!("{:?}", self.function).to_lowercase();
        let calls = String::from_iter(
            self.axes.iter().rev().map(|axis| format!(".{function}_dim({axis})")),
        );
        let stock = match call.input(0).len() - self.axes.len() {
            _ if self.keep => format!("$0{calls}"),
            0 => format!("$0{calls}.reshape([1])"),
            rank => format!("$0{calls}.squeeze_dims::<{rank}>(&{:?})", self.axes),
        };
        row_major::in_rust(call, stock)
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'max', axes = [0, -1], keep = true }", &[1, 3, 1]);
    assert_runs(&[2, 3], "{ op = 'mean', axis = 1 }, { op = 'sum', axis = 0 }", &[1]);
}
