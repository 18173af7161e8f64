//! Puts `burn-lean`'s pieces wherever they are exact.

use crate::net::{Net, Op, Pool};
use crate::stock::{Any, Call, Weights, array, cast, ranked};
use burn::{Tensor, nn::BatchNorm};
use burn_lean::{Conv, Fused};
use std::ops::Range;

/// Burn's own op where the library has nothing for it.
pub fn apply(call: &Call, conv: &Conv, mut inputs: Vec<Any>) -> Any {
    let rank = call.input.len();
    match (call.op, call.weights.and_then(Weights::filter)) {
        (Op::Conv(spec), Some((weight, bias))) => {
            let x = inputs.remove(0);
            ranked!(rank, D in [3 4 5] => match &spec.output_padding {
                None => conv.apply::<D, { D - 2 }>(cast(x), cast(weight), bias, spec.options()),
                Some(extra) => {
                    let options = spec.transposed_options(extra);
                    conv.apply_transposed::<D, { D - 2 }>(cast(x), cast(weight), bias, options)
                }
            })
        }
        // Joined along the last axis, channels-last tensors stay channels-last.
        (Op::Add | Op::Concat { axis: 1 }, _) if rank > 2 => ranked!(rank, D in [3 4 5] => {
            let parts = inputs.into_iter().map(|x| cast::<1, D>(x).movedim(1, D - 1));
            let joined = match call.op {
                Op::Add => parts.reduce(Tensor::add).expect("two or more"),
                _ => Tensor::cat(parts.collect(), D - 1),
            };
            joined.movedim(D - 1, 1)
        }),
        (Op::GlobalAvgPool, _) => {
            ranked!(rank, D in [3 4 5] => burn_lean::global_avg_pool::<D>(cast(inputs.remove(0))))
        }
        (Op::AvgPool(Pool { kernel, stride, padding }), _) if rank == 5 => {
            cast(burn_lean::avg_pool3d(
                cast(inputs.remove(0)),
                array(kernel),
                array(stride),
                array(padding),
            ))
        }
        _ => crate::stock::apply(call, inputs),
    }
}

/// Consecutive nodes that are one [`Fused`] op.
#[derive(Default)]
pub struct Fusion<'a> {
    pub nodes: usize,
    norm: Option<usize>,
    pool: Option<&'a Pool>,
    relu: bool,
}

impl<'a> Fusion<'a> {
    /// The longest run from the start of `nodes` whose inner results nothing else reads.
    pub fn find(net: &'a Net, nodes: Range<usize>, last_uses: &[Option<usize>]) -> Option<Self> {
        let mut fusion = Self::default();
        let rank = net.shapes[0][net.nodes[nodes.start].inputs[0]].len();
        for at in nodes.filter(|_| rank > 1) {
            let node = &net.nodes[at];
            if fusion.nodes > 0 && (node.inputs != [at] || last_uses[at] != Some(at)) {
                break;
            }
            match &node.op {
                Op::BatchNorm { .. } if fusion.nodes == 0 => fusion.norm = node.weights,
                Op::MaxPool(pool) if fusion.pool.is_none() => fusion.pool = Some(pool),
                Op::Relu if !fusion.relu => fusion.relu = true,
                _ => break,
            }
            fusion.nodes += 1;
        }
        (fusion.nodes > 0).then_some(fusion)
    }

    pub fn apply(&self, layers: &[Weights], rank: usize, x: Any) -> Any {
        let norm: Option<&BatchNorm> = self.norm.and_then(|at| {
            if let Weights::BatchNorm(norm) = &layers[at] { Some(norm) } else { None }
        });
        let mut fused = norm.map_or(Fused::new(), |norm| Fused::new().norm(norm));
        if self.relu {
            fused = fused.relu();
        }
        ranked!(rank, D in [2 3 4 5] => {
            let pooled = |pool: &Pool| fused.max_pool_with::<{ D - 2 }>(array(&pool.kernel), array(&pool.stride), array(&pool.padding));
            self.pool.map_or(fused, pooled).forward::<D>(cast(x))
        })
    }
}

