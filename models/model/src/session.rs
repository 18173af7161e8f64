//! The measured training loop, and its parts for models that loop in their own way.

use crate::optimizer::{self, Gradients, Optimizer, Rule};
use crate::weights::{erase_rank, weights};
use crate::{Exchange, Job, dry};
use burn::module::Module;
use burn::tensor::{Device, Distribution, Int, Tensor};
use burn_lean::dry::Found;
use burn_meter::internal::{Mark, mark};

use burn_meter::{Meter, Phase};
use std::cell::RefCell;

/// One job on one device.
pub struct Session<'a> {
    pub job: &'a Job,
    pub device: Device,
    meter: &'a Meter,
    exchange: Option<&'a dyn Exchange>,
    /// Tells apart the tensors of several models or steps in the exchange.
    prefix: RefCell<String>,
    /// In a dry run: the tensors, and the graphs, that stay alive to the end.
    lasting: RefCell<[Vec<Tensor<1>>; 2]>,
}

impl<'a> Session<'a> {
    pub fn new(
        job: &'a Job,
        device: Device,
        meter: &'a Meter,
        exchange: Option<&'a dyn Exchange>,
    ) -> Self {
        if !burn_lean::dry::is_dry(&device) {
            device.seed(job.seed);
        }
        Self {
            job,
            device: device.autodiff(),
            meter,
            exchange,
            prefix: RefCell::default(),
            lasting: RefCell::default(),
        }
    }

    /// Whether the ops are only being recorded, for a prediction.
    pub fn is_dry(&self) -> bool {
        burn_lean::dry::is_dry(&self.device)
    }

    pub fn size(&self, key: &str) -> usize {
        self.job.settings.get(key)
    }

    /// The usual loop: one model, one batch, and a forward, backward and optimizer phase per step.
    pub fn train<M: Module, B>(
        &self,
        rule: Rule,
        build: impl FnOnce() -> (M, B),
        loss: impl Fn(&M, &B) -> Tensor<1>,
    ) {
        let (mut model, batch) = self.phase(Phase::Setup, || {
            let (model, batch) = build();
            (self.adopt(model), batch)
        });
        let mut optimizer = self.optimizer(rule);
        for _ in 0..self.job.steps {
            model = self.step(|| {
                let loss = self.forward(|| loss(&model, &batch));
                let gradients = self.backward(loss, &model);
                self.update(&mut optimizer, model, gradients)
            });
        }
        self.finish(rule, (model, batch, optimizer));
    }

    pub fn phase<T>(&self, phase: Phase, work: impl FnOnce() -> T) -> T {
        self.meter.phase(phase, work)
    }

    pub fn step<T>(&self, work: impl FnOnce() -> T) -> T {
        self.meter.step(work)
    }

    /// Names what follows, where a run has several models or batches.
    pub fn about(&self, prefix: String) {
        self.prefix.replace(prefix);
    }

    /// Initialises a new model's weights now, and counts them.
    pub fn adopt<M: Module>(&self, model: M) -> M {
        let model = self.meter.model(model);
        match self.exchange {
            Some(exchange) => exchange.share_weights(&self.prefix.borrow(), model),
            None if self.is_dry() => dry::adopt(model),
            None => model,
        }
    }

    /// Seeded standard normal values.
    pub fn normal<const D: usize>(&self, name: &str, dims: [usize; D]) -> Tensor<D> {
        let drawn = Tensor::random(dims, Distribution::Normal(0.0, 1.0), &self.device);
        mark(|| Mark::Inputs {
            bytes: (dims.iter().product::<usize>() * drawn.dtype().size()) as u64,
        });
        self.shared("input", name, drawn)
    }

    /// Seeded labels below `classes`.
    pub fn labels<const D: usize>(
        &self,
        name: &str,
        dims: [usize; D],
        classes: usize,
    ) -> Tensor<D, Int> {
        let drawn = Tensor::<D, Int>::random(
            dims,
            Distribution::Uniform(0.0, classes as f64),
            &self.device,
        );
        mark(|| Mark::Inputs {
            bytes: (dims.iter().product::<usize>() * drawn.dtype().size()) as u64,
        });
        if self.exchange.is_some() {
            self.shared("labels", name, drawn.float()).int()
        } else {
            drawn
        }
    }

    fn shared<const D: usize>(&self, kind: &str, name: &str, own: Tensor<D>) -> Tensor<D> {
        let Some(exchange) = self.exchange else { return own };
        let (name, dims) = (format!("{kind}.{}{name}", self.prefix.borrow()), own.dims());
        exchange.share(&name, &dims, own.reshape([-1])).reshape(dims)
    }

