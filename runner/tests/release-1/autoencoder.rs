//! Trains a small denoising network on a batch of 256 images, holding activations for only 16.
//!
//! `cargo run --release --example autoencoder`

use burn::nn::PaddingConfig2d;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_lean::{Fused, Optimizer, chunked, conv};

#[derive(Module, Debug)]
struct Denoiser {
    hidden: Vec<Conv2d>,
    out: Conv2d,
}

impl Denoiser {
    fn new(device: &Device) -> Self {
        let layer = |channels| {
            Conv2dConfig::new(channels, [3, 3]).with_padding(PaddingConfig2d::Same).init(device)
        };
        Self { hidden: vec![layer([1, 32]), layer([32, 32])], out: layer([32, 1]) }
    }

    fn forward(&self, images: Tensor<4>) -> Tensor<4> {
        let features =
            self.hidden.iter().fold(images, |x, layer| Fused::new().relu().forward(conv(layer, x)));
        conv(&self.out, features)
    }
}

fn main() -> Result<(), burn_lean::Error> {
    let device = Device::flex().autodiff();
    let clean = Tensor::<4>::random([256, 1, 1, 1], Distribution::Default, &device)
        .expand([256, 1, 32, 32]);
    let noisy = clean.clone() + clean.random_like(Distribution::Normal(0.0, 0.3));

    let (mut model, mut optimizer) = (Denoiser::new(&device), Optimizer::adam());
    for step in 1..=10 {
        let restored = chunked(&model, noisy.clone(), 16, Denoiser::forward)?;
        let loss = (restored - clean.clone()).square().mean();
        println!("step {step}: loss {:.4}", loss.clone().into_scalar::<f32>());
        let gradients = burn_lean::backward(loss, &model);
        model = optimizer.step(3e-3, model, gradients);
    }
    Ok(())
}
