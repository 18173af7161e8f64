//! Fine-tunes a stack of linear layers with QLoRA, and sets its peak beside what such a step has to hold.
//!
//! `cargo run --release --example qlora`

use burn::module::{Lora, QLora, Quantizer};
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::quantization::{Calibration, QuantScheme, QuantValue, ScaleDtype};
use burn_meter::{Meter, Phase};

#[global_allocator]
static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;

const LAYERS: usize = 8;
const WIDTH: usize = 2048;
const ROWS: usize = 128;
const RANK: usize = 16;
const VALUES_PER_SCALE: u8 = 32;

/// Each layer is quantized before the next is made, so the dense model never exists.
fn stack(device: &Device) -> Vec<Linear> {
    let scheme = QuantScheme::default()
        .with_value(QuantValue::Q8S)
        .per_block([VALUES_PER_SCALE], ScaleDtype::F32);
    let qlora = || QLora::new(Lora::new(RANK, 32.0), Quantizer::new(Calibration::MinMax, scheme));
    (0..LAYERS).map(|_| LinearConfig::new(WIDTH, WIDTH).init(device).apply_qlora(qlora())).collect()
}

/// The most that is alive during the steps.
fn peak(forward: fn(&Linear, Tensor<2>) -> Tensor<2>) -> u64 {
    let device = Device::flex().autodiff();
    let meter = Meter::new(&device);
    let (mut model, mut optimizer) = (stack(&device), burn_lean::Optimizer::adam());
    let x = Tensor::<2>::random([ROWS, WIDTH], Distribution::Default, &device);
    for _ in 0..3 {
        model = meter.step(|| {
            let loss = meter.phase(Phase::Forward, || {
                model.iter().fold(x.clone(), |x, layer| forward(layer, x)).square().mean()
            });
            let gradients = meter.phase(Phase::Backward, || burn_lean::backward(loss, &model));
            meter.phase(Phase::Optimizer, || optimizer.step(1e-3, model, gradients))
        });
    }
    let steps = meter.record("qlora").phases.into_iter().filter(|row| row.step > 1);
    steps.filter_map(|row| row.peak_bytes).max().expect("the allocator counts")
}

fn main() {
    const FLOAT: usize = size_of::<f32>();
    let matrix = WIDTH * WIDTH;
    let parts = [
        ("packed weights", LAYERS * (matrix + matrix / usize::from(VALUES_PER_SCALE) * FLOAT)),
        ("adapters, their gradients and Adam's moments", 4 * LAYERS * 2 * WIDTH * RANK * FLOAT),
        ("activations", (LAYERS + 1) * ROWS * WIDTH * FLOAT),
        ("one dequantized block", matrix / 8 * FLOAT),
    ];
    let (mib, needed) = (
        |bytes: f64| bytes / f64::from(1 << 20),
        parts.iter().map(|(_, bytes)| *bytes as f64).sum(),
    );
    parts.iter().for_each(|(name, bytes)| println!("{:7.1} MiB  {name}", mib(*bytes as f64)));
    println!("{:7.1} MiB  in all", mib(needed));
    for (name, peak) in
        [("Linear::forward", peak(Linear::forward)), ("burn_lean::linear", peak(burn_lean::linear))]
    {
        println!(
            "{:7.1} MiB  with {name}, {:.2} times that",
            mib(peak as f64),
            peak as f64 / needed
        );
    }
}
