//! Runs a graph's nodes on Burn, and lets go of each tensor after its last reader.

use crate::autocast;
use crate::fusion::{Fusion, Group};
use crate::graph::{Graph, Node, Value};
use crate::op::{Call, Lean};
use crate::segments::Segment;
use crate::tensor::{Any, Floats, Sorted, cast, sort, unsort};
use crate::weights::{Network, Weights};
use burn::tensor::{DType, Device};
use burn_lean::Recompute;
use burn_meter::layer;
use burn_meter::ledger::{Mark, after_earlier_layers, is_ordered, mark};
use burn_repro_model::{Watch, trainable};
use burn_repro_recorder::map_weights;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

type Values = BTreeMap<Value, Any>;
type WeightsAt<'a> = &'a dyn Fn(usize) -> &'a Weights;

#[derive(Clone, Copy)]
pub struct Style {
    /// `None` uses Burn's ops throughout.
    pub lean: Option<burn_lean::Conv>,
    /// Of the graph's [`substitutes`](Graph::substitutes), how many get their lean forms.
    pub substitutes: usize,
    /// Whether an op with a known fault in Burn gets the library's form even so.
    pub avoids_faults: bool,
    pub has_dropout: bool,
    /// The half precision that products compute in, if it is mixed with `f32`.
    pub autocast: Option<DType>,
}

pub struct Forward {
    walk: Walk,
    segments: Vec<Segment>,
}

/// A net's last layer, which has not run yet, and its input.
pub struct Head {
    pub x: Floats,
    pub projection: burn_lean::Projection,
}

#[derive(Clone)]
struct Walk {
    graph: Arc<Graph>,
    last_uses: Arc<[Option<usize>]>,
    stranded: Arc<[Value]>,
    /// For each node, whether the style leaves it out of `lean`.
    is_left_out: Arc<[bool]>,
    style: Style,
    /// Which set of the graph's input shapes this pass has.
    shapes: usize,
    /// That of the pass's first input.
    device: Device,
    watch: Option<Watch>,
}

impl Forward {
    pub fn new(graph: Arc<Graph>, style: Style, segments: Vec<Segment>) -> Self {
        let mut is_left_out = vec![false; graph.nodes.len()];
        for at in graph.substitutes().into_values().skip(style.substitutes).flatten() {
            is_left_out[at] = true;
        }
        Self {
            segments,
            walk: Walk {
                is_left_out: is_left_out.into(),
                last_uses: graph.last_uses().into(),
                stranded: graph.stranded().iter().map(|(value, _)| *value).collect(),
                graph,
                style,
                shapes: 0,
                device: Device::flex(),
                watch: None,
            },
        }
    }

    pub fn watched(self, watch: Option<Watch>) -> Self {
        Self { walk: Walk { watch, ..self.walk }, ..self }
    }

    /// `shapes` says which set of the graph's input shapes `inputs` have.
    /// `on_stranded` is given the results that [`Graph::stranded`] lists, where they are dropped.
    pub fn run(
        &self,
        model: &Network,
        shapes: usize,
        inputs: Vec<Any>,
        on_stranded: &dyn Fn(Floats),
    ) -> Floats {
        let graph = &self.walk.graph;
        self.until(graph.nodes.len(), graph.output, model, shapes, inputs, on_stranded)
    }

    /// [`Self::run`] without the graph's [`head`](Graph::head), which it must have.
    pub fn run_to_head(
        &self,
        model: &Network,
        shapes: usize,
        inputs: Vec<Any>,
        on_stranded: &dyn Fn(Floats),
    ) -> Head {
        let (graph, at) = (&self.walk.graph, self.walk.graph.nodes.len() - 1);
        let (Lean::Projection(of), Some(weights)) =
            (graph.lean(&graph.nodes[at]), graph.nodes[at].weights)
        else {
            unreachable!("the graph has a head")
        };
        let x = self.until(at, graph.nodes[at].inputs[0], model, shapes, inputs, on_stranded);
        Head { x, projection: of(&model.layers[weights]) }
    }

