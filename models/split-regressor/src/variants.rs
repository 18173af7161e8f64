//! The temporal half gets a batch size of its own. The spatial half still sees the whole batch,
//! so its batch statistics are unchanged.

use crate::stock::{Spatial, SplitRegressor, Temporal, as_images};
use burn::prelude::*;
use burn_lean::{Fused, Recompute, conv};
use burn_meter::layer;

impl SplitRegressor {
    pub fn forward_lean(&self, frames: Tensor<4>, chunk: usize) -> Tensor<4> {
        let [batch, width, height, time] = frames.dims();
        let features = layer("temporal", frames.reshape([batch * width * height, 1, time]), |x| {
            Recompute::new()
                .only_lean_dropout()
                .chunked(&self.temporal, x, chunk, Temporal::forward_lean)
                .expect("the temporal half is per-sample")
        });
        layer("spatial", as_images(features, [batch, width, height]), |x| {
            self.spatial.forward_lean(x)
        })
    }

    /// The poster's attempt: the temporal half in chunks, but all in one graph.
    pub fn forward_loop(&self, frames: Tensor<4>, chunk: usize) -> Tensor<4> {
        let [batch, width, height, time] = frames.dims();
        let features = layer("temporal", frames.reshape([batch * width * height, 1, time]), |x| {
            let parts = x.split(chunk, 0).into_iter().map(|part| self.temporal.forward(part));
            Tensor::cat(parts.collect(), 0)
        });
        layer("spatial", as_images(features, [batch, width, height]), |x| self.spatial.forward(x))
    }
}

impl Temporal {
    fn forward_lean(&self, signals: Tensor<3>) -> Tensor<2> {
        let pool = Fused::new().max_pool([2]).relu();
        let x = pool.forward(conv(&self.conv1, signals));
        let x = pool.forward(conv(&self.conv2, x));
        burn_lean::global_avg_pool(Fused::new().relu().forward(conv(&self.conv3, x)))
    }
}

impl Spatial {
    fn forward_lean(&self, features: Tensor<4>) -> Tensor<4> {
        let x = layer("conv1", features, |x| conv(&self.conv1, x));
        let x = layer("norm1", x, |x| Fused::new().norm(&self.norm1).relu().forward(x));
        let x = layer("conv2", x, |x| conv(&self.conv2, x));
        let x = layer("norm2", x, |x| Fused::new().norm(&self.norm2).relu().forward(x));
        layer("out", x, |x| conv(&self.out, x))
    }
}
