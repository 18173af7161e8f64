//! Enlarges the spatial axes by whole factors, or resizes them.

use super::planes::{by_planes, resampled};
use super::prelude::*;
use burn::tensor::module::interpolate;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};
use burn_lean::resample::Map;

inventory::submit!(Kind { names: "upsample interpolate", parse });

#[derive(Debug)]
struct Upsample {
    scale: Vec<usize>,
    size: Option<Vec<Size>>,
    is_linear: bool,
    aligns_corners: bool,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let (axes, keys) = (layer.rank.saturating_sub(2), &mut layer.keys);
    let scale = keys.per_axis(&["scale", "scale_factor"], axes, 1).unwrap_or(vec![2; axes]);
    let modes = [("nearest", false), ("linear bilinear trilinear", true)];
    let is_linear = keys.choice("mode", &modes).unwrap_or(false);
    let aligns_corners = is_linear && keys.flag("align_corners").unwrap_or(false);
    Arc::new(Upsample { scale, size: keys.sizes(&["size"], axes), is_linear, aligns_corners })
}

impl Op for Upsample {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require_spatial(x)?;
        require_axes(x, self.scale.len().min(3))?;
        require_axes(x, self.scale.len())?;
        let mut y = inputs[0].sizes.to_vec();
        y[2..].iter_mut().zip(&self.scale).for_each(|(size, scale)| *size = *size * *scale);
        floats(self.size.as_ref().map_or(y, |size| [&inputs[0].sizes[..2], size].concat()))
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits { has_known_fault: self.is_linear, ..Traits::keeping(0) }
    }

    fn stock(&self, call: Call) -> Vec<Any> {
        let mode =
            || if self.is_linear { InterpolateMode::Bilinear } else { InterpolateMode::Nearest };
        let resize = |x, _, size| {
            interpolate(
                x,
                InterpolateOptions::new(mode())
                    .with_align_corners(self.aligns_corners)
                    .with_output_size(size),
            )
        };
        vec![by_planes(call, resize).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        let linear = Map::Linear { aligns_corners: self.aligns_corners };
        resampled(
            move |_| if self.is_linear { linear } else { Map::Nearest },
            |call| self.stock(call),
        )
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let mode = if self.is_linear {
            ["linear", "bilinear", "trilinear"][call.rank - 3]
        } else {
            "nearest"
        };
        let corners = if self.aligns_corners { ", align_corners=True" } else { "" };
        format!("F.interpolate({}, {}[2:], mode='{mode}'{corners})", call.inputs[0], call.output)
    }

    fn rust(&self, call: &mut Rust) -> String {
        let mode = if self.is_linear { "Bilinear" } else { "Nearest" };
        let options = format!(
            "burn::tensor::ops::InterpolateOptions::new(burn::tensor::ops::InterpolateMode::{mode}).with_align_corners({})",
            self.aligns_corners
        );
        let stock = super::planes::in_rust(call, |x, _, size| {
            format!("burn::tensor::module::interpolate({x}, {options}.with_output_size({size}))")
        });
        let linear = Map::Linear { aligns_corners: self.aligns_corners };
        super::planes::resampled_in_rust(
            call,
            |_| if self.is_linear { linear } else { Map::Nearest },
            stock,
        )
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 2, 3, 4], "{ op = 'upsample', scale = [1, 2, 3] }", &[2, 3, 2, 6, 12]);
    assert_refused(&[1; 6], "{ op = 'upsample' }", "3 more");
}
