//! What cannot be captured or imported gets a message that names the cause.

use crate::common::Sandbox;
use crate::{captured, image_models, text_models};
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;

#[derive(Module, Debug)]
struct Routed {
    router: Linear,
    expert: Linear,
}

/// `between` runs on the router's result. The error is the message.
fn capture(sandbox: &Sandbox, between: impl Fn(Tensor<2>) -> Tensor<2>) -> Result<(), String> {
    let result = burn_meter::capture(sandbox.path("model.trace"), |device, sizes| {
        let [router, expert] = [(); 2].map(|_| LinearConfig::new(8, 8).init(device));
        let x = Tensor::<2>::ones([sizes.get("batch", 4), 8], device);
        let loss = expert.forward(between(router.forward(x))).square().mean();
        (Routed { router, expert }, loss)
    });
    result.map_err(|error| error.to_string())
}

#[test]
fn a_path_that_depends_on_a_value_names_the_module() {
    let sandbox = Sandbox::new();
    let message =
        capture(&sandbox, |x| if x.clone().max().into_scalar::<f32>() > 0.0 { x } else { -x })
            .unwrap_err();
    assert!(
        message.contains("reads a tensor's values") && message.contains("`router`"),
        "{message}"
    );
    assert!(!sandbox.path("model.trace").exists());
}

#[test]
fn an_op_that_files_lack_names_the_module() {
    let sandbox = Sandbox::new();
    capture(&sandbox, |x| x.atan()).unwrap();
    sandbox.run("import model.trace --output model.toml").exits(2).says("ArcTan").says("`router`");
    assert!(!sandbox.path("model.toml").exists());
}

#[test]
fn a_detach_is_kept_or_else_reported() {
    let sandbox = Sandbox::new();
    capture(&sandbox, |x| x.detach()).unwrap();
    sandbox.run("import model.trace --output whole.toml --check").exits(0);
    capture(&sandbox, |x| x.clone() * x.detach().tanh()).unwrap();
    sandbox.run("import model.trace --output part.toml").exits(0).says("gradients differ");
    sandbox
        .run("import model.trace --output part.toml --check")
        .exits(1)
        .says("gradient of router.");
}

#[test]
fn dropout_beside_a_batch_norm_is_never_left_out() {
    use crate::Example;
    let result = burn_meter::capture(Sandbox::new().path("model.trace"), |device, _| {
        let model = image_models::Siamese::new(device);
        let loss = model.loss(image_models::Siamese::batch(device, &|_, default| default));
        (model, loss)
    });
    assert!(result.unwrap_err().to_string().contains("burn_meter::recordable"));
}

#[test]
fn a_damaged_or_foreign_trace_is_refused() {
    let sandbox = captured::<text_models::Lm>(|model| model);
    let whole = std::fs::read(sandbox.path("model.trace")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    let cut =
        [0, 5, 20, 36, whole.len() / 2, whole.len() - 1].map(|len| (&whole[..len], "cut short"));
    let others = [
        (&flipped[..], "damaged"),
        (b"{\"traceEvents\": []}", "not a trace"),
        (b"burn-meter trace 9\nabcd", "another version"),
    ];
    for (bytes, cause) in cut.into_iter().chain(others) {
        sandbox.write("other.trace", bytes);
        sandbox.run("import other.trace --output model.toml").exits(2).says(cause);
    }
    sandbox
        .run("import model.trace --output model.toml --loss mse")
        .exits(2)
        .says("its own inputs and loss");
}

#[test]
fn a_trace_has_no_values_and_no_paths_and_replaces_only_a_trace() {
    let (sandbox, secret) = (Sandbox::new(), [1234.567_f32, 7654.321]);
    capture(&sandbox, |x| {
        Tensor::<1>::from_floats(&secret.repeat(4)[..], &x.device()).unsqueeze() * x
    })
    .unwrap();
    let trace = std::fs::read(sandbox.path("model.trace")).unwrap();
    let has = |part: &[u8]| trace.windows(part.len()).any(|own| own == part);
    for value in secret {
        assert!(
            !has(&value.to_le_bytes())
                && !has(&value.to_be_bytes())
                && !has(&f64::from(value).to_be_bytes())
        );
    }
    assert!(has(b"router.weight") && !has(b".rs") && !has(b"refusals"));

    sandbox.write("model.trace", "my notes");
    assert!(capture(&sandbox, |x| x).unwrap_err().contains("is not a trace"));
    assert_eq!(std::fs::read(sandbox.path("model.trace")).unwrap(), b"my notes");
}
