//! Normalises each channel over the batch, or when frozen by its running statistics.

use super::prelude::*;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn_repro_model::settle_statistics;

inventory::submit!(Kind { names: "batch_norm batch_norm1d batch_norm2d batch_norm3d", parse });

#[derive(Debug)]
struct Norm {
    frozen: bool,
    epsilon: f64,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.may_state("num_features", 1);
    Arc::new(Norm {
        frozen: layer.keys.flag("frozen").unwrap_or(false),
        epsilon: layer.keys.positive(&["eps"]).unwrap_or(1e-5),
    })
}

impl Op for Norm {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(x.len() > 1, || format!("its input {} has no channels", show(x)))?;
        require(x.len() < 6, || {
            format!("its input {} has more than three axes after the channels", show(x))
        })?;
        let values = x.iter().product::<usize>() / x[1];
        require(self.frozen || values > 1, || {
            format!("{} has one value per channel; raise the batch or set `frozen = true`", show(x))
        })?;
        floats(inputs[0].sizes)
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (channels, axes, trains) =
            (inputs[0].dims[1], inputs[0].dims.len().max(3) - 2, !self.frozen);
        let epsilon = self.epsilon;
        let init = move |device: &Device| {
            let norm = BatchNormConfig::new(channels).with_epsilon(epsilon).init(device);
            BatchNorm { training: norm.training.with_value(trains), ..norm }
        };
        Some(WeightSpec::new(
            vec![channels],
            init,
            format!(
                "nn.BatchNorm{axes}d({}, {epsilon:?}){}",
                inputs[0].sizes[1],
                if trains { "" } else { ".eval()" }
            ),
        ))
    }

    fn traits(&self) -> Traits {
        Traits { differs_in_training: !self.frozen, ..Traits::keeping(1).in_full() }
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let norm: &BatchNorm = call.module();
        let y = ranked!(call.input.len(), D in [2 3 4 5] => norm.forward::<D>(cast(call.floats())));
        settle_statistics(norm);
        vec![y.into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Fused(Part::Norm)
    }

    fn pytorch(&self, call: &mut Python) -> String {
        call.forward()
    }

    fn rust(&self, call: &mut Rust) -> String {
        let epsilon = call.setter("epsilon", self.epsilon, 1e-5);
        let mut init =
            format!("burn::nn::BatchNormConfig::new({}){epsilon}.init(device)", call.input(0)[1]);
        if self.frozen {
            call.helper(FIXED);
            init = format!("with_fixed_statistics({init})");
        }
        call.module("burn::nn::BatchNorm", init);
        "$m.forward($0)".to_owned()
    }
}

const FIXED: &str = "
fn with_fixed_statistics(norm: BatchNorm) -> BatchNorm {
    BatchNorm { training: norm.training.with_value(false), ..norm }
}";

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'batch_norm' }", &[2, 3, 4]);
    assert_refused(&[1, 3], "{ op = 'batch_norm' }", "one value per channel");
}
