//! Measures a training loop of your own. The lines that mention `meter` are all that it adds.
//!
//! `cargo run --release --example own_loop [RESULTS_FOLDER]`

use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::{Distribution, activation::relu};
use burn_meter::{Meter, Phase, layer};

#[global_allocator]
static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;

#[derive(Module, Debug)]
struct Mlp {
    hidden: Linear,
    out: Linear,
}

impl Mlp {
    /// Naming layers is optional.
    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let x = layer("hidden", x, |x| relu(self.hidden.forward(x)));
        layer("out", x, |x| self.out.forward(x))
    }
}

fn main() -> Result<(), burn_meter::ResultsError> {
    let device = Device::flex().autodiff();
    let meter = Meter::new(&device);

    let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(&device);
    let mut model = meter.model(Mlp { hidden: linear(256, 2048), out: linear(2048, 1) });
    let mut optimizer = AdamConfig::new().init();
    let x = Tensor::random([4096, 256], Distribution::Default, &device);

    for _ in 0..3 {
        model = meter.step(|| {
            let loss = meter.phase(Phase::Forward, || model.forward(x.clone()).square().mean());
            meter.loss(&loss);
            let gradients = meter
                .phase(Phase::Backward, || GradientsParams::from_grads(loss.backward(), &model));
            meter.phase(Phase::Optimizer, || optimizer.step(1e-3, model, gradients))
        });
    }
    meter.save(std::env::args().nth(1).unwrap_or("results".into()), "my-mlp")
}
