//! A scenario file's net as a Rust program: its modules, its batch and its loss.

use super::modules::{self, Written};
use super::tensor_names;
use crate::constants::Constants;
use crate::input_name;
use crate::template::mentions;
use burn_repro_graph::source::by_shapes;
use burn_repro_graph::{Draw, Graph, Labels, LeanForm, Loss, Net, Node, Segment, Size, product};
use burn_repro_model::{LoopCode, Mode, ModelSource, Precision, Program, Training};

/// What `lean` does in a job.
pub struct Lean {
    /// Of the net without its unused nodes.
    pub segments: Vec<Segment>,
    /// It keeps Burn's own ops, but for those that have a known fault.
    pub is_plain: bool,
    pub fuses_head: bool,
    pub workspace_kib: Option<usize>,
}

/// With `checks_gradients` the program also holds its gradients against finite differences.
pub fn program(mut net: Net, steps: u32, lean: Option<Lean>, checks_gradients: bool) -> Program {
    if checks_gradients {
        // As in `verify`, whose finding this is to show.
        (net.dtype, net.autocast) = (Precision::F32, None);
    }
    // `lean` builds no graph where no backward pass follows. Only the autodiff device has dropout and batch statistics.
    let lacks_graph = lean.is_some() && net.mode == Mode::Forward;
    if lacks_graph && !net.graph.differs_in_training() {
        net.mode = Mode::Eval;
    }
    net.tracks_input &= !lacks_graph;
    let (schedule, form) = match &lean {
        Some(Lean { segments, is_plain, fuses_head, .. }) => {
            let uses_library =
                |graph: &Graph, node: &Node| !is_plain || graph.meets_known_fault(node);
            (
                net.schedule(steps).corrected(),
                LeanForm::new(&net, segments, &uses_library, *fuses_head),
            )
        }
        None => (net.schedule(steps), LeanForm::stock(&net)),
    };
    let model = modules::write(&net, &form, lean.as_ref().and_then(|lean| lean.workspace_kib));
    let (tensors, (target, mut criterion, mut loss)) = (inputs(&net, &model), loss(&net));
    if let Some(lean) = lean.as_ref().filter(|lean| !lean.is_plain) {
        (criterion, loss) = lean_loss(&net, lean.fuses_head, criterion);
    }
    let tensors = Vec::from_iter(
        tensors.into_iter().chain(target.map(|target| ("target".to_owned(), target))),
    );
    // Dropout and batch norm behave as in inference only off the autodiff device.
    let off_autodiff =
        if net.mode == Mode::Eval { "let device = &device.clone().inner();\n" } else { "" };
    let draws = String::from_iter(
        tensors.iter().map(|(name, (kind, value))| format!("let {name}: {kind} = {value};\n")),
    );
    let forward = forward(&net, &model, lean.as_ref().is_some_and(|lean| lean.fuses_head));
    let cast =
        if model.gives_half { "let output = output.cast(burn::tensor::DType::F32);\n" } else { "" };

    let constants = Constants::new(&net, model.layout.fixed_sizes, &[&model.template, &draws]);
    let check = checks_gradients.then(|| {
        let read = tensors.iter().map(|(name, _)| name).filter(|name| !name.starts_with('_'));
        let moved = String::from_iter(read.map(|name| format!("let {name} = {name}.clone().to_device(device);\n")));
        let shapes = if mentions(&draws, "shapes") || mentions(&forward, "shapes") { "let shapes = 0;\n" } else { "" };
        // `verify` reads the output too. That decides which ops fuse, and so whether some faults show.
        let read = if forward.starts_with("let output") { "let _ = output.to_data();\n" } else { "" };
        constants.fill(&format!(
            "fn is_right(device: &Device) -> bool {{\n{shapes}{draws}\
             check::gradients(&Net::new(device), device, |model, device| {{\n{moved}{forward}{read}{criterion}{loss}\n}})\n}}\n\n"
        ))
    });
    let is_updated = schedule.optimizer.is_some() && !schedule.rebuilds_model;
    let model_device = if off_autodiff.is_empty() || !schedule.rebuilds_model {
        "device"
    } else {
        "&device.clone().autodiff()"
    };
    let code = LoopCode {
        prepare: configure(net.dtype),
        batch: off_autodiff.to_owned() + &constants.fill(&draws),
        model: format!(
            "let {}model = Net::new({model_device});",
            if is_updated { "mut " } else { "" }
        ),
        forward,
        loss: if net.loss == Loss::None {
            String::new()
        } else {
            constants.fill(&format!("{cast}{criterion}let loss = {loss};"))
        },
    };
    let declared = String::from_iter(
        constants.all().map(|(name, value)| format!("pub const {name}: usize = {value};\n")),
    );
    Program {
        model: ModelSource::Generated(format!("{declared}\n{}", constants.fill(&model.template))),
        training: Training { schedule, code, population: None },
        check,
        is_lean: lean.is_some(),
        tensor_names: (!checks_gradients && !net.graph.weights.is_empty()).then(|| tensor_names::table(&net, &model.layout.paths)),
        notes: model.layout.closed_axes.iter().map(|name| format!("the model takes only this `{name}`, since one of its sizes has no simple formula in it")).collect(),
    }
}

