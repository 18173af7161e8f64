//! Adds values before and after the last axes.

use super::prelude::*;
use burn::tensor::ops::PadMode;

inventory::submit!(Kind { names: "pad", parse });

#[derive(Debug)]
struct Pad {
    /// Before and after, from the last axis back, as PyTorch lists them.
    padding: Vec<usize>,
    mode: &'static str,
    value: f64,
}

fn parse(Layer { keys, rank, .. }: &mut Layer) -> Arc<dyn Op> {
    let expected =
        "a list of what comes before and after the last axis, then the one before it, and so on";
    let padding = keys.read(&["padding", "pad"], expected, |keys, value| {
        let len = value.as_array()?.len();
        keys.spread(value, len, 0).filter(|_| len % 2 == 0 && (2..=2 * *rank).contains(&len))
    });
    let modes = ["constant", "reflect", "replicate"].map(|mode| (mode, mode));
    let (mode, value) =
        (keys.choice("mode", &modes).unwrap_or("constant"), keys.number(&["value"]).unwrap_or(0.0));
    Arc::new(Pad { padding: keys.need("padding", padding), mode, value })
}

impl Pad {
    fn of_axis(&self, axis: usize, rank: usize) -> (usize, usize) {
        self.padding.chunks(2).nth(rank - 1 - axis).map_or((0, 0), |pair| (pair[0], pair[1]))
    }
}

impl Op for Pad {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let (x, axes) = (inputs[0].dims, self.padding.len() / 2);
        let is_spatial = axes <= 3 && (axes + 1..=axes + 2).contains(&x.len());
        require(self.mode == "constant" || is_spatial, || {
            format!("`{}` pads the spatial axes of {}, all and only those", self.mode, show(x))
        })?;
        let size = |axis: usize| {
            let (before, after) = self.of_axis(axis, x.len());
            require(self.mode != "reflect" || before.max(after) < x[axis], || {
                format!("{} is too short to reflect that far", show(x))
            })?;
            Ok(inputs[0].sizes[axis] + before + after)
        };
        floats((0..x.len()).map(size).collect::<Result<Vec<_>, Error>>()?)
    }

    bare!(Traits::keeping(0));

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let mode = match self.mode {
            "reflect" => PadMode::Reflect,
            "replicate" => PadMode::Edge,
            _ => PadMode::Constant(self.value as f32),
        };
        vec![ranked!(call.input.len(), D => padded(cast::<1, D>(call.floats()), std::array::from_fn::<_, D, _>(|axis| self.of_axis(axis, D)), mode)).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let value =
            if self.mode == "constant" { python_float(self.value) } else { "None".to_owned() };
        format!("F.pad({}, {:?}, '{}', {value})", call.inputs[0], self.padding, self.mode)
    }

    fn rust(&self, call: &mut Rust) -> String {
        let rank = call.output().len();
        let mode = match self.mode {
            "reflect" => "Reflect".to_owned(),
            "replicate" => "Edge".to_owned(),
            _ => format!("Constant({})", rust_float(self.value).replace("f64", "f32")),
        };
        let padding = Vec::from_iter((0..rank).map(|axis| self.of_axis(axis, rank)));
        format!("$0.pad({padding:?}, burn::tensor::ops::PadMode::{mode})")
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3, 4],
        "{ op = 'pad', padding = [1, 2], mode = 'reflect' }, { op = 'pad', padding = [0, 0, 1, 0] }",
        &[2, 4, 7],
    );
    assert_refused(&[2, 3, 2], "{ op = 'pad', padding = [2, 0], mode = 'reflect' }", "too short");
}