    /// The dropout rate to use: none while verifying, since backends draw different masks.
    pub fn dropout(&self, rate: f64) -> f64 {
        if self.exchange.is_some() { 0.0 } else { rate }
    }

    pub fn optimizer(&self, rule: Rule) -> Optimizer {
        if self.job.is_lean() {
            Optimizer::lean(rule)
        } else {
            Optimizer::stock(rule, self.is_dry())
        }
    }

    /// Runs a model's forward pass within the current phase.
    pub fn apply<T>(&self, forward: impl FnOnce() -> T) -> T {
        if self.is_dry() { dry::forward(forward) } else { forward() }
    }

    pub fn forward(&self, loss: impl FnOnce() -> Tensor<1>) -> Tensor<1> {
        let loss = self.phase(Phase::Forward, || self.apply(loss));
        if !self.is_dry() {
            self.meter.loss(&loss);
        }
        if let Some(exchange) = self.exchange {
            exchange.report_loss(&self.prefix.borrow(), &loss);
        }
        loss
    }

    pub fn backward(&self, loss: Tensor<1>, model: &impl Module) -> Gradients {
        self.backward_onto(None, loss, model)
    }

    /// Adds to the gradients of `earlier` micro-batches.
    pub fn backward_onto(
        &self,
        earlier: Option<Gradients>,
        loss: Tensor<1>,
        model: &impl Module,
    ) -> Gradients {
        let whole = |loss: Tensor<1>| Found::backward(loss).of_module(model);
        let gradients = self.phase(Phase::Backward, || match earlier {
            Some(earlier) => {
                let earlier = Gradients::Stock(earlier.into_whole(model));
                earlier.add(whole(loss), model)
            }
            _ if self.job.is_lean() => Gradients::Lean(burn_lean::backward(loss, model)),
            _ => Gradients::Stock(whole(loss)),
        });
        if let Gradients::Stock(whole) = &gradients {
            self.confirm(|| optimizer::by_id(whole, model).into_values().collect());
        }
        gradients
    }

    /// While verifying, this reports the gradients instead: optimizers are checked apart.
    pub fn update<'o, M: Module>(
        &self,
        optimizer: impl Into<Option<&'o mut Optimizer>>,
        model: M,
        gradients: Gradients,
    ) -> M {
        if let Some(exchange) = self.exchange {
            exchange.report_gradients(&self.prefix.borrow(), &model, &gradients.into_whole(&model));
            return model;
        }
        let model = self.phase(Phase::Optimizer, || match optimizer.into() {
            Some(optimizer) => optimizer.step(model, gradients),
            None => model,
        });
        self.confirm(|| weights(&model).into_iter().map(|weight| weight.value).collect());
        model
    }

    /// Drops a loss that gets no backward pass. Its graph stays.
    pub fn abandon(&self, loss: Tensor<1>) {
        self.phase(Phase::Forward, || drop(self.with_its_graph(loss)));
    }

    /// A tracked tensor that no backward pass will follow.
    pub fn with_its_graph<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        self.lasting.borrow_mut()[1].extend(self.is_dry().then(|| erase_rank(tensor.clone())));
        tensor
    }

    /// A tensor that the loop holds on to until the end.
    pub fn kept<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        mark(|| Mark::Kept {
            bytes: (tensor.shape().num_elements() * tensor.dtype().size()) as u64,
        });
        self.lasting.borrow_mut()[0].extend(self.is_dry().then(|| erase_rank(tensor.clone())));
        tensor
    }

    /// Drops what the run built, in the teardown phase.
    pub fn finish(&self, rule: impl Into<Option<Rule>>, everything: impl Sized) {
        self.phase(Phase::Teardown, || {
            let [tensors, graphs] = self.lasting.take();
            dry::reveal(tensors, graphs);
            drop(everything);
        });
        if let (Some(exchange), Some(rule)) = (self.exchange, rule.into()) {
            exchange.report_updates(self.optimizer(rule), &self.device);
        }
    }

    /// A GPU reports a failed allocation only when something that depends on it is read.
    fn confirm(&self, tensors: impl FnOnce() -> Vec<Tensor<1>>) {
        if self.is_dry() || self.device == Device::flex().autodiff() {
            return;
        }
        let total = tensors().into_iter().map(|tensor| tensor.inner().sum()).reduce(Tensor::add);
        if let Some(Err(error)) = total.map(Tensor::try_into_data) {
            self.meter.device_failed(&error);
        }
    }
}
