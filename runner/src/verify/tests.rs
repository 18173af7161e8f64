//! Plants mistakes in a real model, and sees them found.

use super::*;
use crate::exchange::FolderExchange;
use burn::nn::{BatchNormConfig, LinearConfig};
use burn::prelude::*;
use burn_meter::Meter;
use burn_repro_model::{Exchange, Job, Rule, Session, testing::exclusive};

fn parsed(text: &str) -> (burn_repro_scenarios::Scenario, burn_repro_model::Settings) {
    let scenario = burn_repro_scenarios::Scenario::parse("net", text).unwrap();
    let settings = scenario.settings(false, &[]).unwrap();
    (scenario, settings)
}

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
    assert!(verify(|_, x| x * 1e-25, |_| Rule::Adam).unwrap_err().contains("vanished"));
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

#[test]
fn gradients_that_are_all_rounding_may_differ_by_rounding_and_no_more() {
    let passes_with = |other_gradient: f32| {
        let execute = |candidate: Candidate, order: ExchangeOrder| {
            let in_f32 = if candidate == Candidate::REFERENCE { 3e-8 } else { other_gradient };
            let gradient = if order.in_f64 { 0.0 } else { in_f32 };
            let exchange = FolderExchange(order);
            exchange.given("weight.w", &[1], &|| vec![1.0]);
            exchange.found("gradient.w", &[1], &[gradient]);
            Ok(())
        };
        let other = Candidate { backend: Backend::Cuda, ..Candidate::REFERENCE };
        Verification::start(&execute).unwrap().check_all(&[other], None).unwrap()[0].passed
    };
    assert!(passes_with(-3e-8) && !passes_with(1e-4));
}

/// Twelve residual blocks of five layers. `planted` is the place and the faulty form of one.
fn deep_net(seed: u64, planted: Option<(usize, &str)>) -> String {
    const FUNCTIONS: [&str; 4] = [
        "op = 'relu'",
        "op = 'leaky_relu', slope = 0.1",
        "op = 'elu', alpha = 1.0",
        "op = 'mul', value = 1.0",
    ];
    let mut rng = fastrand::Rng::with_seed(seed);
    let layer = |at: usize| {
        let own = match at % 5 {
            0 => "op = 'linear', out = 16".to_owned(),
            1 => "op = 'layer_norm', eps = 1e-5".to_owned(),
            2 => FUNCTIONS[rng.usize(..4)].to_owned(),
            3 => "op = 'identity'".to_owned(),
            _ => format!(
                "op = 'add', with = '{}'",
                at.checked_sub(5).map_or("input".into(), |earlier| format!("l{earlier}"))
            ),
        };
        format!(
            "{{ {}, name = 'l{at}' }},\n",
            planted.filter(|(place, _)| *place == at).map_or(&*own, |(_, faulty)| faulty)
        )
    };
    format!("input = [32, 16]\nlayers = [\n{}]", String::from_iter((0..60).map(layer)))
}

/// The candidate runs the net that `faulty` gives for the watched layers.
fn origin_of(right: &str, faulty: impl Fn(&[String]) -> String) -> (String, locate::Sign) {
    let _guard = exclusive();
    let candidate = Candidate { variant: "checkpointing", ..Candidate::REFERENCE };
    let execute = |own: Candidate, order: ExchangeOrder| {
        if order.in_f64 {
            return Err(Failure::new(Status::Oom, "a process keeps one float type"));
        }
        let (scenario, settings) =
            parsed(&if own == candidate { faulty(&order.watched) } else { right.to_owned() });
        let (job, meter, exchange) = (
            Job::new("stock", settings, 1, 0),
            Meter::times_only(&Device::flex()),
            FolderExchange(order),
        );
        scenario.model.train(&Session::new(&job, Device::flex(), &meter, Some(&exchange)));
        Ok(())
    };
    let (check, (scenario, settings)) =
        (Verification::start(&execute).unwrap().check_one(candidate, None), parsed(right));
    assert!(!check.passed);
    let layers = layers::of_file(&scenario, &settings).unwrap();
    let origin =
        locate::locate(&execute, candidate, &check.worst.unwrap(), &layers, true).unwrap().unwrap();
    (origin.layer.name, origin.sign)
}

#[test]
fn a_fault_in_one_of_sixty_layers_is_named_in_either_pass() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed + 100);
        let (block, right) = (5 * rng.usize(..12), deep_net(seed, None));
        let forward = [
            (1, "op = 'layer_norm', eps = 3e-3"),
            (2, "op = 'leaky_relu', slope = 0.11"),
            (3, "op = 'mul', value = 1.003"),
        ];
        let (offset, faulty) = forward[rng.usize(..3)];
        for (at, faulty, sign) in [
            (block + offset, faulty, locate::Sign::Output),
            (block + 3, "op = 'detach'", locate::Sign::InputGradient),
        ] {
            assert_eq!(
                origin_of(&right, |_| deep_net(seed, Some((at, faulty)))),
                (format!("l{at}"), sign),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_fault_that_watching_hides_is_found_by_halving() {
    let faulty = |watched: &[String]| {
        deep_net(0, (!watched.contains(&"l37".into())).then_some((38, "op = 'mul', value = 1.1")))
    };
    assert_eq!(
        origin_of(&deep_net(0, None), faulty),
        ("l37".to_owned(), locate::Sign::HiddenByWatching)
    );
}
