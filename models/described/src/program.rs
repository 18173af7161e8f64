//! The net and its loop as Rust, doing what `training` and `batch` do for `stock`.

use burn_repro_graph::{Draw, Keep, Loss, Mode, Net, Type, Written, by_shapes, rust_modules};
use burn_repro_model::{Precision, Program};

/// The model's file, and the training's.
pub fn write(mut net: Net, steps: u32, checks_gradients: bool) -> [String; 2] {
    if checks_gradients {
        // As in `verify`, whose finding this is to show.
        (net.dtype, net.autocast) = (Precision::F32, None);
    }
    let model = rust_modules(&net);
    let check = if checks_gradients { check(&net, &model) } else { String::new() };
    let training = check + &train(&net, &model, steps);
    [model.text, training]
}

pub(crate) fn field(input: usize) -> String {
    if input == 0 { "input".to_owned() } else { format!("data{input}") }
}

fn drawn(draw: Draw, shape: &str, rank: usize) -> (String, String) {
    let uniform = |kind: &str, [least, most]: [f64; 2]| {
        format!(
            "Tensor{kind}::random({shape}, burn::tensor::Distribution::Uniform({least:?}, {most:?}), device)"
        )
    };
    let (kind, value) = match draw {
        Draw::Normal => ("", Program::normal(shape)),
        Draw::Uniform([least, most]) if least == most => {
            ("", format!("Tensor::full({shape}, {least:?}, device)"))
        }
        Draw::Uniform(bounds) => ("", uniform("", bounds)),
        Draw::Below(bound) => (", Int", Program::labels(shape, bound)),
        Draw::Flags => {
            (", Bool", uniform(&format!("::<{rank}, Int>"), [0.0, 2.0]) + ".greater_elem(0)")
        }
    };
    (format!("Tensor<{rank}{kind}>"), value)
}

/// The output's targets, and lines that bind `loss` from `output` and `target`.
fn loss(net: &Net) -> (Option<(String, String)>, String) {
    let graph = &net.graph;
    let of_output = |text: &dyn Fn(&Type) -> String| {
        by_shapes(graph.types.iter().map(|types| text(&types[graph.output])))
    };
    let (rank, axis) = (graph.types[0][graph.output].dims.len(), net.class_axis);
    let has_flat_axis = graph
        .types
        .iter()
        .any(|types| types[graph.output].dims.iter().skip(2).any(|size| *size == 1));
    let mean = if has_flat_axis { ".reshape([-1]).mean()" } else { ".mean()" };
    let labels = |count: String, classes: String| {
        Some(("Tensor<1, Int>".to_owned(), Program::labels(count, classes)))
    };
    match net.loss {
        Loss::Mean => (None, format!("let loss = output{mean};")),
        Loss::Mse => (
            Some(drawn(Draw::Normal, &graph.shape_text(graph.output), rank)),
            format!("let loss = burn::nn::loss::MseLoss::new().forward_no_reduction(output, target.clone()){mean};"),
        ),
        Loss::Bce => (
            labels(of_output(&|y| format!("[{}]", y.elements())), "2".into()),
            "let criterion = burn::nn::loss::BinaryCrossEntropyLossConfig::new().with_logits(true).init(device);
            let loss = criterion.forward(output.reshape([-1]), target.clone());".to_owned(),
        ),
        Loss::CrossEntropy => {
            let moved = if axis + 1 < rank { format!(".movedim({axis}, {})", rank - 1) } else { String::new() };
            let rows = if rank > 2 { format!(".flatten(0, {})", rank - 2) } else { String::new() };
            (
                labels(of_output(&|y| format!("[{}]", y.elements() / y.dims[axis])), of_output(&|y| y.dims[axis].to_string())),
                format!(
                    "let criterion = burn::nn::loss::CrossEntropyLossConfig::new().init(device);
                    let loss = criterion.forward(output{moved}{rows}, target.clone());"
                ),
            )
        }
    }
}

/// Each tensor's name and the line that makes it.
fn batch(net: &Net, model: &Written) -> Vec<(String, String)> {
    let graph = &net.graph;
    let inputs = net.inputs.iter().enumerate().map(|(at, draw)| {
        let unread = if model.inputs.contains(&at) { "" } else { "_" };
        (
            format!("{unread}{}", field(at)),
            drawn(*draw, &graph.shape_text(at), graph.types[0][at].dims.len()),
        )
    });
    let all = inputs.chain(loss(net).0.map(|target| ("target".to_owned(), target)));
    all.map(|(name, (kind, value))| (name.clone(), format!("let {name}: {kind} = {value};\n")))
        .collect()
}

