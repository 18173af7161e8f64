//! The loop, with the habits that the file asks for. `lean` runs each habit corrected.

use crate::batch::Batch;
use crate::remedy::{Applied, fused_head};
use crate::steps::Sizes;
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn_meter::{Phase, layer};
use burn_repro_graph::{Any, Floats, Forward, Head, Loss, Net, Network, Style, cast, ranked};
use burn_repro_model::{Gradients, Keep, Mode, Optimizer, Session, values_of};

struct Learner {
    model: Network,
    optimizer: Option<Optimizer>,
}

struct Loop<'a> {
    session: &'a Session<'a>,
    net: Net,
    forward: Forward,
    /// Whether the forward pass builds a graph. Lean builds none unless a backward pass follows.
    is_tracked: bool,
    /// Batch norm and dropout behave as in training only on the autodiff device.
    is_inference: bool,
    has_lean_loss: bool,
}

pub fn run(session: &Session, net: Net, applied: Applied) {
    let (job, is_lean) = (session.job, session.job.is_lean());
    let has_dropout = session.dropout(1.0) > 0.0;
    let style = Style {
        lean: (is_lean && !job.is_plain).then(|| job.conv()),
        substitutes: applied.substitutes,
        avoids_faults: is_lean,
        has_dropout,
        // Its rounding would hide a wrong gradient, as the masks would.
        autocast: net.autocast.filter(|_| has_dropout).map(|half| FloatDType::from(half).into()),
    };
    let segments =
        if applied.recomputation { crate::recomputed(&net, job).segments } else { Vec::new() };
    let forward = Forward::new(net.graph.clone(), style, segments).watched(session.watch());
    let is_tracked = net.mode == Mode::Train || (net.mode == Mode::Forward && !is_lean);
    let is_inference = net.mode == Mode::Eval || !(is_tracked || net.graph.differs_in_training());
    Loop { session, net, forward, is_tracked, is_inference, has_lean_loss: applied.loss }.run();
}

