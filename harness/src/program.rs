//! A model's `stock` as source that needs only Burn.

use crate::job::Job;
use crate::optimizer::{LEARNING_RATE, Rule};
use regex_lite::{NoExpand, Regex};

/// A path into Burn may be written whole, and becomes a `use`. Burn's prelude and `Instant` are there already.
pub struct Program {
    pub model: String,
    /// Defines `fn train(device: &Device, meter: &mut Meter)`, and sees the model's public items.
    pub training: String,
    /// Whether it also defines `fn is_right(device: &Device) -> bool`, with `check::gradients`.
    pub checks_gradients: bool,
}

impl Program {
    /// From a crate's own file of its model, which may use `layer` and `max_pool3d`.
    pub fn of_stock(source: &str, training: String) -> Self {
        let mut model = without_layers(&source.replace("use burn_meter::layer;\n", ""));
        let pool_import = "use burn_repro_model::max_pool3d;\n";
        if model.contains(pool_import) {
            let pool = include_str!("pool.rs").split("#[cfg(test)]").next().unwrap_or_default();
            let function = pool.find("/// ").map_or(pool, |start| &pool[start..]);
            model = model.replace(
                pool_import,
                "use burn::tensor::{module::max_pool2d, ops::MaxPoolOptions};\n",
            );
            model = format!("{model}\n{function}");
        }
        Self { model, training, checks_gradients: false }
    }

    /// The loop of [`Session::train`](crate::Session::train). `setup` binds `mut model` and the
    /// batch, and `forward` binds `loss`.
    pub fn usual_loop(job: &Job, rule: Rule, setup: &str, forward: &str) -> String {
        format!(
            "fn train(device: &Device, meter: &mut Meter) {{\n{setup}\nlet mut optimizer = {};\n\
             model.visit(meter);\nfor _ in 0..{} {{\nlet started = Instant::now();\n{forward}\n{}\n\
             let gradients = {};\nmodel = {};\nmeter.end_step(started, device);\n}}\n}}\n",
            rule.rust(),
            job.steps,
            Self::PRINT_LOSS,
            Self::GRADIENTS,
            Self::update("gradients"),
        )
    }

    pub const PRINT_LOSS: &str = r#"println!("loss={}", loss.clone().into_scalar::<f32>());"#;
    pub const GRADIENTS: &str = "burn::optim::GradientsParams::from_grads(loss.backward(), &model)";

    pub fn update(gradients: &str) -> String {
        format!("optimizer.step({LEARNING_RATE:?}, model, {gradients})")
    }

    /// Standard normal values of a shape.
    pub fn normal(shape: impl std::fmt::Display) -> String {
        format!("Tensor::random({shape}, burn::tensor::Distribution::Normal(0.0, 1.0), device)")
    }

    pub fn labels(shape: impl std::fmt::Display, classes: impl std::fmt::Display) -> String {
        format!(
            "Tensor::random({shape}, burn::tensor::Distribution::Uniform(0.0, ({classes}) as f64), device)"
        )
    }
}

/// The arguments of a call whose bracket has just opened, and what follows the call.
fn arguments(text: &str) -> (Vec<&str>, &str) {
    let (mut depth, mut start, mut all) = (0, 0, Vec::new());
    for (at, c) in text.char_indices() {
        if depth == 0 && matches!(c, ',' | ')') {
            all.push(text[start..at].trim());
            start = at + 1;
        }
        match c {
            ')' if depth == 0 => break,
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth -= 1,
            _ => {}
        }
    }
    (all, &text[start..])
}

/// Puts `f(x)` in place of each `layer(name, x, f)`. A closure must use its argument once.
fn without_layers(source: &str) -> String {
    let pattern = |text: &str| Regex::new(text).expect("a valid pattern");
    let (call, mut text) = (pattern(r"\blayer\("), source.to_owned());
    while let Some(found) = call.find_iter(&text).last() {
        let (given, rest) = arguments(&text[found.end()..]);
        let [_, input, function, ..] = given[..] else { break };
        let plain = match function.strip_prefix('|').and_then(|rest| rest.split_once('|')) {
            Some((name, body)) => {
                pattern(&format!(r"\b{name}\b")).replace(body.trim(), NoExpand(input)).into_owned()
            }
            None => format!("{function}({input})"),
        };
        text = format!("{}{plain}{rest}", &text[..found.start()]);
    }
    // The number served only to name a layer.
    pattern(r"for \(index, (\w+)\) in ([\w.]+)\.iter\(\)\.enumerate\(\)")
        .replace_all(&text, "for $1 in &$2")
        .into_owned()
}

#[test]
fn a_layer_leaves_only_its_work() {
    let source = r#"relayer(layer("a", f(x, 1), |x| g(layer(format_args!("b{}", 2), x, relu))));"#;
    assert_eq!(without_layers(source), "relayer(g(relu(f(x, 1))));");
}
