//! Consecutive nodes that are one [`Fused`] op.

use crate::graph::Graph;
use crate::op::{Lean, Part};
use crate::ranked;
use crate::tensor::{Floats, array, cast};
use crate::weights::Weights;
use burn_lean::Fused;
use std::ops::Range;

#[derive(Default)]
pub struct Fusion<'a> {
    pub nodes: usize,
    has_norm: bool,
    pool: Option<[&'a [usize]; 3]>,
    relu: bool,
}

impl<'a> Fusion<'a> {
    /// The longest run from the start of `nodes` whose inner results nothing else reads.
    pub fn find(
        graph: &'a Graph,
        nodes: Range<usize>,
        last_uses: &[Option<usize>],
    ) -> Option<Self> {
        let (mut fusion, mut previous) = (Self::default(), None);
        for at in nodes {
            let (node, rank) = (&graph.nodes[at], graph.rank(&graph.nodes[at]));
            if !(2..=5).contains(&rank)
                || previous
                    .is_some_and(|value| node.inputs != [value] || last_uses[value] != Some(at))
            {
                break;
            }
            match node.op.lean(rank) {
                Lean::Fused(Part::Norm) if fusion.nodes == 0 => fusion.has_norm = true,
                Lean::Fused(Part::MaxPool(pool)) if fusion.pool.is_none() => {
                    fusion.pool = Some(pool)
                }
                Lean::Fused(Part::Relu) if !fusion.relu => fusion.relu = true,
                _ => break,
            }
            (fusion.nodes, previous) = (fusion.nodes + 1, Some(node.outputs.start));
        }
        (fusion.nodes > 0).then_some(fusion)
    }

    /// `weights` are those of the first node.
    pub fn apply(&self, weights: Option<&Weights>, rank: usize, x: Floats) -> Floats {
        let norm = weights.filter(|_| self.has_norm);
        let mut fused = norm.map_or(Fused::new(), |norm| Fused::new().norm(norm.get()));
        if self.relu {
            fused = fused.relu();
        }
        ranked!(rank, D in [2 3 4 5] => {
            let pooled = |pool: [&[usize]; 3]| {
                let [kernel, stride, padding] = pool.map(array::<_, { D - 2 }>);
                fused.max_pool_with(kernel, stride, padding)
            };
            self.pool.map_or(fused, pooled).forward::<D>(cast(x))
        })
    }
}
