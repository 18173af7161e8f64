//! Normalises each sample over groups of its channels, or for an instance norm over each.

use super::prelude::*;
use burn::nn::{GroupNorm, GroupNormConfig};

inventory::submit!(Kind { names: "group_norm", parse });

inventory::submit!(Kind {
    names: "instance_norm instance_norm1d instance_norm2d instance_norm3d",
    parse: |layer| {
        layer.may_state("num_features", 1);
        with_options(None, layer)
    }
});

#[derive(Debug)]
struct Norm {
    /// `None` is one for each channel.
    groups: Option<Size>,
    epsilon: f64,
    is_affine: bool,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.may_state("num_channels", 1);
    let groups = layer.keys.size(&["groups", "num_groups"]);
    with_options(Some(layer.keys.need("groups", groups)), layer)
}

fn with_options(groups: Option<Size>, Layer { keys, .. }: &mut Layer) -> Arc<dyn Op> {
    let is_affine = keys.flag("affine").unwrap_or(groups.is_some());
    Arc::new(Norm { groups, epsilon: keys.positive(&["eps"]).unwrap_or(1e-5), is_affine })
}

impl Op for Norm {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(x.len() > 1, || format!("its input {} has no channels", show(x)))?;
        let groups = self.groups.map_or(x[1], Size::get);
        require(x[1].is_multiple_of(groups), || {
            format!("{groups} groups must divide {} channels", x[1])
        })?;
        // Burn refuses a tensor of two values, and PyTorch a batch with one to a group.
        let values: usize = x.iter().product();
        require(values > groups.max(2), || format!("its input {} has too few values", show(x)))?;
        floats(inputs[0].sizes)
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (channels, epsilon) = (inputs[0].sizes[1], self.epsilon);
        let groups = self.groups.unwrap_or(channels);
        let init = move |device: &Device| {
            GroupNormConfig::new(groups.get(), channels.get()).with_epsilon(epsilon).init(device)
        };
        self.is_affine.then(|| {
            WeightSpec::new(
                vec![channels.get()],
                init,
                format!("nn.GroupNorm({groups}, {channels}, {epsilon:?})"),
            )
        })
    }

    fn traits(&self) -> Traits {
        Traits::keeping(1).in_full()
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        if !self.is_affine {
            let rows = call.input[0] * self.groups.map_or(call.input[1], Size::get);
            let x = reshaped(call.floats(), &[rows, call.input.iter().product::<usize>() / rows]);
            return vec![
                reshaped(super::layer_norm::standardised(cast(x), self.epsilon), call.output)
                    .into(),
            ];
        }
        let norm: &GroupNorm = call.module();
        vec![ranked!(call.input.len(), D => norm.forward::<D>(cast(call.floats()))).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::piece("Norm", |x, call| {
            if self.is_affine {
                return burn_lean::Norm::group(call.module()).forward(x);
            }
            let config =
                GroupNormConfig::new(self.groups.map_or(call.input[1], Size::get), call.input[1]);
            burn_lean::Norm::group(
                &config.with_epsilon(self.epsilon).with_affine(false).init(call.device),
            )
            .forward(x)
        })
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let x = &call.inputs[0];
        let groups =
            self.groups.map_or_else(|| format!("{x}.shape[1]"), |groups| groups.to_string());
        if self.is_affine {
            call.forward()
        } else {
            format!("F.group_norm({x}, {groups}, eps={:?})", self.epsilon)
        }
    }

    fn rust(&self, call: &mut Rust) -> String {
        let channels = call.input(0)[1];
        if !self.is_affine && call.is_lean() {
            let config = format!(
                "burn::nn::GroupNormConfig::new({}, {channels})",
                self.groups.unwrap_or(channels)
            );
            return format!(
                "burn_lean::Norm::group(&{config}.with_epsilon({:?}).with_affine(false).init(device)).forward($0)",
                self.epsilon
            );
        }
        if !self.is_affine {
            let rows =
                call.of_shapes(|dims| (dims[0][0] * self.groups.unwrap_or(dims[0][1])).to_string());
            call.helper(super::layer_norm::STANDARDISED);
            return format!("standardised($0, {rows}, {:?})", self.epsilon);
        }
        let epsilon = call.setter("epsilon", self.epsilon, 1e-5);
        let stock = call.layer(
            "GroupNorm",
            format!("{}, {channels}", self.groups.unwrap_or(channels)),
            &[epsilon],
        );
        call.either(stock, "burn_lean::Norm::group(&$m).forward($0)")
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 6], "{ op = 'group_norm', groups = 2 }", &[2, 6]);
    assert_runs(
        &[2, 6, 4, 5],
        "{ op = 'GroupNorm', num_groups = 3, num_channels = 6 }",
        &[2, 6, 4, 5],
    );
    assert_runs(&[2, 6, 4], "{ op = 'InstanceNorm1d' }", &[2, 6, 4]);
    assert_refused(&[2, 6, 4], "{ op = 'group_norm', groups = 4 }", "must divide 6");
}