    fn until(
        &self,
        end: usize,
        wanted: Value,
        model: &Network,
        shapes: usize,
        inputs: Vec<Any>,
        on_stranded: &dyn Fn(Floats),
    ) -> Floats {
        let (walk, mut values) = (
            Walk { shapes, device: inputs[0].device(), ..self.walk.clone() },
            (0..).zip(inputs).collect(),
        );
        walk.through(
            &|at| &model.layers[at],
            0..end,
            &self.segments,
            false,
            &mut values,
            on_stranded,
        );
        values.remove(&wanted).expect("it is kept for its reader").floats()
    }
}

impl Walk {
    /// Takes those out of `values` that no node from `until` on reads.
    fn take(&self, values: &mut Values, wanted: &[Value], until: usize) -> Sorted {
        let mut handle = |value: &Value| {
            let rank = self.graph.types[0][*value].dims.len();
            let forks = self.style.lean.is_some()
                && self.graph.has_convolution[rank]
                && self.last_uses[*value] >= Some(until);
            match values.get_mut(value).expect("it is kept for its reader") {
                Any::Float(rest) if forks => {
                    let [own, later] = burn_lean::branches::fork(rest.clone());
                    *rest = later;
                    Any::Float(own)
                }
                other => other.clone(),
            }
        };
        let taken = sort(wanted.iter().map(&mut handle));
        wanted
            .iter()
            .filter(|value| self.last_uses[**value] < Some(until))
            .for_each(|value| drop(values.remove(value)));
        taken
    }

    fn unsort(&self, tensors: Sorted, values: &[Value]) -> Vec<Any> {
        unsort(tensors, values.iter().map(|value| self.graph.types[self.shapes][*value].element))
    }

    fn put(&self, values: &mut Values, places: &[Value], tensors: Sorted) {
        let all = places.iter().copied().zip(self.unsort(tensors, places));
        values.extend(all.filter(|(value, _)| self.last_uses[*value].is_some()));
    }

    /// Runs `nodes`, of which the `segments` are recomputed.
    fn through(
        &self,
        weights_at: WeightsAt,
        nodes: Range<usize>,
        segments: &[Segment],
        again: bool,
        values: &mut Values,
        on_stranded: &dyn Fn(Floats),
    ) {
        for (own, segment) in Segment::stretches(segments, nodes.clone()) {
            match segment {
                Some(segment) => self.recomputed(weights_at, segment.clone(), values),
                None => self.nodes(
                    weights_at,
                    own.clone(),
                    again && own.end == nodes.end,
                    values,
                    on_stranded,
                ),
            }
        }
    }

    fn recomputed(
        &self,
        weights_at: WeightsAt,
        Segment { nodes, inner, chunk }: Segment,
        values: &mut Values,
    ) {
        let (own, [read, written]) =
            (&self.graph.nodes[nodes.clone()], self.graph.border(&nodes, &self.last_uses));
        let name = format!("{} to {}", own[0].name, own[own.len() - 1].name);
        let mut places: Vec<usize> = own.iter().filter_map(|node| node.weights).collect();
        places.sort_unstable();
        places.dedup();
        let weights: Vec<Weights> = places.iter().map(|at| weights_at(*at).clone()).collect();
        let inputs = self.take(values, &read, nodes.end);
        let may_draw_from_burn = |node: &Node| {
            let is_burns =
                self.style.lean.is_none() || matches!(self.graph.lean(node), Lean::Stock);
            is_burns && node.op.traits().differs_in_training
        };
        let recompute = match own.iter().any(may_draw_from_burn) {
            true => Recompute::new(),
            false => Recompute::new().only_lean_dropout(),
        };

        let (walk, outputs, has_run) = (self.clone(), written.clone(), AtomicBool::new(false));
        let segment = move |weights: &Vec<Weights>, inputs: Sorted| {
            let mut values = Values::new();
            walk.put(&mut values, &read, inputs);
            walk.through(
                &|at| &weights[places.partition_point(|place| *place < at)],
                nodes.clone(),
                &inner,
                has_run.swap(true, Relaxed) && chunk.is_none(),
                &mut values,
                &drop,
            );
            walk.take(&mut values, &outputs, usize::MAX)
        };
        let outputs = layer(name, inputs, |mut inputs| {
            let outputs = match chunk {
                None => recompute.checkpoint(&weights, inputs, segment),
                Some(tokens) => {
                    let of_chunk = move |weights: &Vec<Weights>, x| {
                        cast(segment(weights, sort([Any::from(x)])).0.remove(0))
                    };
                    recompute
                        .chunked_tokens(&weights, cast(inputs.0.remove(0)), tokens, of_chunk)
                        .map(|y| sort([y.into()]))
                }
            };
            outputs.expect("a segment captures no weights")
        });
        self.put(values, &written, outputs);
    }

