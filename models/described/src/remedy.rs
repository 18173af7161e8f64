//! What `lean` changes in a described net, in the file's own names.

use burn_repro_graph::{Keep, Mode, Net, Substitute};
use burn_repro_model::{Job, Remedy, text::some_of};
use std::ops::Range;

pub fn of(net: &Net, job: &Job, segments: &[Range<usize>]) -> Remedy {
    let (names, recomputed) = (net.graph.layer_names(), &segments[..segments.len() - 1]);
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
    for (substitute, how) in [
        (Substitute::Conv, "through `burn_lean::Conv`"),
        (Substitute::Fused, "through `burn_lean::Fused`"),
        (Substitute::Other, "channels-last, or through burn-lean's pools"),
    ] {
        let layers = net.graph.substituted(substitute);
        if !job.is_plain && !layers.is_empty() {
            changes.push(format!("run {} {how}", some_of(&layers)));
        }
    }
    if net.mode == Mode::Train && net.optimizer.is_some() && net.graph.output_has_weights() {
        changes.push(Remedy::IN_PLACE.to_owned());
    }
    let twice = recomputed.last().map_or(0, |nodes| nodes.end);
    Remedy { changes, recomputed: names[..twice].iter().map(|name| (*name).to_owned()).collect() }
}