/// The statement that binds `criterion` and the loss, as [`loss`] gives them. `stock` binds Burn's criterion.
fn lean_loss(net: &Net, fuses_head: bool, stock: String) -> (String, String) {
    let (axis, rank) = (net.class_axis, net.graph.types[0][net.graph.output].dims.len());
    let (binding, criterion) = match net.labels.is_plain() {
        true => (String::new(), "burn_lean::CrossEntropy::new()"),
        false => (stock, "burn_lean::CrossEntropy::from(&criterion)"),
    };
    let moved =
        if axis + 1 < rank { format!(".movedim({axis}, {})", rank - 1) } else { String::new() };
    match net.loss {
        Loss::Mean | Loss::None => (String::new(), "burn_lean::mean(output)".to_owned()),
        Loss::Mse => (String::new(), "burn_lean::mse(output, target.clone())".to_owned()),
        Loss::Bce => (
            String::new(),
            "burn_lean::binary_cross_entropy(burn_lean::layout::flatten(output), target.clone())"
                .to_owned(),
        ),
        Loss::CrossEntropy if fuses_head => {
            (binding, format!("{criterion}.forward_with_head(head, x, target.clone())"))
        }
        Loss::CrossEntropy => (
            format!("{binding}let rows = [target.dims()[0], output.dims()[{axis}]];\n"),
            format!(
                "{criterion}.forward(burn_lean::layout::reshape(output{moved}, rows), target.clone())"
            ),
        ),
    }
}