    /// When they run `again` for their backward pass, the last one's values are not needed.
    fn nodes(
        &self,
        weights_at: WeightsAt,
        mut nodes: Range<usize>,
        again: bool,
        values: &mut Values,
        on_stranded: &dyn Fn(Floats),
    ) {
        let (Self { graph, style, .. }, types) = (self, &self.graph.types[self.shapes]);
        // Only a GPU has a kernel for a gate, and only the CPU folds an activation into a matmul. Under
        // autocast, a gate's two inputs may differ in type.
        let fuses_gates = style.autocast.is_none() && burn_lean::has_gpu_kernels(&self.device);
        while let Some(node) = graph.nodes[nodes.clone()].first() {
            let is_faulty = style.avoids_faults && graph.meets_known_fault(node);
            let lean = style
                .lean
                .filter(|_| !self.is_left_out[nodes.start])
                .or(is_faulty.then(burn_lean::Conv::new));
            let group = lean.map(|_| {
                Group::find(graph, nodes.clone(), &self.last_uses, [fuses_gates, !fuses_gates])
            });
            let Group { fusion, folded, nodes: count } = group.unwrap_or(Group::SINGLE);
            nodes.start += count;
            let read = Vec::from_iter(
                node.inputs.iter().copied().chain(fusion.as_ref().and_then(Fusion::further_input)),
            );
            let (inputs, is_unread) =
                (self.take(values, &read, nodes.start), again && nodes.is_empty());
            let outputs = layer(&node.name, inputs, |inputs| {
                let (mut inputs, weights) =
                    (self.unsort(inputs, &read), node.weights.map(weights_at));
                if let Some(watch) = &self.watch {
                    for (at, input) in inputs.iter_mut().enumerate().take(node.inputs.len()) {
                        if let Any::Float(x) = input {
                            *x = watch.input(&node.name, at, x.clone());
                        }
                    }
                }
                if let Some(weights) = weights {
                    mark(|| Mark::LayerParams {
                        count: trainable(weights).iter().map(|(_, count)| count).sum(),
                    });
                }
                // A lean op defers the gradient of a weight only if it is given the weight itself.
                let in_order =
                    weights.filter(|_| lean.is_none()).and_then(ordered_with_their_layer);
                let weights = in_order.as_ref().or(weights);
                let copies = style.autocast.and_then(|half| {
                    autocast::prepare(half, node.autocast(), lean.is_some(), &mut inputs, weights)
                });
                let mut call = Call {
                    inputs,
                    device: &self.device,
                    input: node.inputs.first().map_or(&[], |input| &types[*input].dims),
                    output: &types[node.outputs.start].dims,
                    weights: copies.as_ref().or(weights),
                    has_dropout: style.has_dropout,
                };
                sort(match (&fusion, lean.map(|conv| (graph.lean(node), conv))) {
                    (Some(fusion), _) => vec![fusion.apply(call).into()],
                    (_, Some((Lean::Own(form), conv))) => {
                        vec![form(call, &conv.unread(is_unread)).into()]
                    }
                    (_, Some((Lean::Piece(_, form), _))) => form(call),
                    (_, Some((Lean::Projection(of), _))) => {
                        let (projection, x) =
                            (of(call.weights.expect("a matrix has weights")), call.floats());
                        vec![
                            match folded {
                                Some(activation) => projection.forward_activated(x, activation),
                                None => projection.unread(is_unread).forward(x),
                            }
                            .into(),
                        ]
                    }
                    _ => node.op.stock(call),
                })
            });
            let last = &graph.nodes[nodes.start - 1];
            if let Some(watch) = self.watch.as_ref().filter(|_| !again) {
                outputs.0.iter().enumerate().for_each(|(at, y)| watch.output(&last.name, at, y));
            }
            let written = Vec::from_iter(last.outputs.clone());
            if self.stranded.binary_search(&written[0]).is_ok() {
                outputs.0.iter().cloned().for_each(on_stranded);
            }
            self.put(values, &written, outputs);
        }
    }
}

