//! What `lean` changes in a described net, in the file's own names.
//!
//! The changes come in this order: the loop, each kind of layer, the loss, and recomputation.

use burn_repro_graph::{Choice, Loss, Net, Segment};
use burn_repro_model::{Job, Remedy, text::some_of};
use burn_repro_model::{Keep, Mode};

/// A transformer's block has about so many layers of one kind. The exported source has any longer list.
const MOST_LISTED: usize = 12;

/// Which of the changes a job makes.
#[derive(Clone, Copy)]
pub struct Applied {
    /// How many kinds of layer.
    pub substitutes: usize,
    pub loss: bool,
    pub recomputation: bool,
}

impl Applied {
    pub fn new(whole: &Net, job: &Job) -> Self {
        let Some(count) = job.changes else {
            return Self { substitutes: usize::MAX, loss: true, recomputation: true };
        };
        let net = whole.without_unused();
        let substitutes = count.saturating_sub(of_loop(whole).iter().len());
        let (layers, loss) = (of_layers(&net, job).len(), of_loss(&net, job).iter().len());
        Self {
            substitutes,
            loss: substitutes >= layers + loss,
            recomputation: substitutes > layers + loss,
        }
    }
}

/// The last layer's name, if `lean` fuses it with the loss.
pub fn fused_head<'a>(net: &'a Net, job: &Job) -> Option<&'a str> {
    let is_over_last_axis = net.class_axis + 1 == net.graph.types[0][net.graph.output].dims.len();
    let is_alone = net.autocast.is_none() && net.keep != Keep::Outputs;
    net.graph.head().filter(|_| {
        job.is_lean()
            && !job.is_plain
            && net.loss == Loss::CrossEntropy
            && is_over_last_axis
            && is_alone
    })
}

/// `lean` makes these whatever its settings, so they are one change.
fn of_loop(net: &Net) -> Option<String> {
    let changes = [
        net.graph.without_unused().map(|(_, unused)| format!("leave out {}, which the loss does not depend on", some_of(&unused))),
        (net.mode == Mode::Forward).then(|| "build no graph where no backward pass follows: `model.valid()` or `model.no_grad()`".to_owned()),
        (net.mode == Mode::Forward && net.keep != Keep::Nothing).then(|| "keep values in place of tracked tensors: `kept.push(tensor.inner())`".to_owned()),
        (net.mode == Mode::Train && net.optimizer.is_some() && net.graph.output_has_weights()).then(|| Remedy::IN_PLACE.to_owned()),
    ];
    changes.into_iter().flatten().reduce(|all, next| format!("{all}; {next}"))
}

/// Each name once, with `*` for the number of a repeated block.
fn listed(names: impl Iterator<Item = String>) -> String {
    let pattern = |name: &str| {
        Vec::from_iter(
            name.split('.').map(|part| if part.parse::<u64>().is_ok() { "*" } else { part }),
        )
        .join(".")
    };
    let mut groups = Vec::<(String, String, usize)>::new();
    for name in names {
        let own = pattern(&name);
        match groups.iter_mut().find(|(known, ..)| *known == own) {
            Some((.., count)) => *count += 1,
            None => groups.push((own, name, 1)),
        }
    }
    let shown = Vec::from_iter(
        groups.into_iter().map(|(pattern, name, count)| if count > 1 { pattern } else { name }),
    );
    if shown.len() <= MOST_LISTED { shown.join(", ") } else { some_of(&shown) }
}

fn of_layers(net: &Net, job: &Job) -> Vec<String> {
    let change = |(item, nodes): (&str, Vec<usize>)| {
        format!(
            "run {} through `burn_lean::{item}`",
            listed(nodes.into_iter().map(|at| net.graph.nodes[at].name.clone()))
        )
    };
    net.graph.substitutes().into_iter().filter(|_| !job.is_plain).map(change).collect()
}

fn of_loss(net: &Net, job: &Job) -> Option<String> {
    if let Some(head) = fused_head(net, job) {
        return Some(format!(
            "fuse {head} with the loss: `burn_lean::CrossEntropy::forward_with_head`"
        ));
    }
    let item = match net.loss {
        Loss::CrossEntropy => "cross_entropy",
        Loss::Mse => "mse",
        Loss::Bce => "binary_cross_entropy",
        Loss::Mean | Loss::None => return None,
    };
    (!job.is_plain).then(|| format!("take the loss with `burn_lean::{item}`"))
}

fn of_segments(net: &Net, segments: &[Segment]) -> Option<String> {
    let (names, all) = (net.graph.layer_names(), Segment::all(segments));
    let is_group = |segment: &Segment| segment.inner.iter().any(|inner| inner.chunk.is_none());
    let spans = |is_wanted: &dyn Fn(&Segment) -> bool| {
        let span = |Segment { nodes, .. }: &&Segment| {
            format!("{} to {}", names[nodes.start], names[nodes.end - 1])
        };
        all.iter()
            .any(|own| is_wanted(own))
            .then(|| listed(all.iter().filter(|own| is_wanted(own)).map(span)))
    };
    let groups = all.iter().filter(|own| is_group(own)).count();
    let changes = [
        spans(&|own| own.chunk.is_none() && !is_group(own))
            .map(|spans| format!("recompute {spans} with `burn_lean::checkpoint`")),
        (groups > 0).then(|| format!("put {groups} more checkpoints around groups of those")),
        spans(&|own| own.chunk.is_some())
            .map(|spans| format!("run {spans} through `burn_lean::chunked_tokens`")),
    ];
    changes.into_iter().flatten().reduce(|all, next| format!("{all}; {next}"))
}

/// `choice` is of the net without its unused nodes.
pub fn of(whole: &Net, job: &Job, choice: &Choice) -> Remedy {
    let net = &whole.without_unused();
    let changes = of_loop(whole)
        .into_iter()
        .chain(of_layers(net, job))
        .chain(of_loss(net, job))
        .chain(of_segments(net, &choice.segments));
    Remedy {
        changes: changes.collect(),
        recomputed: net
            .graph
            .run_twice(&choice.segments, !job.is_plain)
            .into_iter()
            .map(str::to_owned)
            .collect(),
        extra_work: (choice.extra_work > 0.0).then_some(choice.extra_work),
    }
}