fn configure(dtype: Precision) -> String {
    match dtype {
        Precision::F32 => String::new(),
        _ => format!(
            "let mut device = device.clone();
            device.configure(burn::tensor::FloatDType::{}).expect(\"a device that has it\");
            let device = &device;",
            dtype.to_string().to_uppercase()
        ),
    }
}

/// A tensor's type, and the expression that makes it.
type Drawn = (String, String);

fn drawn(draw: Draw, shape: &str, rank: usize) -> Drawn {
    let (kind, value) = match draw {
        Draw::Normal => ("", Program::normal(shape)),
        Draw::Uniform([least, most]) if least == most => {
            ("", format!("Tensor::full({shape}, {least:?}, device)"))
        }
        Draw::Uniform([least, most]) => {
            ("", Program::uniform(shape, format!("{least:?}"), format!("{most:?}")))
        }
        Draw::Below(bound) => (", Int", Program::uniform(shape, "0.0", bound.as_f64())),
        Draw::Flags => (
            ", Bool",
            format!(
                "Tensor::<{rank}, Int>::random({shape}, burn::tensor::Distribution::Uniform(0.0, 2.0), device).greater_elem(0)"
            ),
        ),
    };
    (format!("Tensor<{rank}{kind}>"), value)
}

fn inputs(net: &Net, model: &Written) -> Vec<(String, Drawn)> {
    let input = |(at, draw): (usize, &Draw)| {
        let unread = if model.layout.inputs.contains(&at) { "" } else { "_" };
        let rank = net.graph.types[0][at].dims.len();
        (format!("{unread}{}", input_name(at)), drawn(*draw, &net.graph.shape_template(at), rank))
    };
    net.inputs.iter().enumerate().map(input).collect()
}

/// The targets, a statement that binds `criterion` if one is needed, and the loss as an expression of `output` and `target`.
fn loss(net: &Net) -> (Option<Drawn>, String, String) {
    let (graph, axis) = (&net.graph, net.class_axis);
    let outputs = || graph.types.iter().map(|types| &types[graph.output]);
    let of_output =
        |text: &dyn Fn(&[Size]) -> String| by_shapes(outputs().map(|output| text(&output.sizes)));
    let rank = graph.types[0][graph.output].dims.len();
    // On a GPU, Burn's `mean` is wrong for a channels-last tensor with a spatial axis of size 1.
    let has_flat_axis = outputs().any(|output| output.dims.iter().skip(2).any(|size| *size == 1));
    let mean = if has_flat_axis && !net.shows_faults { ".reshape([-1]).mean()" } else { ".mean()" };
    let labels = |count: String, classes: String| {
        Some(("Tensor<1, Int>".to_owned(), Program::uniform(count, "0.0", classes)))
    };
    let criterion =
        |config: &str| format!("let criterion = burn::nn::loss::{config}.init(device);\n");
    match net.loss {
        // Without a loss, only the check of a mismatch takes the mean.
        Loss::Mean | Loss::None => (None, String::new(), format!("output{mean}")),
        Loss::Mse => (
            Some(drawn(Draw::Normal, &graph.shape_template(graph.output), rank)),
            String::new(),
            format!(
                "burn::nn::loss::MseLoss::new().forward_no_reduction(output, target.clone()){mean}"
            ),
        ),
        Loss::Bce => (
            labels(of_output(&|y| format!("[{}]", product(y))), "2.0".to_owned()),
            criterion("BinaryCrossEntropyLossConfig::new().with_logits(true)"),
            "criterion.forward(output.reshape([-1]), target.clone())".to_owned(),
        ),
        Loss::CrossEntropy => {
            let moved = if axis + 1 < rank {
                format!(".movedim({axis}, {})", rank - 1)
            } else {
                String::new()
            };
            let rows = if rank > 2 { format!(".flatten(0, {})", rank - 2) } else { String::new() };
            let count =
                of_output(&|y| format!("[{}]", product(&y[..axis]) * product(&y[axis + 1..])));
            (
                labels(count, of_output(&|y| y[axis].as_f64())),
                criterion(&cross_entropy(&net.labels, &of_output(&|y| y[axis].to_string()))),
                format!("criterion.forward(output{moved}{rows}, target.clone())"),
            )
        }
    }
}

fn cross_entropy(labels: &Labels, classes: &str) -> String {
    let mut config = "CrossEntropyLossConfig::new()".to_owned();
    if !labels.ignored.is_empty() {
        config += &format!(".with_pad_tokens(Some(vec!{:?}))", labels.ignored);
    }
    if labels.smoothing > 0.0 {
        config += &format!(".with_smoothing(Some({:?}))", labels.smoothing);
    }
    if labels.has_class_weights {
        config += &format!(
            ".with_weights(Some((0..{classes}).map(|class| 0.5 + class as f32 / ({classes}) as f32).collect()))"
        );
    }
    config
}

fn forward(net: &Net, model: &Written, fuses_head: bool) -> String {
    let tracks_input = net.tracks_input && net.mode != Mode::Eval && net.inputs[0] == Draw::Normal;
    let tensors = model.layout.inputs.iter().map(|at| {
        format!(
            "{}.clone(){}",
            input_name(*at),
            if *at == 0 && tracks_input { ".detach().require_grad()" } else { "" }
        )
    });
    let arguments = Vec::from_iter(tensors.chain(model.layout.context.iter().cloned()));
    format!(
        "let {}({});\n",
        if fuses_head { "(head, x) = model.until_head" } else { "output = model.forward" },
        arguments.join(", ")
    )
}
