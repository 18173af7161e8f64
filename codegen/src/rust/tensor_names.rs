//! The table that tells an exported program what a checkpoint calls each of its tensors.

use burn_repro_graph::{Net, SavedTensor};

const HEADING: &str = "\
# Each line has a field of the model, how to get it from the stored tensor, and that tensor's possible names, separated by tabs.
# `-` marks tensors that a checkpoint may have and the model does not use, with `*` for any number.
-\tunused\t*num_batches_tracked
";

fn line(cells: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(cells.into_iter().map(|cell| cell.replace(char::is_control, " "))).join("\t")
        + "\n"
}

/// `paths` are those of the modules of the net's weights.
pub fn table(net: &Net, paths: &[String]) -> String {
    let mut by_place: Vec<Vec<SavedTensor>> = Vec::new();
    for (node, place) in net.graph.nodes.iter().filter_map(|node| Some((node, node.weights?))) {
        let tensors = net.checkpoint.tensors(&net.graph, node);
        match by_place.get_mut(place) {
            // A checkpoint may have shared weights under the name of any layer that uses them.
            Some(known) => known
                .iter_mut()
                .zip(tensors)
                .for_each(|(known, other)| known.names.extend(other.names)),
            None => by_place.push(tensors),
        }
    }
    let tensors = paths.iter().zip(by_place).flat_map(|(path, tensors)| {
        tensors.into_iter().map(move |SavedTensor { field, layout, names }| {
            line(
                [format!("{path}.{field}").trim_end_matches('.').to_owned(), layout]
                    .into_iter()
                    .chain(names),
            )
        })
    });
    let unused =
        net.checkpoint.unused.iter().map(|name| line(["-", "unused", name].map(str::to_owned)));
    HEADING.to_owned() + &String::from_iter(unused.chain(tensors))
}
