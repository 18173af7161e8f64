//! Normalises each sample over groups of its channels.

use super::prelude::*;
use burn::nn::{GroupNorm, GroupNormConfig};

inventory::submit!(Kind { names: "group_norm", parse });

#[derive(Debug)]
struct Norm {
    groups: usize,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.may_state("num_channels", 1);
    let groups = layer.keys.size(&["groups", "num_groups"]);
    Arc::new(Norm { groups: layer.keys.need("groups", groups) })
}

impl Op for Norm {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, String> {
        let (x, groups) = (inputs[0].dims, self.groups);
        require(x.len() > 1, || format!("its input {} has no channels", show(x)))?;
        require(x[1].is_multiple_of(groups), || {
            format!("{groups} groups must divide {} channels", x[1])
        })?;
        // Burn refuses a tensor of two values, and PyTorch a batch with one to a group.
        let values: usize = x.iter().product();
        require(values > groups.max(2), || format!("its input {} has too few values", show(x)))?;
        floats(wide(x))
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (groups, channels) = (self.groups, inputs[0].dims[1]);
        let init = move |device: &Device| GroupNormConfig::new(groups, channels).init(device);
        Some(WeightSpec::new(vec![channels], init, format!("nn.GroupNorm({groups}, {channels})")))
    }

    fn traits(&self) -> Traits {
        Traits::keeping(2)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let norm: &GroupNorm = call.module();
        vec![ranked!(call.input.len(), D => norm.forward::<D>(cast(call.floats()))).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Stock
    }

    fn pytorch(&self, call: &Source) -> String {
        call.forward()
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
    assert_refused(&[2, 6, 4], "{ op = 'group_norm', groups = 4 }", "must divide 6");
}
