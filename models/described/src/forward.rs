//! Runs a net's nodes in order, and lets go of each tensor after its last reader.

use crate::lean::{self, Fusion};
use crate::net::{Net, Value};
use crate::stock::{self, Any, Call, Network};
use burn::prelude::*;
use burn_meter::layer;
use burn_meter::ledger::{Mark, mark};
use burn_repro_model::trainable;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

type Values = BTreeMap<Value, Any>;

#[derive(Clone)]
pub struct Forward {
    net: Arc<Net>,
    last_uses: Arc<[Option<usize>]>,
    /// `None` uses Burn's ops throughout.
    lean: Option<burn_lean::Conv>,
    /// All but the last are recomputed.
    segments: Vec<Range<usize>>,
}

#[derive(Clone)]
pub struct Input {
    /// Which of the net's input shapes this has.
    pub shape: usize,
    pub values: Option<Any>,
    pub tokens: Option<Tensor<2, Int>>,
}

impl Forward {
    pub fn new(net: Arc<Net>, lean: Option<burn_lean::Conv>, segments: Vec<Range<usize>>) -> Self {
        Self { last_uses: net.last_uses().into(), net, lean, segments }
    }

    pub fn run(&self, model: &Network, mut input: Input) -> Any {
        let mut values: Values = input.values.take().map(|x| (0, x)).into_iter().collect();
        for nodes in &self.segments {
            match nodes.end == self.net.nodes.len() {
                true => self.nodes(model, &input, nodes.clone(), &mut values),
                false => self.recomputed(model, &input, nodes.clone(), &mut values),
            }
        }
        values.remove(&self.net.output).expect("the output is kept")
    }

    fn take(&self, values: &mut Values, value: Value, until: usize) -> Option<Any> {
        if self.last_uses[value] < Some(until) {
            values.remove(&value)
        } else {
            values.get(&value).cloned()
        }
    }

    fn recomputed(&self, model: &Network, input: &Input, nodes: Range<usize>, values: &mut Values) {
        let is_read = |value: &Value| {
            self.net.nodes[nodes.clone()].iter().any(|node| node.inputs.contains(value))
        };
        let read: Vec<Value> = values.keys().copied().filter(is_read).collect();
        let written: Vec<Value> = (nodes.start + 1..=nodes.end)
            .filter(|value| self.last_uses[*value] >= Some(nodes.end))
            .collect();
        let inputs: Vec<Any> =
            read.iter().filter_map(|value| self.take(values, *value, nodes.end)).collect();
        let name = format!(
            "{} to {}",
            self.net.nodes[nodes.start].name,
            self.net.nodes[nodes.end - 1].name
        );

        let (this, input, outputs) = (self.clone(), input.clone(), written.clone());
        let segment = move |model: &Network, inputs: Vec<Any>| -> Vec<Any> {
            let mut values = read.iter().copied().zip(inputs).collect();
            this.nodes(model, &input, nodes.clone(), &mut values);
            outputs.iter().filter_map(|value| values.remove(value)).collect()
        };
        let outputs = layer(name, inputs, |inputs| {
            burn_lean::checkpoint(model, inputs, segment).expect("a segment captures no weights")
        });
        values.extend(written.into_iter().zip(outputs));
    }

    fn nodes(&self, model: &Network, input: &Input, mut nodes: Range<usize>, values: &mut Values) {
        let shapes = &self.net.shapes[input.shape];
        while let Some(node) = self.net.nodes.get(nodes.start).filter(|_| !nodes.is_empty()) {
            let inputs: Vec<Any> =
                node.inputs.iter().filter_map(|value| values.get(value).cloned()).collect();
            node.inputs.iter().for_each(|value| drop(self.take(values, *value, nodes.start + 1)));
            let call = Call {
                op: &node.op,
                weights: node.weights.map(|at| &model.layers[at]),
                input: &shapes[node.inputs[0]],
                output: &shapes[nodes.start + 1],
                tokens: input.tokens.as_ref(),
            };
            let fusion =
                self.lean.and_then(|_| Fusion::find(&self.net, nodes.clone(), &self.last_uses));
            nodes.start += fusion.as_ref().map_or(1, |fusion| fusion.nodes);
            let output = layer(&node.name, inputs, |mut inputs| {
                if let Some(weights) = call.weights {
                    mark(|| Mark::LayerParams {
                        count: trainable(weights).iter().map(|(_, count)| count).sum(),
                    });
                }
                match (&fusion, &self.lean) {
                    (Some(fusion), _) => {
                        fusion.apply(&model.layers, call.input.len(), inputs.remove(0))
                    }
                    (None, Some(conv)) => lean::apply(&call, conv, inputs),
                    _ => stock::apply(&call, inputs),
                }
            });
            if self.last_uses[nodes.start].is_some() {
                values.insert(nodes.start, output);
            }
        }
    }
}
