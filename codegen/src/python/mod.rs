//! The PyTorch printer. It writes `train` and its modules, for `run`, `verify` and `export` alike.

mod flat;
mod imports;
mod modules;
mod runtime;
mod training;

pub use imports::joined;

use crate::constants::Constants;
use crate::input_name;
use crate::modules::Layout;
use burn_repro_graph::source::by_shapes;
use burn_repro_graph::{Draw, Labels, LeanForm, Loss, Net, Segment};
use burn_repro_model::{LoopCode, Mode, Precision};
use runtime::{Plain, Runtime, Session};
use training::Training;

/// How a variant differs from `stock`.
#[derive(Default)]
pub struct Cure {
    /// Whether the loop's mistakes are corrected, and images are stored channels-last.
    pub is_lean: bool,
    pub compiles: bool,
    /// Of the net without its unused nodes, if it is lean. Those in chunks are recomputed whole.
    pub segments: Vec<Segment>,
    /// Whether the last layer and the cross entropy are one op.
    pub fuses_head: bool,
}

/// The net as `run` and `verify` train it. It defines `train(session)`.
///
/// Naming the layers costs a little time, so it is only for the runs that look at them.
pub fn reference(net: &Net, steps: u32, cure: &Cure, names_layers: bool) -> String {
    let layout = flat::layout(&net.graph, &cure.segments, cure.fuses_head, names_layers);
    let mut training = training(net, steps, &layout, cure, &Session);
    let mut names = String::new();
    if names_layers {
        training.code.prepare +=
            "global layers\nlayers = session.layers\nlayers.are_named = True\n";
        let (x, name) = match cure.fuses_head {
            true => ("features", format!("NAMES[{}]", net.graph.nodes.len() - 1)),
            false => ("output", "\"loss\"".to_owned()),
        };
        if let Some(loss) = training.code.loss.strip_prefix("loss = ") {
            training.code.loss = format!("loss = layers.run({name}, lambda {x}: {loss}, {x})");
        }
        // As bytes, so that no name can be taken for code.
        let name =
            |node: &burn_repro_graph::Node| format!("bytes({:?}).decode(), ", node.name.as_bytes());
        names = format!("NAMES = [{}]\n\n\n", String::from_iter(net.graph.nodes.iter().map(name)));
    }
    let template = template(&layout, &training);
    modules::helpers_for(&template) + &names + &Constants::none().fill(&template)
}

/// The net with a module for each block, and constants for the sizes. It defines `train(meter)`.
pub fn export(net: &Net, steps: u32, cure: &Cure) -> String {
    let form = if cure.is_lean {
        LeanForm::new(net, &cure.segments, &|_, _| false, cure.fuses_head)
    } else {
        LeanForm::stock(net)
    };
    let layout = modules::by_blocks(net, &form);
    let runtime =
        Plain { is_lean: cure.is_lean, channels_last: channels_last(net).filter(|_| cure.is_lean) };
    let template = template(&layout, &training(net, steps, &layout, cure, &runtime));
    let constants = Constants::new(net, layout.fixed_sizes, &[&template]);
    let declared =
        String::from_iter(constants.all().map(|(name, value)| format!("{name} = {value}\n")));
    let declared = if declared.is_empty() { declared } else { declared + "\n\n" };
    modules::helpers_for(&template) + &declared + &constants.fill(&template)
}

fn template(layout: &Layout, training: &Training) -> String {
    Vec::from_iter(layout.modules.iter().map(modules::print).chain([training.print()])).join("\n\n")
}

fn dtype(precision: Precision) -> &'static str {
    match precision {
        Precision::F64 => "torch.float64",
        Precision::F32 => "torch.float32",
        Precision::F16 => "torch.float16",
        Precision::Bf16 => "torch.bfloat16",
    }
}

