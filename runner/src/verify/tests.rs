//! Plants mistakes in a real model, and sees them found.

use super::*;
use crate::exchange::FolderExchange;
use burn::nn::{BatchNormConfig, LinearConfig};
use burn::prelude::*;
use burn_meter::Meter;
use burn_repro_model::{Exchange, Job, Rule, Session, testing::exclusive};

/// `tamper` sits between two layers, and is given the variant.
fn verify(
    tamper: fn(&str, Tensor<2>) -> Tensor<2>,
    rule: fn(&str) -> Rule,
) -> Result<Check, String> {
    let _guard = exclusive();
    let execute = |candidate: Candidate, order: ExchangeOrder| {
        if order.in_f64 {
            return Err(Failure::new(Status::Oom, "a process keeps one float type"));
        }
        let job = Job::new(candidate.variant, Default::default(), 1, 0);
        let (meter, exchange) = (Meter::new(&Device::flex()), FolderExchange(order));
        let session = Session::new(&job, Device::flex(), &meter, Some(&exchange));
        let linear = || LinearConfig::new(8, 8).init(&session.device);
        let build = || {
            (
                (linear(), BatchNormConfig::new(8).init(&session.device), linear()),
                session.normal("x", [16, 8]),
            )
        };
        session.train(rule(candidate.variant), build, |(first, norm, last), x| {
            tamper(candidate.variant, norm.forward(first.forward(x.clone())))
                .matmul(last.weight.val())
                .sin()
                .mean()
        });
        Ok(())
    };
    let lean = Candidate { variant: "lean", ..Candidate::REFERENCE };
    Ok(Verification::start(&execute)
        .map_err(|error| error.to_string())?
        .check_all(&[lean], None)
        .map_err(|error| error.to_string())?
        .remove(0))
}

#[test]
fn correct_code_passes_despite_a_bias_whose_gradient_is_zero() {
    let check =
        verify(|variant, x| if variant == "lean" { x * 3.0 / 3.0 } else { x }, |_| Rule::Adam)
            .unwrap();
    assert!(check.passed && check.method == Method::F32 && check.tensors == 8, "{check:?}");
}

#[test]
fn a_gradient_that_is_a_tenth_of_a_percent_short_fails() {
    let leak = |variant: &str, x: Tensor<2>| {
        if variant == "lean" { x.clone() * 0.999 + x.detach() * 0.001 } else { x }
    };
    let check = verify(leak, |_| Rule::Adam).unwrap();
    let worst = check.worst.unwrap();
    assert!(
        !check.passed && worst.tensor.starts_with("gradient.") && (worst.error - 1e-3).abs() < 1e-4,
        "{worst:?}"
    );
}

#[test]
fn a_missing_gradient_a_nan_and_another_optimizer_each_fail() {
    assert!(
        !verify(|variant, x| if variant == "lean" { x.detach() } else { x }, |_| Rule::Adam)
            .unwrap()
            .passed
    );
    assert!(
        !verify(|variant, x| if variant == "lean" { x.sqrt() } else { x }, |_| Rule::Adam)
            .unwrap()
            .passed
    );
    let check =
        verify(|_, x| x, |variant| if variant == "lean" { Rule::AdamW } else { Rule::Adam })
            .unwrap();
    assert!(!check.passed && check.worst.unwrap().holds());
}

#[test]
fn a_reference_without_gradients_proves_nothing() {
    assert!(verify(|_, x| x * 0.0, |_| Rule::Adam).unwrap_err().contains("all zero"));
    assert!(verify(|_, x| x.sqrt(), |_| Rule::Adam).unwrap_err().contains("NaN"));
}

/// A card that rounds as TF32 does, on a gradient that magnifies every change of the weights.
fn through_tf32(mistake: f32) -> Check {
    let execute = |candidate: Candidate, order: ExchangeOrder| {
        let on_card = candidate.backend == Backend::Cuda;
        let rounding = if on_card && !order.in_f64 { 1.0 + 3e-4 } else { 1.0 };
        let exchange = FolderExchange(order);
        let weights = exchange.given("weight.w", &[64], &|| vec![1.0; 64]);
        let scale = if on_card { 1.0 + mistake } else { 1.0 };
        let gradient: Vec<f32> = weights.iter().map(|w| (w * rounding).powi(20) * scale).collect();
        exchange.found("gradient.w", &[64], &gradient);
        Ok(())
    };
    let on_card = Candidate { backend: Backend::Cuda, ..Candidate::REFERENCE };
    Verification::start(&execute).unwrap().check_all(&[on_card], None).unwrap().remove(0)
}

#[test]
fn a_mistake_below_the_noise_of_tf32_is_found() {
    let [right, wrong] = [0.0, 1e-3].map(through_tf32);
    assert!(right.passed && right.method == Method::NoiseFloorAndF64, "{right:?}");
    assert!(!wrong.passed && wrong.worst.unwrap().holds());
}
