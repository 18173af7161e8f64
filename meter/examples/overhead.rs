//! What the meter adds to the time of a step. Processes with and without it take turns.
//!
//! `cargo run --release --example overhead`

use burn::nn::LinearConfig;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::{Distribution, activation::relu};
use burn_meter::Meter;
use std::error::Error;
use std::process::Command;
use std::time::Instant;

#[global_allocator]
static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;

const ROUNDS: usize = 15;
const WARM_UP: usize = 3;
const STEPS: usize = 20;
/// When glibc gives pages back depends on the heap's layout, which differs with the meter on.
const KEPT_HEAP: [(&str, &str); 2] =
    [("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "68719476736")];

/// The mean, since the meter's samples fall into only some of the steps.
fn seconds_per_step(is_metered: bool) -> Result<f64, Box<dyn Error>> {
    let (device, results) = (Device::flex().autodiff(), tempfile::tempdir()?);
    if !is_metered {
        burn_meter::events::stop_counting();
    }
    let meter =
        is_metered.then(|| Meter::builder(&device).results(results.path()).start()).transpose()?;
    let mut model = Vec::from_iter((0..12).map(|_| LinearConfig::new(256, 256).init(&device)));
    let (mut optimizer, mut started) = (AdamWConfig::new().init(), Instant::now());
    let x = Tensor::<2>::random([768, 256], Distribution::Default, &device);
    for number in 0..WARM_UP + STEPS {
        if number == WARM_UP {
            started = Instant::now();
        }
        let step = || {
            let loss =
                model.iter().fold(x.clone(), |x, layer| relu(layer.forward(x))).square().mean();
            let gradients = GradientsParams::from_grads(loss.backward(), &model);
            optimizer.step(1e-4, model, gradients)
        };
        model = match &meter {
            Some(meter) => meter.step(step),
            None => step(),
        };
    }
    Ok(started.elapsed().as_secs_f64() / STEPS as f64)
}

fn main() -> Result<(), Box<dyn Error>> {
    if let Some(is_metered) = std::env::args().nth(1) {
        println!("{}", seconds_per_step(is_metered.parse()?)?);
        return Ok(());
    }
    let time = |is_metered: bool| -> Result<f64, Box<dyn Error>> {
        let output = Command::new(std::env::current_exe()?)
            .arg(is_metered.to_string())
            .envs(KEPT_HEAP)
            .output()?;
        Ok(String::from_utf8(output.stdout)?.trim().parse()?)
    };
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let plain = time(false)?;
        rounds.push((100.0 * (time(true)? / plain - 1.0), 1e3 * plain));
    }
    rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
    let [(low, _), (median, step), (high, _)] =
        [1, 2, 3].map(|quarter| rounds[quarter * ROUNDS / 4]);
    println!(
        "the meter adds {median:.1}% to a step of {step:.0} ms; half the rounds lie between {low:.1}% and {high:.1}%"
    );
    Ok(())
}
