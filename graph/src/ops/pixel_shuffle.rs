//! Trades an image's channels for its height and width.

use super::prelude::*;
use burn::nn::PixelShuffleConfig;

inventory::submit!(Kind { names: "pixel_shuffle", parse });

#[derive(Debug)]
struct Shuffle(usize);

fn parse(Layer { keys, .. }: &mut Layer) -> Arc<dyn Op> {
    Arc::new(Shuffle(keys.count(&["scale", "upscale_factor"]).unwrap_or(2)))
}

impl Op for Shuffle {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        require_axes(inputs[0].dims, 2)?;
        let (x, scale) = (inputs[0].sizes, self.0);
        require(x[1].get().is_multiple_of(scale * scale), || {
            format!("{scale} squared must divide {} channels", x[1].value())
        })?;
        floats([x[0], x[1] / (scale * scale), x[2] * scale, x[3] * scale])
    }

    bare!(Traits::keeping(0));

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![PixelShuffleConfig::new(self.0).init().forward(cast(call.floats())).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("F.pixel_shuffle({}, {})", call.inputs[0], self.0)
    }

    fn rust(&self, call: &mut Rust) -> String {
        call.module(
            "burn::nn::PixelShuffle",
            format!("burn::nn::PixelShuffleConfig::new({}).init()", self.0),
        );
        "$m.forward($0)".to_owned()
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 8, 3, 2], "{ op = 'pixel_shuffle' }", &[2, 2, 6, 4]);
    assert_refused(&[2, 6, 3, 2], "{ op = 'pixel_shuffle' }", "must divide");
}