impl Loop<'_> {
    fn learner(&self) -> Learner {
        let device = if self.is_inference {
            self.session.device.clone().inner()
        } else {
            self.session.device.clone()
        };
        // Burn keeps weights out of a card's pages, but not a batch norm's statistics. Those could
        // each hold on to a page as large as the batch.
        let build = || self.net.graph.network(&device);
        let model = self.session.adopt(match self.session.job.is_lean() {
            true => burn_lean::allocator::with_exact_sizes(&device, build),
            false => build(),
        });
        let optimizer = self
            .net
            .optimizer
            .filter(|_| self.net.mode == Mode::Train)
            .map(|rule| self.session.optimizer(rule));
        Learner { model: if self.is_tracked { model } else { model.no_grad() }, optimizer }
    }

    fn batch(&self, step: usize) -> Batch {
        let batch = Batch::new(self.session, &self.net, step % self.net.graph.types.len());
        if self.is_inference { batch.for_inference() } else { batch }
    }

    fn run(&self) {
        let (session, net) = (self.session, &self.net);
        let (mut learner, mut batch) =
            session.phase(Phase::Setup, || (Some(self.learner()), Some(self.batch(0))));
        let mut kept = Vec::new();
        let schedule = net.schedule(session.job.steps);
        let schedule = if session.job.is_lean() { schedule.corrected() } else { schedule };
        let (renews_batch, cleans_up) = (schedule.renews_batch(), schedule.releases_cache);

        let (count, sizes) = (session.job.steps as usize, Sizes::new(net, self.is_tracked));
        // Then the second step has all that the first has, and the optimizer's state.
        let is_first_step_lesser = session.is_dry()
            && count > 1
            && !(renews_batch || net.rebuild || net.keep != Keep::Nothing)
            && net.graph.is_deep_and_even();
        session.rounds(count, &sizes.telling_steps(count), &|step| sizes.kept(step), |step| {
            session.about(format!("step{}.", step + 1));
            session.step(|| {
                if step > 0 && (net.rebuild || renews_batch || cleans_up) {
                    session.phase(Phase::Setup, || {
                        if net.rebuild {
                            session.discard(learner.take());
                        }
                        drop(batch.take_if(|_| renews_batch));
                        if cleans_up {
                            session.device.memory_cleanup();
                        }
                        session.reseed(step);
                        learner.get_or_insert_with(|| self.learner());
                        batch.get_or_insert_with(|| self.batch(step));
                    });
                }
                learner = learner.take().zip(batch.as_ref()).map(|(learner, batch)| {
                    match step == 0 && is_first_step_lesser {
                        true => self.first_step(learner, batch),
                        false => self.step(learner, batch, &mut kept),
                    }
                });
            });
        });
        session.finish(schedule.optimizer, (learner, batch, kept));
    }

    /// Without its passes, which halves the cost of predicting a deep net.
    fn first_step(&self, Learner { model, mut optimizer }: Learner, batch: &Batch) -> Learner {
        match self.session.assumed_gradients(&model) {
            Some(gradients) => Learner {
                model: self.session.update(optimizer.as_mut(), model, gradients),
                optimizer,
            },
            None => self.step(Learner { model, optimizer }, batch, &mut Vec::new()),
        }
    }

    /// The loss, or the output of a net that has none.
    fn loss(&self, model: &Network, batch: &Batch, kept: &mut Vec<Floats>) -> Tensor<1> {
        let (session, net, job) = (self.session, &self.net, self.session.job);
        let mut inputs = batch.inputs.clone();
        if let (Any::Float(x), true) = (&mut inputs[0], net.tracks_input && self.is_tracked) {
            *x = x.clone().detach().require_grad();
        }
        let on_stranded = |end| {
            if net.mode == Mode::Train {
                session.with_its_graph(end);
            }
        };
        let shown;
        let mut keep = |what: Keep, tensor: &Floats| {
            let detached =
                || if job.is_lean() { values_of(tensor.clone()) } else { tensor.clone() };
            kept.extend((net.keep == what).then(|| session.kept(detached())));
        };
        let watch = session.watch();
        let watched =
            |name: &str, x: Floats| watch.iter().fold(x, |x, watch| watch.input(name, 0, x));
        let loss = if let Some((name, labels)) =
            fused_head(net, job).filter(|_| self.has_lean_loss).zip(batch.labels())
        {
            let Head { x, projection } =
                self.forward.run_to_head(model, batch.shape, inputs, &on_stranded);
            shown = session.is_verifying().then(|| projection.clone().forward(x.clone()));
            let criterion = batch.lean_cross_entropy(net, &x.device());
            layer(name, x, |x| criterion.forward_with_head(projection, watched(name, x), labels))
        } else {
            let output = self.forward.run(model, batch.shape, inputs, &on_stranded);
            shown = session.is_verifying().then(|| output.clone());
            keep(Keep::Outputs, &output);
            // On a GPU, Burn's own mean squared error is wrong for some shapes.
            let has_known_fault =
                net.loss == Loss::Mse && burn_lean::has_gpu_kernels(&output.device());
            let uses_library =
                job.is_lean() && (!job.is_plain && self.has_lean_loss || has_known_fault);
            match net.loss {
                Loss::None => output,
                _ => layer("loss", output, |output| {
                    batch.loss(net, job.is_lean(), uses_library, watched("loss", output))
                }),
            }
        };
        // After the loss, since reading it would change what a GPU fuses.
        if let Some(output) = shown {
            ranked!(output.shape().len(), D => {
                let output: Tensor<D> = cast(output);
                session.output(&output);
                output
            });
        }
        keep(Keep::Losses, &loss);
        loss
    }

    fn step(
        &self,
        Learner { model, mut optimizer }: Learner,
        batch: &Batch,
        kept: &mut Vec<Floats>,
    ) -> Learner {
        let (session, net) = (self.session, &self.net);
        let mut total: Option<Gradients> = None;
        session.rounds(net.accumulate, &[net.accumulate - 1], &|_| 1.0, |_| {
            if net.loss == Loss::None {
                return session.infer(|| self.loss(&model, batch, kept));
            }
            let loss = session.forward(|| self.loss(&model, batch, kept));
            match net.mode {
                Mode::Train if net.accumulate == 1 => {
                    total = Some(session.backward_for(optimizer.as_mut(), loss, &model))
                }
                Mode::Train => total = Some(session.backward_onto(total.take(), loss, &model)),
                _ => session.abandon(loss),
            }
        });
        let model = match total {
            Some(gradients) => session.update(optimizer.as_mut(), model, gradients),
            None => session.without_update(model),
        };
        Learner { model, optimizer }
    }
}