fn training<'a>(
    net: &Net,
    steps: u32,
    layout: &Layout,
    cure: &Cure,
    runtime: &'a dyn Runtime,
) -> Training<'a> {
    let mut schedule =
        if cure.is_lean { net.schedule(steps).corrected() } else { net.schedule(steps) };
    // PyTorch refuses an optimizer with no weights.
    schedule.optimizer.take_if(|_| net.graph.params() == 0);
    let builds_graph = net.mode == Mode::Train || net.mode == Mode::Forward && !cure.is_lean;
    let autocast = net.autocast.map(|half| runtime.autocast(dtype(half)));

    let inputs = (0..net.graph.inputs).map(|at| (input_name(at), drawn(net, at, cure, runtime)));
    let tensors = Vec::from_iter(
        inputs.chain(target(net, runtime).map(|target| ("target".to_owned(), target))),
    );
    let tracks_input = net.tracks_input && builds_graph && net.inputs[0] == Draw::Normal;
    let argument = |at: &usize| {
        input_name(*at) + if *at == 0 && tracks_input { ".detach().requires_grad_()" } else { "" }
    };
    let arguments = layout.inputs.iter().map(argument).chain(layout.context.iter().cloned());
    let call = format!("model({})", Vec::from_iter(arguments).join(", "));
    let (forward, loss) = match cure.fuses_head {
        true => (format!("features, head = {call}"), runtime.head_loss().to_owned()),
        false => (runtime.output(&call), loss(net)),
    };
    let code = LoopCode {
        prepare: if net.dtype == Precision::F32 {
            String::new()
        } else {
            runtime.set_dtype(dtype(net.dtype)) + "\n"
        },
        batch: tensors.iter().map(|(name, value)| format!("{name} = {value}\n")).collect(),
        model: format!(
            "model = {}{}",
            runtime.model(),
            if cure.compiles { "\nmodel.compile()" } else { "" }
        ),
        forward,
        loss: if net.loss == Loss::None { String::new() } else { format!("loss = {loss}") },
    };
    Training {
        runtime,
        schedule,
        code,
        batch: tensors.into_iter().map(|(name, _)| name).collect(),
        contexts: (!builds_graph)
            .then(|| "torch.no_grad()".to_owned())
            .into_iter()
            .chain(autocast)
            .collect(),
        detaches: cure.is_lean,
    }
}

/// A shape as a call's last arguments.
fn spread(shape: &str) -> String {
    match shape
        .strip_prefix('[')
        .and_then(|sizes| sizes.strip_suffix(']'))
        .filter(|sizes| !sizes.contains('['))
    {
        Some(sizes) => sizes.to_owned(),
        None => format!("*{shape}"),
    }
}

fn drawn(net: &Net, at: usize, cure: &Cure, runtime: &dyn Runtime) -> String {
    let tensor =
        runtime.draw(net.inputs[at], &net.draw_name(at), &spread(&net.graph.shape_template(at)));
    if at == 0 && cure.is_lean && channels_last(net).is_some() {
        runtime.fast_layout(&tensor)
    } else {
        tensor
    }
}

/// PyTorch's memory format, if the net takes images or volumes and keeps them so.
fn channels_last(net: &Net) -> Option<&'static str> {
    let types = &net.graph.types[0];
    let has_one_layout = types.iter().all(|of| [2, types[0].dims.len()].contains(&of.dims.len()));
    match types[0].dims.len() {
        _ if net.inputs[0] != Draw::Normal || !has_one_layout => None,
        4 => Some("torch.channels_last"),
        5 => Some("torch.channels_last_3d"),
        _ => None,
    }
}

fn target(net: &Net, runtime: &dyn Runtime) -> Option<String> {
    let (graph, axis) = (&net.graph, net.class_axis);
    let shape = spread(&graph.shape_template(graph.output));
    let outputs = || graph.types.iter().map(|types| &types[graph.output].sizes);
    Some(match net.loss {
        Loss::Mean | Loss::None => return None,
        Loss::Mse => runtime.normal("target", &shape),
        Loss::Bce => runtime.integers("target", "2", &shape) + ".to(torch.get_default_dtype())",
        Loss::CrossEntropy => {
            let others = by_shapes(
                outputs().map(|y| format!("{:?}", [&y[..axis], &y[axis + 1..]].concat())),
            );
            let classes = by_shapes(outputs().map(|y| y[axis].to_string()));
            runtime.integers("target", &classes, &spread(&others))
        }
    })
}

fn loss(net: &Net) -> String {
    match net.loss {
        Loss::None => String::new(),
        Loss::Mean => "output.mean()".to_owned(),
        Loss::Mse => "F.mse_loss(output, target)".to_owned(),
        Loss::Bce => "F.binary_cross_entropy_with_logits(output, target)".to_owned(),
        Loss::CrossEntropy => cross_entropy(net),
    }
}

fn cross_entropy(net: &Net) -> String {
    let Labels { ignored, smoothing, has_class_weights } = &net.labels;
    let (logits, target) = match net.class_axis {
        1 => ("output", "target"),
        _ => ("output.flatten(0, -2)", "target.flatten()"),
    };
    let mut arguments = match &ignored[..] {
        [] => format!("{logits}, {target}"),
        [class] => format!("{logits}, {target}, ignore_index={class}"),
        _ => format!(
            "{logits}, {target}.masked_fill(torch.isin({target}, target.new_tensor({ignored:?})), -100)"
        ),
    };
    if *smoothing > 0.0 {
        arguments += &format!(", label_smoothing={smoothing:?}");
    }
    if *has_class_weights {
        let classes = format!("output.shape[{}]", net.class_axis);
        arguments += &format!(", weight=0.5 + torch.arange({classes}).to(output) / {classes}");
    }
    format!("F.cross_entropy({arguments})")
}
