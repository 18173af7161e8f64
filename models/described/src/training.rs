//! The loop, with the habits that the file asks for. `lean` runs each habit corrected.

use crate::forward::{Forward, Input};
use crate::lean::Cuts;
use crate::net::{Keep, Loss, Mode, Net, Op};
use crate::stock::{Any, Network, array, cast, ranked};
use burn::nn::loss::{BinaryCrossEntropyLossConfig, CrossEntropyLossConfig, MseLoss};
use burn::prelude::*;
use burn_meter::{Phase, layer};
use burn_repro_model::{Gradients, Optimizer, Session};
use std::sync::Arc;

struct Batch {
    input: Input,
    targets: Option<Tensor<1>>,
    labels: Option<Tensor<1, Int>>,
}

/// On a GPU, Burn's `mean` is wrong for a channels-last tensor with a spatial axis of size 1.
fn mean<const D: usize>(x: Tensor<D>) -> Tensor<1> {
    if x.dims().iter().skip(2).any(|size| *size == 1) { x.reshape([-1]).mean() } else { x.mean() }
}

impl Batch {
    fn new(session: &Session, net: &Net, shape: usize) -> Self {
        let (x, y) = (&net.shapes[shape][0], &net.shapes[shape][net.output]);
        let len: usize = y.iter().product();
        let tokens = net
            .tokens
            .map(|count| session.labels("tokens", [x[0], x[1..].iter().product()], count));
        let values =
            tokens.is_none().then(|| ranked!(x.len(), D => session.normal("x", array::<_, D>(x))));
        let (targets, labels) = match net.loss {
            Loss::Mse => {
                (Some(ranked!(y.len(), D => session.normal("target", array::<_, D>(y)))), None)
            }
            Loss::CrossEntropy => (None, Some(session.labels("target", [len / y[1]], y[1]))),
            Loss::Bce => (None, Some(session.labels("target", [len], 2))),
            Loss::Mean => (None, None),
        };
        Self { input: Input { shape, values, tokens }, targets, labels }
    }

    /// Off the autodiff device.
    fn for_inference(self) -> Self {
        let Self { input: Input { shape, values, tokens }, targets, labels } = self;
        let input = Input {
            shape,
            values: values.map(burn_repro_model::values_of),
            tokens: tokens.map(Tensor::inner),
        };
        Self {
            input,
            targets: targets.map(burn_repro_model::values_of),
            labels: labels.map(Tensor::inner),
        }
    }

    fn loss(&self, net: &Net, output: Any) -> Tensor<1> {
        let (rank, device) = (net.shapes[self.input.shape][net.output].len(), output.device());
        ranked!(rank, D => {
            let output: Tensor<D> = cast(output);
            match (net.loss, self.targets.clone(), self.labels.clone()) {
                (_, Some(targets), _) => mean(MseLoss::new().forward_no_reduction(output, cast(targets))),
                (Loss::Bce, _, Some(labels)) => BinaryCrossEntropyLossConfig::new().with_logits(true).init(&device).forward(output.reshape([-1]), labels),
                (_, _, Some(labels)) => {
                    let classes = output.shape()[1] as i64;
                    CrossEntropyLossConfig::new().init(&device).forward(output.movedim(1, D - 1).reshape([-1, classes]), labels)
                }
                _ => mean(output),
            }
        })
    }
}

struct Learner {
    model: Network,
    optimizer: Option<Optimizer>,
}

struct Loop<'a> {
    session: &'a Session<'a>,
    net: Arc<Net>,
    forward: Forward,
    /// Whether the forward pass builds a graph. Lean builds none unless a backward pass follows.
    is_tracked: bool,
    /// Batch norm and dropout behave as in training only on the autodiff device.
    is_inference: bool,
}