/// Lines that bind `output`, and then those that end in the loss.
fn forward(net: &Net, model: &Written) -> [String; 2] {
    let arguments = model.inputs.iter().map(|at| {
        let tracked =
            *at == 0 && net.tracks_input && net.mode != Mode::Eval && net.inputs[0] == Draw::Normal;
        format!("{}.clone(){}", field(*at), if tracked { ".detach().require_grad()" } else { "" })
    });
    let arguments =
        Vec::from_iter(arguments.chain(model.context.iter().map(|name| (*name).to_owned())));
    let cast = when(model.gives_half, "let output = output.cast(burn::tensor::DType::F32);");
    [format!("let output = model.forward({});\n", arguments.join(", ")), cast + &loss(net).1]
}

fn when(is: bool, line: &str) -> String {
    if is { format!("{line}\n") } else { String::new() }
}

fn check(net: &Net, model: &Written) -> String {
    let (batch, pass) = (batch(net, model), forward(net, model).concat());
    let read = batch.iter().filter(|(name, _)| !name.starts_with('_'));
    let moved = String::from_iter(
        read.map(|(name, _)| format!("let {name} = {name}.clone().to_device(device);\n")),
    );
    let batch = String::from_iter(batch.into_iter().map(|(_, line)| line));
    format!(
        "fn is_right(device: &Device) -> bool {{\n{}{batch}check::gradients(&Net::new(device), device, |model, device| {{\n{moved}{}\n}})\n}}\n\n",
        when(batch.contains("shapes") || pass.contains("shapes"), "let shapes = 0;"),
        pass.replace("let loss = ", "").trim_end_matches(';')
    )
}

fn train(net: &Net, model: &Written, steps: u32) -> String {
    let (shapes, trains, is_eval) =
        (net.graph.types.len(), net.mode == Mode::Train, net.mode == Mode::Eval);
    let rule = net.optimizer.filter(|_| trains);
    let learner = [
        format!(
            "let {}model = Net::new(device);\n",
            if rule.is_some() && !net.rebuild { "mut " } else { "" }
        ),
        when(net.rebuild, "meter.params = 0;"),
        when(true, "model.visit(meter);"),
        when(is_eval, "let (model, device) = (model.valid(), &device.clone().inner());"),
        rule.map_or_else(String::new, |rule| format!("let mut optimizer = {};\n", rule.rust())),
    ]
    .concat();
    let renews_batch = shapes > 1 || !trains;
    let batch = String::from_iter(batch(net, model).into_iter().map(|(_, line)| line));
    let [output, loss] = forward(net, model);
    let pass = [
        output,
        when(net.keep == Keep::Outputs, "kept.push(output.clone());"),
        when(true, &loss),
        when(true, Program::PRINT_LOSS),
        when(net.keep == Keep::Losses, "kept.push(loss.clone());"),
    ]
    .concat();
    let has_shapes = batch.contains("shapes") || pass.contains("shapes");
    let mut work = match net.accumulate {
        1 => pass + &when(trains, &format!("let gradients = {};", Program::GRADIENTS)),
        count if trains => format!(
            "let mut total = burn::optim::GradientsAccumulator::new();\nfor _ in 0..{count} {{\n{pass}\
             total.accumulate(&model, {});\n}}\nlet gradients = total.grads();\n",
            Program::GRADIENTS
        ),
        count => format!("for _ in 0..{count} {{\n{pass}}}\n"),
    };
    work += &match (rule, Program::update("gradients")) {
        (Some(_), update) if net.rebuild => format!("let _ = {update};\n"),
        (Some(_), update) => format!("model = {update};\n"),
        (None, _) => when(trains, "drop(gradients);"),
    };
    let dtype = format!(
        "let mut device = device.clone();\ndevice.configure(burn::tensor::FloatDType::{}).expect(\"a device that has it\");\nlet device = &device;",
        net.dtype.to_string().to_uppercase()
    );
    [
        when(true, "fn train(device: &Device, meter: &mut Meter) {"),
        when(net.dtype != Precision::F32, &dtype),
        when(!net.rebuild, learner.trim_end()),
        when(!renews_batch, batch.trim_end()),
        when(net.keep != Keep::Nothing, "let mut kept = Vec::new();"),
        format!(
            "for {} in 0..{steps} {{\nlet started = Instant::now();\n",
            if has_shapes { "step" } else { "_" }
        ),
        when(has_shapes, &format!("let shapes = step % {shapes};")),
        when(net.cleanup, "device.memory_cleanup();"),
        when(net.rebuild, learner.trim_end()),
        when(renews_batch, batch.trim_end()),
        work,
        when(true, "meter.end_step(started, device);\n}\n}"),
    ]
    .concat()
}
