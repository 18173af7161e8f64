//! What `lean` changes in a described net, in the file's own names.

use burn_repro_graph::{Choice, Loss, Net};
use burn_repro_model::{Job, Remedy, text::some_of};
use burn_repro_model::{Keep, Mode};
use std::ops::Range;

pub fn of(net: &Net, job: &Job, choice: &Choice) -> Remedy {
    let (names, recomputed) = (net.graph.layer_names(), &choice.segments);
    let mut changes = Vec::new();
    if net.mode == Mode::Forward {
        changes.push(
            "build no graph where no backward pass follows: `model.valid()` or `model.no_grad()`"
                .to_owned(),
        );
    }
    if net.mode == Mode::Forward && net.keep != Keep::Nothing {
        changes.push(
            "keep values in place of tracked tensors: `kept.push(tensor.inner())`".to_owned(),
        );
    }
    let span = |nodes: &Range<usize>| format!("{} to {}", names[nodes.start], names[nodes.end - 1]);
    if !recomputed.is_empty() {
        let spans = some_of(&Vec::from_iter(recomputed.iter().map(span)));
        changes.push(format!("recompute {spans} with `burn_lean::checkpoint`"));
    }
    for (item, layers) in net.graph.substitutes().into_iter().filter(|_| !job.is_plain) {
        changes.push(match item {
            "" => format!("run {} channels-last, or through burn-lean's pools", some_of(&layers)),
            _ => format!("run {} through `burn_lean::{item}`", some_of(&layers)),
        });
    }
    match crate::training::fused_head(net, job) {
        Some(head) => changes.push(format!(
            "fuse {head} with the loss: `burn_lean::CrossEntropy::forward_with_head`"
        )),
        None if job.is_plain => {}
        None => {
            let item = match net.loss {
                Loss::CrossEntropy => Some("cross_entropy"),
                Loss::Mse => Some("mse"),
                Loss::Bce => Some("binary_cross_entropy"),
                Loss::Mean | Loss::None => None,
            };
            changes.extend(item.map(|item| format!("take the loss with `burn_lean::{item}`")));
        }
    }
    if net.mode == Mode::Train && net.optimizer.is_some() && net.graph.output_has_weights() {
        changes.push(Remedy::IN_PLACE.to_owned());
    }
    let twice = net.graph.run_twice(recomputed, !job.is_plain).into_iter().map(str::to_owned);
    Remedy {
        changes,
        recomputed: twice.collect(),
        extra_work: (choice.extra_work > 0.0).then_some(choice.extra_work),
    }
}
