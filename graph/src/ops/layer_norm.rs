//! Normalises over the last axes.

use super::prelude::*;
use burn::nn::{LayerNorm, LayerNormConfig};

inventory::submit!(Kind { names: "layer_norm", parse });

#[derive(Debug)]
struct Norm {
    axes: usize,
    epsilon: f64,
    bias: bool,
    is_affine: bool,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let keys = &mut layer.keys;
    let [bias, is_affine] = ["bias", "affine"].map(|key| keys.flag(key).unwrap_or(true));
    Arc::new(Norm {
        axes: keys.count(&["axes"]).unwrap_or(1),
        epsilon: keys.positive(&["eps"]).unwrap_or(1e-5),
        bias,
        is_affine,
    })
}

impl Op for Norm {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(self.axes < x.len(), || {
            format!("its input {} has fewer than {} axes after the batch", show(x), self.axes)
        })?;
        floats(inputs[0].sizes)
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let width = product(&inputs[0].sizes[inputs[0].sizes.len() - self.axes..]);
        let Self { epsilon, bias, .. } = *self;
        let init = move |device: &Device| {
            LayerNormConfig::new(width.get()).with_epsilon(epsilon).with_bias(bias).init(device)
        };
        self.is_affine.then(|| {
            WeightSpec::new(
                vec![width.get()],
                init,
                format!("nn.LayerNorm({width}, {epsilon:?}, bias={})", python_bool(bias)),
            )
        })
    }

    fn traits(&self) -> Traits {
        Traits::keeping(1).in_full().per_token(self.axes == 1)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (outer, inner) = call.input.split_at(call.input.len() - self.axes);
        let rows: Tensor<2> =
            cast(reshaped(call.floats(), &[outer, inner].map(|dims| dims.iter().product())));
        let y = if self.is_affine {
            call.module::<LayerNorm>().forward(rows)
        } else {
            standardised(rows, self.epsilon)
        };
        vec![reshaped(y, call.output).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        use burn_lean::branches::reshape;
        Lean::piece("Norm", |x, call| {
            let (outer, inner) = call.input.split_at(call.input.len() - self.axes);
            let rows = if self.axes == 1 {
                x
            } else {
                reshape(x, &[outer, inner].map(|dims| dims.iter().product()))
            };
            let y = match self.is_affine {
                true => burn_lean::Norm::layer(call.module(), self.epsilon),
                false => burn_lean::Norm::plain_layer(self.epsilon),
            }
            .forward(rows);
            if self.axes == 1 { y } else { reshape(y, call.output) }
        })
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let x = &call.inputs[0];
        if !self.is_affine {
            return format!(
                "F.layer_norm({x}, {x}.shape[-{}:], eps={:?})",
                self.axes, self.epsilon
            );
        }
        format!("$m({x}.flatten(-{})).reshape({x}.shape)", self.axes)
    }

    fn rust(&self, call: &mut Rust) -> String {
        let outer = call.input(0).len() - self.axes;
        let lean = |call: &Rust, norm: String| {
            let rows = call.of_shapes(|dims| {
                format!("{:?}", [product(&dims[0][..outer]), product(&dims[0][outer..])])
            });
            match self.axes {
                1 => format!("burn_lean::Norm::{norm}.forward($0)"),
                _ => format!(
                    "burn_lean::layout::reshape(burn_lean::Norm::{norm}.forward(burn_lean::layout::reshape($0, {rows})), {})",
                    call.shape()
                ),
            }
        };
        if !self.is_affine && call.is_lean() {
            return lean(call, format!("plain_layer({:?})", self.epsilon));
        }
        if !self.is_affine {
            let rows = call.of_shapes(|dims| product(&dims[0][..outer]).to_string());
            call.helper(STANDARDISED);
            return format!("standardised($0, {rows}, {:?})", self.epsilon);
        }
        let setters =
            [call.setter("epsilon", self.epsilon, 1e-5), call.setter("bias", self.bias, true)];
        let width = product(&call.input(0)[outer..]);
        let plain = call.layer("LayerNorm", width.to_string(), &setters);
        if call.is_lean() {
            lean(call, format!("layer(&$m, {:?})", self.epsilon))
        } else if self.axes == 1 {
            plain
        } else {
            format!("$m.forward($0.reshape([-1, {}])).reshape({})", width.as_i64(), call.shape())
        }
    }
}

/// Each row with a mean of 0 and a variance of 1.
pub(super) fn standardised(rows: Tensor<2>, epsilon: f64) -> Tensor<2> {
    let centred = rows.clone() - rows.mean_dim(1);
    centred.clone() / (centred.square().mean_dim(1) + epsilon).sqrt()
}

pub(super) const STANDARDISED: &str = "
/// Each of that many rows with a mean of 0 and a variance of 1.
fn standardised<const D: usize>(x: Tensor<D>, rows: usize, epsilon: f64) -> Tensor<D> {
    let dims = x.dims();
    let x = x.reshape([rows as i64, -1]);
    let centred = x.clone() - x.mean_dim(1);
    (centred.clone() / (centred.square().mean_dim(1) + epsilon).sqrt()).reshape(dims)
}";

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'layer_norm', axes = 2 }", &[2, 3, 4]);
    assert_refused(&[2, 3], "{ op = 'layer_norm', axes = 2 }", "fewer than 2 axes");
}