/// For a pass that takes the layers one at a time. Burn would leave whatever is computed from weights
/// alone, such as an embedding or a product of adapters, to the end of the backward pass.
fn ordered_with_their_layer(weights: &Weights) -> Option<Weights> {
    let order = |weight: Floats| {
        let trains = weight.dtype().is_float() && weight.is_tracked();
        if trains { after_earlier_layers(weight) } else { weight }
    };
    is_ordered().then(|| map_weights(weights.clone(), order))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;
    use crate::op::{Op, Operand, Traits, WeightSpec};
    use crate::source::{Python, Rust};
    use crate::types::{Element, Type};
    use burn::prelude::*;

    /// An op from its output types and its function.
    #[derive(Debug)]
    struct Sketch(&'static [Element], fn(Vec<Any>) -> Vec<Any>);

    impl Op for Sketch {
        fn outputs(&self, _: &[Operand]) -> Result<Vec<Type>, Error> {
            Ok(self.0.iter().map(|&element| Type::new(vec![2.into()], element)).collect())
        }
        fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
            None
        }
        fn traits(&self) -> Traits {
            Traits::keeping(1)
        }
        fn stock(&self, call: Call) -> Vec<Any> {
            self.1(call.inputs)
        }
        fn lean(&self, _: usize) -> Lean<'_> {
            Lean::Stock
        }
        fn pytorch(&self, call: &mut Python) -> String {
            format!("f({})", call.inputs.join(", "))
        }
        fn rust(&self, _: &mut Rust) -> String {
            "f()".to_owned()
        }
    }

    #[test]
    fn several_inputs_and_outputs_of_every_kind_cross_a_checkpoint() {
        use Element::*;
        let device = Device::flex().autodiff();
        let mut graph = Graph::new(vec![
            [Float, Int].map(|element| Type::new(vec![2.into()], element)).to_vec(),
        ]);
        let constant = Sketch(&[Int], |_| {
            vec![
                Tensor::<1, burn::tensor::Int>::from_ints([5, 1], &Device::flex().autodiff())
                    .into(),
            ]
        });
        let compare = Sketch(&[Bool, Float], |inputs| {
            let [x, own, limit] = <[Any; 3]>::try_from(inputs).unwrap();
            vec![Any::Bool(own.ints::<1>().greater(limit.ints())), x.floats().square().into()]
        });
        let mask = Sketch(&[Float], |inputs| {
            let [Any::Float(x), Any::Bool(mask)] = &inputs[..] else { panic!("{inputs:?}") };
            vec![x.clone().mask_fill(mask.clone(), 0.0).into()]
        });
        for (op, inputs) in [(constant, vec![]), (compare, vec![0, 1, 2]), (mask, vec![4, 3])] {
            graph.push(Node::new(Arc::new(op), inputs, "sketch".into())).unwrap();
        }
        let (graph, segments) = (Arc::new(graph), vec![(0..2).into()]);

        let x = Tensor::<1>::from_floats([3.0, 4.0], &device).require_grad();
        let inputs = vec![
            x.clone().into(),
            Tensor::<1, burn::tensor::Int>::from_ints([2, 2], &device).into(),
        ];
        let forward = Forward::new(
            graph.clone(),
            Style {
                lean: None,
                substitutes: 0,
                avoids_faults: false,
                has_dropout: true,
                autocast: None,
            },
            segments,
        );
        let gradients = forward.run(&graph.network(&device), 0, inputs, &drop).sum().backward();
        assert_eq!(x.grad(&gradients).unwrap().try_into_vec_as::<f32>().unwrap(), [6.0, 0.0]);
    }
}