pub fn run(session: &Session, mut net: Net) {
    for node in &mut net.nodes {
        if let Op::Dropout { p } = &mut node.op {
            *p = session.dropout(*p);
        }
    }
    let (job, net, is_lean) = (session.job, Arc::new(net), session.job.is_lean());
    let cuts = Cuts::new(&net);
    let checkpoints = match is_lean && net.mode == Mode::Train {
        true if job.is_plain => job.knob(crate::CHECKPOINTS).unwrap_or(0),
        true => job.knob(crate::CHECKPOINTS).unwrap_or_else(|| cuts.worthwhile(&net)),
        false => 0,
    };
    let lean_ops = (is_lean && !job.is_plain).then(|| job.conv());
    let forward = Forward::new(net.clone(), lean_ops, cuts.segments(&net, checkpoints));
    let is_tracked = net.mode == Mode::Train || (net.mode == Mode::Forward && !is_lean);
    let has_training_form = net
        .nodes
        .iter()
        .any(|node| matches!(node.op, Op::BatchNorm { frozen: false } | Op::Dropout { .. }));
    let is_inference = net.mode == Mode::Eval || !(is_tracked || has_training_form);
    Loop { session, net, forward, is_tracked, is_inference }.run();
}

impl Loop<'_> {
    fn learner(&self) -> Learner {
        let device = if self.is_inference {
            self.session.device.clone().inner()
        } else {
            self.session.device.clone()
        };
        let model = self.session.adopt(Network::new(&self.net, &device));
        let optimizer = self
            .net
            .optimizer
            .filter(|_| self.net.mode == Mode::Train)
            .map(|rule| self.session.optimizer(rule));
        Learner { model: if self.is_tracked { model } else { model.no_grad() }, optimizer }
    }

    fn batch(&self, step: usize) -> Batch {
        let batch = Batch::new(self.session, &self.net, step % self.net.shapes.len());
        if self.is_inference { batch.for_inference() } else { batch }
    }

    fn run(&self) {
        let (session, net) = (self.session, &*self.net);
        let (mut learner, mut batch) =
            session.phase(Phase::Setup, || (Some(self.learner()), Some(self.batch(0))));
        let mut kept = Vec::new();
        // A loop that does not train is fed new data, as a server or a validation loop is.
        let renews_batch = net.shapes.len() > 1 || net.mode != Mode::Train;
        // Blocks cached for one shape rarely fit the next.
        let cleans_up = net.cleanup || (session.job.is_lean() && net.shapes.len() > 1);

        for step in 0..session.job.steps as usize {
            session.about(format!("step{}.", step + 1));
            session.step(|| {
                if step > 0 && (net.rebuild || renews_batch || cleans_up) {
                    session.phase(Phase::Setup, || {
                        drop((learner.take_if(|_| net.rebuild), batch.take_if(|_| renews_batch)));
                        if cleans_up {
                            session.device.memory_cleanup();
                        }
                        learner.get_or_insert_with(|| self.learner());
                        batch.get_or_insert_with(|| self.batch(step));
                    });
                }
                learner = learner
                    .take()
                    .zip(batch.as_ref())
                    .map(|(learner, batch)| self.step(learner, batch, &mut kept));
            });
        }
        session.finish(net.optimizer.filter(|_| net.mode == Mode::Train), (learner, batch, kept));
    }

    fn step(
        &self,
        Learner { model, mut optimizer }: Learner,
        batch: &Batch,
        kept: &mut Vec<Any>,
    ) -> Learner {
        let (session, net) = (self.session, &*self.net);
        let mut total: Option<Gradients> = None;
        for _ in 0..net.accumulate {
            let loss = session.forward(|| {
                let mut input = batch.input.clone();
                input.values = input.values.map(|x| {
                    if net.tracks_input && self.is_tracked { x.detach().require_grad() } else { x }
                });
                let output = self.forward.run(&model, input);
                let mut keep = |what: Keep, tensor: &Any| {
                    let detached = || {
                        if session.job.is_lean() {
                            burn_repro_model::values_of(tensor.clone())
                        } else {
                            tensor.clone()
                        }
                    };
                    kept.extend((net.keep == what).then(|| session.kept(detached())));
                };
                keep(Keep::Outputs, &output);
                let loss = layer("loss", output, |output| batch.loss(net, output));
                keep(Keep::Losses, &loss);
                loss
            });
            match net.mode {
                Mode::Train => total = Some(session.backward_onto(total.take(), loss, &model)),
                _ => session.abandon(loss),
            }
        }
        let model = match total {
            Some(gradients) => session.update(optimizer.as_mut(), model, gradients),
            None => model,
        };
        Learner { model, optimizer }
    }
}
