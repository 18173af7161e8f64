//! The net and its loop as PyTorch, doing what the twin does for `stock`.

use crate::program::field;
use burn_repro_graph::{Draw, Keep, Loss, Mode, Net, by_shapes, python_modules};
use burn_repro_model::Precision;

fn dtype(precision: Precision) -> &'static str {
    match precision {
        Precision::F64 => "torch.float64",
        Precision::F32 => "torch.float32",
        Precision::F16 => "torch.float16",
        Precision::Bf16 => "torch.bfloat16",
    }
}

fn drawn(draw: Draw, shape: &str) -> String {
    match draw {
        Draw::Normal => format!("torch.randn({shape})"),
        Draw::Uniform([least, most]) => {
            format!("torch.empty({shape}).uniform_({least:?}, {most:?})")
        }
        Draw::Below(bound) => format!("torch.randint({bound}, {shape})"),
        Draw::Flags => format!("torch.randint(2, {shape}).bool()"),
    }
}

/// The targets, and the loss from `output` and `target`.
fn loss(net: &Net) -> (Option<String>, &'static str) {
    let (graph, axis) = (&net.graph, net.class_axis);
    let shape = graph.shape_text(graph.output);
    match net.loss {
        Loss::Mean => (None, "output.mean()"),
        Loss::Mse => (Some(drawn(Draw::Normal, &shape)), "F.mse_loss(output, target)"),
        Loss::Bce => (
            Some(format!("torch.empty({shape}).bernoulli_(0.5)")),
            "F.binary_cross_entropy_with_logits(output, target)",
        ),
        Loss::CrossEntropy => {
            let outputs = || graph.types.iter().map(|types| &types[graph.output].dims);
            let others = by_shapes(
                outputs().map(|y| format!("{:?}", [&y[..axis], &y[axis + 1..]].concat())),
            );
            let labels = format!(
                "torch.randint({}, {others})",
                by_shapes(outputs().map(|y| y[axis].to_string()))
            );
            (
                Some(labels),
                if axis > 1 {
                    "F.cross_entropy(output.flatten(0, -2), target.flatten())"
                } else {
                    "F.cross_entropy(output, target)"
                },
            )
        }
    }
}

fn when(is: bool, line: impl Into<String>) -> Vec<String> {
    Vec::from_iter(is.then(|| line.into()))
}

fn under(head: impl Into<String>, lines: Vec<String>) -> Vec<String> {
    [head.into()].into_iter().chain(lines.iter().map(|line| format!("    {line}"))).collect()
}

pub fn write(net: &Net, steps: u32) -> String {
    let (graph, model, (target, loss)) = (&net.graph, python_modules(net), loss(net));
    let (shapes, trains, is_eval) =
        (graph.types.len(), net.mode == Mode::Train, net.mode == Mode::Eval);
    let rule = net.optimizer.filter(|_| trains && graph.params() > 0);
    let learner = [
        when(true, format!("model = meter.count(Net()){}", if is_eval { ".eval()" } else { "" })),
        Vec::from_iter(rule.map(|rule| format!("optimizer = {}", rule.pytorch()))),
    ]
    .concat();
    let inputs = net
        .inputs
        .iter()
        .enumerate()
        .map(|(at, draw)| (field(at), drawn(*draw, &graph.shape_text(at))));
    let tensors = Vec::from_iter(inputs.chain(target.map(|target| ("target".to_owned(), target))));
    let batch = Vec::from_iter(tensors.iter().map(|(name, value)| format!("{name} = {value}")));
    let renews_batch = shapes > 1 || !trains;

    let is_tracked =
        |at: usize| at == 0 && net.tracks_input && !is_eval && net.inputs[0] == Draw::Normal;
    let arguments = model
        .inputs
        .iter()
        .map(|at| field(*at) + if is_tracked(*at) { ".detach().requires_grad_()" } else { "" });
    let arguments =
        Vec::from_iter(arguments.chain(model.context.iter().map(|name| (*name).to_owned())));
    let mut forward =
        vec![format!("output = model({})", arguments.join(", ")), format!("loss = {loss}")];
    if let Some(half) = net.autocast {
        forward = under(
            format!("with torch.autocast(torch.get_default_device().type, {}):", dtype(half)),
            forward,
        );
    }
    if is_eval {
        forward = under("with torch.no_grad():", forward);
    }
    let mut pass = [
        forward,
        when(net.keep == Keep::Outputs, "kept.append(output)"),
        when(net.keep == Keep::Losses, "kept.append(loss)"),
        when(true, "print(f\"loss={loss.item()}\")"),
        when(true, if trains { "del output" } else { "del output, loss" }),
        when(trains, "loss.backward()"),
    ]
    .concat();
    if net.accumulate > 1 {
        pass = under(format!("for _ in range({}):", net.accumulate), pass);
    }
    let renewed = tensors.iter().map(|(name, _)| name.as_str()).filter(|_| renews_batch);
    let rebuilt = ["model"].into_iter().chain(rule.map(|_| "optimizer")).filter(|_| net.rebuild);
    let spent = Vec::from_iter(renewed.chain(rebuilt)).join(", ");
    let step = [
        when(shapes > 1, format!("shapes = step % {shapes}")),
        when(net.cleanup, "torch.cuda.empty_cache()"),
        if net.rebuild { learner.clone() } else { Vec::new() },
        if renews_batch { batch.clone() } else { Vec::new() },
        pass,
        when(rule.is_some(), "optimizer.step()"),
        when(rule.is_some(), "optimizer.zero_grad()"),
        when(!spent.is_empty(), format!("del {spent}")),
    ]
    .concat();
    let counter = if shapes > 1 { "step" } else { "_" };
    let train = [
        when(net.dtype != Precision::F32, format!("torch.set_default_dtype({})", dtype(net.dtype))),
        if net.rebuild { Vec::new() } else { learner },
        if renews_batch { Vec::new() } else { batch },
        when(net.keep != Keep::Nothing, "kept = []"),
        under(format!("for {counter} in range({steps}):"), under("with meter.step():", step)),
    ]
    .concat();
    format!("{}\n\n{}\n", model.text, under("def train(meter: Meter) -> None:", train).join("\n"))
}
