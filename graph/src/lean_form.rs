//! `lean` as source sees it: which line each node becomes, and which blocks stay modules.

use crate::fusion::Group;
use crate::graph::Graph;
use crate::net::Net;
use crate::segments::Segment;
use burn_lean::Activation;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// The framework's own op.
    Stock,
    Library {
        ends_segment: bool,
    },
    /// It stands for several nodes, with this template of Rust.
    Fused(String),
    /// A linear layer that applies the activation after it.
    Activated(Activation),
    /// The last layer, which the loss runs.
    Head,
    /// It has no line, since an earlier node does its work or nothing needs it. It keeps its weights.
    Silent,
}

pub struct LeanForm {
    /// It has the original's nodes, with the inputs and outputs that their lines have.
    pub net: Net,
    pub roles: Vec<Role>,
    pub segments: Vec<Segment>,
}

fn renumbered(segments: &[Segment], places: &[usize]) -> Vec<Segment> {
    let one = |Segment { nodes, inner, chunk }: &Segment| Segment {
        nodes: places[nodes.start]..places[nodes.end - 1] + 1,
        inner: renumbered(inner, places),
        chunk: *chunk,
    };
    segments.iter().map(one).collect()
}

/// The runs of nodes within which ops may be fused, each with whether it ends a segment whose output is not read again.
fn plain_stretches(
    segments: &[Segment],
    nodes: Range<usize>,
    is_unread: bool,
) -> Vec<(Range<usize>, bool)> {
    let within = |(own, segment): (Range<usize>, Option<&Segment>)| match segment {
        Some(segment) => plain_stretches(&segment.inner, own, segment.chunk.is_none()),
        None => vec![(own.clone(), is_unread && own.end == nodes.end)],
    };
    Segment::stretches(segments, nodes.clone()).into_iter().flat_map(within).collect()
}

impl LeanForm {
    /// The net as it is, with the framework's own ops.
    pub fn stock(net: &Net) -> Self {
        Self {
            net: net.clone(),
            roles: vec![Role::Stock; net.graph.nodes.len()],
            segments: Vec::new(),
        }
    }

    /// `segments` are those of [`Net::without_unused`]. `uses_library` says which of its nodes get `burn-lean`'s ops.
    pub fn new(
        net: &Net,
        segments: &[Segment],
        uses_library: &dyn Fn(&Graph, &crate::graph::Node) -> bool,
        fuses_head: bool,
    ) -> Self {
        let (used, places) = (net.without_unused().graph, net.graph.used_nodes());
        let (mut graph, last_uses) = (Graph::clone(&net.graph), used.last_uses());
        let segments = &with_gradients(segments, &used, net.tracks_input);
        let mut roles = vec![Role::Silent; graph.nodes.len()];
        let end = used.nodes.len() - usize::from(fuses_head);
        for (mut nodes, is_unread) in plain_stretches(segments, 0..end, false) {
            while let Some(node) = used.nodes[nodes.clone()].first() {
                let (place, is_lean) =
                    (places[nodes.start], uses_library(&used, node) && used.has_lean_form(node));
                let group = if is_lean {
                    Group::find(&used, nodes.clone(), &last_uses, [net.autocast.is_none(), true])
                } else {
                    Group::SINGLE
                };
                nodes.start += group.nodes;
                graph.nodes[place].outputs = used.nodes[nodes.start - 1].outputs.clone();
                graph.nodes[place]
                    .inputs
                    .extend(group.fusion.as_ref().and_then(|fusion| fusion.further_input()));
                roles[place] = match (group.fusion, group.folded) {
                    (Some(fusion), _) => Role::Fused(fusion.rust()),
                    (_, Some(activation)) => Role::Activated(activation),
                    _ if is_lean => Role::Library { ends_segment: is_unread && nodes.is_empty() },
                    _ => Role::Stock,
                };
            }
        }
        let head = fuses_head.then(|| places[end]);
        head.into_iter().for_each(|place| roles[place] = Role::Head);
        // A node's first output tells the values before it from those after, also where it has none.
        let mut next = graph.inputs;
        for (node, role) in graph.nodes.iter_mut().zip(&roles) {
            if *role == Role::Silent {
                (node.inputs, node.outputs) = (Vec::new(), next..next);
            }
            next = node.outputs.end;
        }
        let segments = renumbered(segments, &places);
        let all = Segment::all(&segments);
        let outline = net.outline.opened(&|block| {
            all.iter().any(|segment| block.is_cut_by(&segment.nodes))
                || head.is_some_and(|head| block.nodes.contains(&head))
        });
        Self {
            net: Net { graph: graph.into(), outline: outline.into(), ..net.clone() },
            roles,
            segments,
        }
    }
}

/// Leaves out the segments that no gradient reaches. An exported checkpoint is given its whole module,
/// whose other weights would make Burn track the segment's result, and save what follows it.
fn with_gradients(segments: &[Segment], graph: &Graph, tracks_input: bool) -> Vec<Segment> {
    let needs_gradient = graph.needing_gradients(tracks_input);
    let is_reached = |segment: &Segment| {
        let mut outputs =
            graph.nodes[segment.nodes.clone()].iter().flat_map(|node| node.outputs.clone());
        outputs.any(|value| needs_gradient[value])
    };
    // Chunks lower the peak of a forward pass too.
    let has_chunks = |own: &Segment| {
        Segment::all(std::slice::from_ref(own)).iter().any(|any| any.chunk.is_some())
    };
    segments.iter().filter(|own| is_reached(own) || has_chunks(own)).cloned().collect()
}
