use burn::prelude::*;
use burn::tensor::Distribution;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Each backend, and how many random cases it gets: a GPU compiles kernels for every new one.
/// The guard keeps tests off each other's random numbers.
pub fn devices(cases: u64) -> (MutexGuard<'static, ()>, Vec<(Device, u64)>) {
    static GENERATOR: Mutex<()> = Mutex::new(());
    let devices = vec![
        (Device::flex().autodiff(), cases),
        #[cfg(feature = "wgpu")]
        (Device::wgpu(Default::default()).autodiff(), cases.div_ceil(40)),
    ];
    (GENERATOR.lock().unwrap_or_else(PoisonError::into_inner), devices)
}

pub fn for_each_case(cases: u64, check: impl Fn(&mut fastrand::Rng, &Device)) {
    let (_guard, devices) = devices(cases);
    for (device, cases) in devices {
        for seed in 0..cases {
            println!("case {seed} on {device:?}");
            device.seed(seed);
            check(&mut fastrand::Rng::with_seed(seed), &device);
        }
    }
}

pub fn normal<const D: usize>(dims: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::random(dims, Distribution::Normal(0.0, 1.0), device)
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

/// Relative L2 error under 1e-4; tensors that are all but zero are held to an absolute 1e-5 each.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|v| f64::from(v).powi(2)).sum::<f64>().sqrt()
    };
    let error = norm(&mut found.iter().zip(expected).map(|(a, b)| a - b));
    let size = norm(&mut expected.iter().copied()).max(0.1 * (expected.len() as f64).sqrt());
    assert!(error <= 1e-4 * size, "{what}: off by {:e}", error / size);
}

/// A loss that gives each element its own gradient.
pub fn weighted_sum<const D: usize>(y: Tensor<D>) -> Tensor<1> {
    let weights: Vec<f32> =
        (0..y.shape().num_elements()).map(|at| (at as f32 * 0.37).cos()).collect();
    let weights = Tensor::from_data(TensorData::new(weights, y.dims()), &y.device());
    (y * weights).sum()
}