/// Where to cut a net into segments, all but the last of which are recomputed.
pub struct Cuts {
    /// Elements that each node keeps for the backward pass, roughly.
    kept: Vec<f64>,
    /// Elements that are alive across the start of each node.
    crossing: Vec<f64>,
    weights: f64,
}

impl Cuts {
    pub fn new(net: &Net) -> Self {
        let size = |value: usize| {
            net.shapes
                .iter()
                .map(|shapes| shapes[value].iter().product::<usize>())
                .max()
                .unwrap_or(0) as f64
        };
        let keeps = |node: &crate::net::Node| match node.op {
            Op::Conv(_)
            | Op::Linear { .. }
            | Op::BatchNorm { .. }
            | Op::Sigmoid
            | Op::Gelu
            | Op::Dropout { .. } => 1.0,
            Op::Silu | Op::LayerNorm { .. } => 2.0,
            _ => 0.0,
        };
        let mut crossing = vec![0.0; net.nodes.len() + 2];
        for (value, last) in net.last_uses().into_iter().enumerate().skip(1) {
            crossing[value] += size(value);
            crossing[last.map_or(value, |last| last + 1)] -= size(value);
        }
        let running = |total: &mut f64, change: &f64| {
            *total += change;
            Some(*total)
        };
        let weight = |node: &crate::net::Node| {
            crate::shapes::weight(&node.op, &net.shapes[0][node.inputs[0]]).unwrap_or_default()
        };
        Self {
            kept: net.nodes.iter().map(|node| keeps(node) * size(node.inputs[0])).collect(),
            crossing: crossing.iter().scan(0.0, running).collect(),
            weights: net.owners().map(|node| weight(node).iter().product::<usize>() as f64).sum(),
        }
    }

    /// More than this many never save more.
    pub fn most_useful(&self) -> usize {
        2 * self.kept.iter().filter(|kept| **kept > 0.0).count().isqrt()
    }

    /// At most `checkpoints + 1` segments that keep about as much each. A cut goes before a node
    /// that keeps its input anyway, and never between a convolution and its norm.
    pub fn segments(&self, net: &Net, checkpoints: usize) -> Vec<Range<usize>> {
        let share = self.kept.iter().sum::<f64>() / (checkpoints + 1) as f64;
        let (mut starts, mut total) = (vec![0], 0.0);
        for (at, kept) in self.kept.iter().enumerate() {
            let is_boundary = *kept > 0.0 && !matches!(net.nodes[at].op, Op::BatchNorm { .. });
            if at > 0
                && is_boundary
                && starts.len() <= checkpoints
                && total + kept / 2.0 > share * starts.len() as f64
            {
                starts.push(at);
            }
            total += kept;
        }
        starts
            .iter()
            .zip(starts.iter().skip(1).chain([&self.kept.len()]))
            .map(|(start, end)| *start..*end)
            .collect()
    }

    /// The number that keeps least, where activations outweigh the weights and their state and
    /// recomputing saves a quarter of them.
    pub fn worthwhile(&self, net: &Net) -> usize {
        let held = |checkpoints: usize| {
            let (mut boundaries, mut most) = (0.0, 0.0f64);
            for segment in self.segments(net, checkpoints) {
                boundaries += self.crossing[segment.start];
                most = most.max(boundaries + self.kept[segment].iter().sum::<f64>());
            }
            most
        };
        let best =
            (0..=self.most_useful()).min_by(|a, b| held(*a).total_cmp(&held(*b))).unwrap_or(0);
        let matters = held(0) > 4.0 * self.weights && held(0) > f64::from(1 << 18);
        if matters && held(best) < 0.75 * held(0) { best } else { 0 }
    }
}
