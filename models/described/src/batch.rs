//! A step's inputs and targets, and the loss on them.

use burn::nn::loss::{
    BinaryCrossEntropyLossConfig, CrossEntropyLoss, CrossEntropyLossConfig, MseLoss,
};
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use burn_lean::branches::reshape;
use burn_repro_graph::{Any, Draw, Floats, Loss, Net, array, cast, ranked};
use burn_repro_model::{Session, values_of};

pub struct Batch {
    /// Which of the net's input shapes this has.
    pub shape: usize,
    pub inputs: Vec<Any>,
    targets: Option<Tensor<1>>,
    labels: Option<Tensor<1, Int>>,
    classes: usize,
}

/// On a GPU, Burn's `mean` is wrong for a channels-last tensor with a spatial axis of size 1.
fn mean<const D: usize>(x: Tensor<D>, avoids_fault: bool) -> Tensor<1> {
    if avoids_fault && x.dims().iter().skip(2).any(|size| *size == 1) {
        x.reshape([-1]).mean()
    } else {
        x.mean()
    }
}

fn integers(session: &Session, name: &str, dims: &[usize], below: usize) -> Any {
    match dims.len() {
        1 => session.labels(name, array::<_, 1>(dims), below).into(),
        2 => session.labels(name, array::<_, 2>(dims), below).into(),
        3 => session.labels(name, array::<_, 3>(dims), below).into(),
        4 => session.labels(name, array::<_, 4>(dims), below).into(),
        5 => session.labels(name, array::<_, 5>(dims), below).into(),
        _ => session.labels(name, array::<_, 6>(dims), below).into(),
    }
}

fn drawn(session: &Session, name: String, dims: &[usize], draw: Draw) -> Any {
    let floats = |distribution| -> Any {
        ranked!(dims.len(), D => session.random(&name, array::<_, D>(dims), distribution)).into()
    };
    match draw {
        Draw::Normal => floats(Distribution::Normal(0.0, 1.0)),
        Draw::Uniform([least, most]) if least == most => {
            Any::Float(floats(Distribution::Default).floats() * 0.0 + least)
        }
        Draw::Uniform([least, most]) => floats(Distribution::Uniform(least, most)),
        Draw::Below(bound) => integers(session, &name, dims, bound.get()),
        Draw::Flags => Any::Bool(integers(session, &name, dims, 2).ints::<1>().greater_elem(0)),
    }
}

impl Batch {
    pub fn new(session: &Session, net: &Net, shape: usize) -> Self {
        let types = &net.graph.types[shape];
        let (y, draws) = (&types[net.graph.output].dims, net.inputs.iter().enumerate());
        let len: usize = y.iter().product();
        let inputs = draws
            .map(|(at, draw)| drawn(session, net.draw_name(at), &types[at].dims, *draw))
            .collect();
        let classes = y.get(net.class_axis).copied().unwrap_or(1);
        let (targets, labels) = match net.loss {
            Loss::Mse => {
                (Some(ranked!(y.len(), D => session.normal("target", array::<_, D>(y)))), None)
            }
            Loss::CrossEntropy => (None, Some(session.labels("target", [len / classes], classes))),
            Loss::Bce => (None, Some(session.labels("target", [len], 2))),
            Loss::Mean | Loss::None => (None, None),
        };
        Self { shape, inputs, targets, labels, classes }
    }

    /// Off the autodiff device.
    pub fn for_inference(self) -> Self {
        let Self { shape, inputs, targets, labels, classes } = self;
        let plain = |input| match input {
            Any::Float(values) => Any::Float(values_of(values)),
            Any::Int(tokens) => Any::Int(tokens.inner()),
            Any::Bool(flags) => Any::Bool(flags.inner()),
        };
        Self {
            shape,
            inputs: inputs.into_iter().map(plain).collect(),
            targets: targets.map(values_of),
            labels: labels.map(Tensor::inner),
            classes,
        }
    }

    pub fn labels(&self) -> Option<Tensor<1, Int>> {
        self.labels.clone()
    }

    fn stock_cross_entropy(&self, net: &Net, device: &Device) -> CrossEntropyLoss {
        let labels = &net.labels;
        CrossEntropyLossConfig::new()
            .with_pad_tokens((!labels.ignored.is_empty()).then(|| labels.ignored.clone()))
            .with_smoothing((labels.smoothing > 0.0).then_some(labels.smoothing))
            .with_weights(labels.class_weights(self.classes))
            .init(device)
    }

    pub fn lean_cross_entropy(&self, net: &Net, device: &Device) -> burn_lean::CrossEntropy {
        match net.labels.is_plain() {
            true => burn_lean::CrossEntropy::of_every_row(),
            false => (&self.stock_cross_entropy(net, device)).into(),
        }
    }

    pub fn loss(&self, net: &Net, is_lean: bool, uses_library: bool, output: Floats) -> Tensor<1> {
        let output = if net.autocast.is_some() && output.dtype().size() == 2 {
            output.cast(DType::F32)
        } else {
            output
        };
        let (rank, device) = (output.shape().len(), output.device());
        ranked!(rank, D => {
            let output: Tensor<D> = cast(output);
            match (net.loss, self.targets.clone(), self.labels.clone()) {
                (_, Some(targets), _) if uses_library => burn_lean::mse(output, cast(targets)),
                (Loss::Bce, _, Some(labels)) if uses_library => burn_lean::binary_cross_entropy(reshape(cast(output), &labels.dims()), labels),
                (_, Some(targets), _) => mean(MseLoss::new().forward_no_reduction(output, cast(targets)), true),
                (Loss::Bce, _, Some(labels)) => BinaryCrossEntropyLossConfig::new().with_logits(true).init(&device).forward(output.reshape([-1]), labels),
                (_, _, Some(labels)) => {
                    let classes = output.shape()[net.class_axis];
                    let (logits, dims) = (output.movedim(net.class_axis, D - 1), [labels.dims()[0], classes]);
                    match uses_library {
                        true => self.lean_cross_entropy(net, &device).forward(cast(reshape(cast(logits), &dims)), labels),
                        false => self.stock_cross_entropy(net, &device).forward(logits.reshape(dims), labels),
                    }
                }
                _ if uses_library => burn_lean::mean(output),
                _ => mean(output, is_lean || !net.shows_faults),
            }
        })
    }
}
