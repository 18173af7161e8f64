//! The measured training loop, and its parts for models that loop in their own way.

use crate::dry::gradients_of;
use crate::exchange::Exchange;
use crate::job::{Job, Variant};
use crate::optimizer::{self, Gradients, Optimizer, Rule};
use crate::purpose::Purpose;
use crate::watch::Watch;
use crate::weights::{Weight, erase_rank, first_element, weights};
use burn::module::Module;
use burn::tensor::{Device, Distribution, Int, Tensor};
use burn_lean::allocator;
use burn_meter::ledger::{Mark, mark};
use burn_meter::{Meter, Phase};
use std::cell::Cell;
use std::collections::BTreeSet;

/// One job on one device.
pub struct Session<'a> {
    pub job: &'a Job,
    pub device: Device,
    meter: &'a Meter,
    purpose: Purpose<'a>,
    /// The bytes of the latest model's trainable weights.
    trainable_bytes: Cell<u64>,
    trainable_values: Cell<u64>,
    /// How many models have been adopted and have yet to be updated or to finish a step.
    new_models: Cell<usize>,
}

impl<'a> Session<'a> {
    pub fn new(
        job: &'a Job,
        device: Device,
        meter: &'a Meter,
        exchange: Option<&'a dyn Exchange>,
    ) -> Self {
        let purpose = Purpose::new(&device, exchange);
        if purpose.has_values() {
            device.seed(job.seed);
        }
        let device = match job.variant == Variant::CHECKPOINTING.name {
            true => device.autodiff().gradient_checkpointing(),
            false => device.autodiff(),
        };
        Self {
            job,
            device,
            meter,
            purpose,
            trainable_bytes: Cell::new(0),
            trainable_values: Cell::new(0),
            new_models: Cell::new(0),
        }
    }

    /// Whether the ops are only being recorded, for a prediction.
    pub fn is_dry(&self) -> bool {
        !self.purpose.has_values()
    }

    /// Whether its results are being compared with those of another run.
    pub fn is_verifying(&self) -> bool {
        self.purpose.verifying().is_some()
    }

    /// What `verify` wants to see of single layers, if anything.
    #[doc(hidden)]
    pub fn watch(&self) -> Option<Watch> {
        self.purpose.verifying()?.watch.clone()
    }

    /// Of rounds that leave nothing behind, those to run: a prediction needs only the largest.
    pub fn independent_rounds<T: Ord>(&self, rounds: Vec<T>) -> Vec<T> {
        if self.purpose.has_values() { rounds } else { Vec::from_iter(rounds.into_iter().max()) }
    }

    /// Runs `work` for each of `count` rounds. A prediction runs the first two and those of `telling`,
    /// and takes each of the others to leave behind what an earlier one did, in proportion to `keeps`.
    pub fn rounds(
        &self,
        count: usize,
        telling: &[usize],
        keeps: &dyn Fn(usize) -> f64,
        mut work: impl FnMut(usize),
    ) {
        let Some(recording) = self.purpose.recording() else { return (0..count).for_each(work) };
        let played = BTreeSet::from_iter(
            [0, 1].iter().chain(telling).copied().filter(|round| *round < count),
        );
        recording.rounds(&self.device, &Vec::from_iter(played), keeps, &mut work);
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
        let has_exact_sizes = self.job.is_lean() && phase != Phase::Setup;
        let output = self.meter.phase(phase, || {
            let output = match has_exact_sizes {
                true => allocator::with_exact_sizes(&self.device, work),
                false => work(),
            };
            crate::packing::settle();
            output
        });
        if phase == Phase::Setup {
            self.release_leftovers();
        }
        output
    }

    pub fn step<T>(&self, work: impl FnOnce() -> T) -> T {
        let output = self.meter.step(work);
        if self.new_models.take() > 0 {
            self.release_leftovers();
        }
        output
    }

    /// On a GPU, `lean` never uses again what initialising a model has freed, nor the padded weights
    /// that its first update replaces.
    fn release_leftovers(&self) {
        if self.job.is_lean() && self.purpose.has_values() {
            self.device.memory_cleanup();
        }
    }

    /// Seeds the device for a later step's data or weights. Dropout and recomputation advance the
    /// same generator, each variant by its own amount, and all of them have to get the same data.
    pub fn reseed(&self, step: usize) {
        if self.purpose.has_values() {
            self.device
                .seed(fastrand::Rng::with_seed(self.job.seed).u64(..).wrapping_add(step as u64));
        }
    }

    /// Names what follows, where a run has several models or batches.
    pub fn about(&self, prefix: String) {
        self.purpose.verifying().map(|verifying| verifying.prefix.replace(prefix));
    }

    /// Initialises a new model's weights now, and counts them.
    pub fn adopt<M: Module>(&self, model: M) -> M {
        let model = self.meter.model(model);
        let trained = weights(&model).into_iter().filter(|weight| weight.value.is_require_grad());
        let size = |Weight { dims, value, .. }| {
            (dims.iter().product::<usize>() as u64, value.dtype().size() as u64)
        };
        let sizes = Vec::from_iter(trained.map(size));
        self.trainable_values.set(sizes.iter().map(|(values, _)| values).sum());
        self.trainable_bytes.set(sizes.iter().map(|(values, each)| values * each).sum());
        self.new_models.update(|count| count + 1);
        self.purpose.model(model)
    }

    /// Drops a model that the loop replaces. Graphs that only its weights kept alive go with the
    /// next backward pass.
    pub fn discard(&self, model: impl Sized) {
        self.purpose.recording().inspect(|recording| recording.drop_model());
        drop(model);
    }

    /// Seeded standard normal values.
    pub fn normal<const D: usize>(&self, name: &str, dims: [usize; D]) -> Tensor<D> {
        self.random(name, dims, Distribution::Normal(0.0, 1.0))
    }

    /// Seeded values of any distribution.
    pub fn random<const D: usize>(
        &self,
        name: &str,
        dims: [usize; D],
        distribution: Distribution,
    ) -> Tensor<D> {
        let drawn = Tensor::random(dims, distribution, &self.device);
        mark(|| Mark::Inputs {
            bytes: (dims.iter().product::<usize>() * drawn.dtype().size()) as u64,
        });
        self.purpose.input(name, drawn)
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
        self.purpose.labels(name, drawn)
    }

    /// A result that `verify` compares beside the loss and the gradients.
    pub fn output<const D: usize>(&self, output: &Tensor<D>) {
        self.purpose.verifying().inspect(|verifying| verifying.report_output(output));
    }

    /// The dropout rate to use: none while verifying, since backends draw different masks.
    pub fn dropout(&self, rate: f64) -> f64 {
        if self.purpose.verifying().is_some() { 0.0 } else { rate }
    }

    /// For the model that was adopted last.
    pub fn optimizer(&self, rule: Rule) -> Optimizer {
        let bytes = match rule {
            Rule::AdamW8Bit if self.job.is_lean() => 2 * self.trainable_values.get(),
            _ => rule.moments() as u64 * self.trainable_bytes.get(),
        };
        mark(|| Mark::OptimizerState { bytes });
        if self.job.is_lean() { Optimizer::lean(rule) } else { self.purpose.stock_optimizer(rule) }
    }

    /// Runs a model's forward pass within the current phase.
    pub fn apply<T>(&self, forward: impl FnOnce() -> T) -> T {
        forward()
    }

    pub fn forward(&self, loss: impl FnOnce() -> Tensor<1>) -> Tensor<1> {
        let loss = self.phase(Phase::Forward, loss);
        match self.purpose.recording() {
            Some(recording) => recording.read(&loss),
            None => self.meter.loss(&loss),
        }
        if let Some(verifying) = self.purpose.verifying() {
            verifying.report_loss(&loss);
        }
        loss
    }

    /// A forward pass with no loss. Its output, of any rank, is dropped.
    pub fn infer(&self, output: impl FnOnce() -> Tensor<1>) {
        let output = self.phase(Phase::Forward, output);
        self.purpose.recording().inspect(|recording| recording.read(&output));
        self.confirm(|| vec![output.clone()]);
        self.abandon(output);
    }

    pub fn backward(&self, loss: Tensor<1>, model: &impl Module) -> Gradients {
        self.backward_onto(None, loss, model)
    }

    /// [`Self::backward`] for a loop that calls [`Self::update`] next. `lean`'s optimizer takes in
    /// gradients as they come.
    pub fn backward_for(
        &self,
        optimizer: Option<&mut Optimizer>,
        loss: Tensor<1>,
        model: &impl Module,
    ) -> Gradients {
        let Some(Optimizer::Lean(optimizer)) = optimizer.filter(|_| !self.is_verifying()) else {
            return self.backward(loss, model);
        };
        self.phase(Phase::Backward, || {
            self.purpose.backward(model, || Gradients::Lean(optimizer.backward(loss, model)))
        })
    }

    /// In a prediction, a gradient for every weight without the passes that would find them. A first
    /// step that only builds the optimizer's state needs no more.
    pub fn assumed_gradients(&self, model: &impl Module) -> Option<Gradients> {
        self.purpose
            .recording()
            .map(|recording| Gradients::Stock(recording.assume_gradients(&self.device, model)))
    }

    /// Adds to the gradients of `earlier` micro-batches.
    pub fn backward_onto(
        &self,
        earlier: Option<Gradients>,
        loss: Tensor<1>,
        model: &impl Module,
    ) -> Gradients {
        let pass = || match earlier {
            Some(earlier) => {
                Gradients::Stock(earlier.into_whole(model)).add(gradients_of(loss, model), model)
            }
            _ if self.job.is_lean() => Gradients::Lean(burn_lean::backward(loss, model)),
            _ => Gradients::Stock(gradients_of(loss, model)),
        };
        let gradients = self.phase(Phase::Backward, || self.purpose.backward(model, pass));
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
        if let Some(verifying) = self.purpose.verifying() {
            verifying.report_gradients(&model, &gradients.into_whole(&model));
            return model;
        }
        let model = self.phase(Phase::Optimizer, || match optimizer.into() {
            Some(optimizer) => optimizer.step(model, gradients),
            None => {
                if let Some(recording) = self.purpose.recording() {
                    let (whole, factors) = match gradients {
                        Gradients::Stock(whole) => (whole, Vec::new()),
                        Gradients::Lean(gradients) => gradients.into_parts(),
                    };
                    let whole = optimizer::by_id(&whole, &model);
                    whole.values().chain(&factors).for_each(|tensor| recording.read(tensor));
                }
                model
            }
        });
        self.purpose.recording().inspect(|recording| recording.hold(&model));
        let is_updated =
            |value: &Tensor<1>| !matches!(value.dtype(), burn::tensor::DType::QFloat(_));
        self.confirm(|| {
            weights(&model).into_iter().map(|weight| weight.value).filter(is_updated).collect()
        });
        // A step that trains a population would otherwise hold the replaced weights of all of it.
        if self.new_models.get() > 1 {
            self.new_models.update(|count| count - 1);
            self.release_leftovers();
        }
        model
    }

    /// Takes the place of [`Self::update`] in a step that trains nothing. A recording sees uses and
    /// not drops, so it has to be told that the loop holds the weights beyond their last use.
    pub fn without_update<M: Module>(&self, model: M) -> M {
        self.purpose.recording().inspect(|recording| recording.hold(&model));
        model
    }

    /// Drops a loss that gets no backward pass. Its graph stays.
    pub fn abandon(&self, loss: Tensor<1>) {
        self.phase(Phase::Forward, || drop(self.with_its_graph(loss)));
    }

    /// A tracked tensor that no backward pass will follow.
    pub fn with_its_graph<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        self.purpose
            .recording()
            .inspect(|recording| recording.keep_graph(erase_rank(tensor.clone())));
        tensor
    }

    /// A tensor that the loop holds on to until the end.
    pub fn kept<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        mark(|| Mark::Kept {
            bytes: (tensor.shape().num_elements() * tensor.dtype().size()) as u64,
        });
        self.purpose.recording().inspect(|recording| recording.keep(erase_rank(tensor.clone())));
        tensor
    }

    /// Drops what the run built, in the teardown phase.
    pub fn finish(&self, rule: impl Into<Option<Rule>>, everything: impl Sized) {
        self.purpose.verifying().inspect(|verifying| verifying.report_watched());
        self.phase(Phase::Teardown, || {
            self.purpose.recording().inspect(|recording| recording.reveal());
            drop(everything);
        });
        if let (Some(verifying), Some(rule)) = (self.purpose.verifying(), rule.into()) {
            verifying.report_updates(self.optimizer(rule), &self.device);
        }
    }

    /// A GPU reports a failed allocation only when something that depends on it is read.
    fn confirm(&self, tensors: impl FnOnce() -> Vec<Tensor<1>>) {
        if !self.purpose.has_values() || self.device.clone().inner() == Device::flex() {
            return;
        }
        // Adapters are in f32 whatever the other weights are in.
        let elements = tensors().into_iter().map(first_element);
        let total =
            elements.map(|element| element.cast(burn::tensor::DType::F32)).reduce(Tensor::add);
        if let Some(Err(error)) = total.map(Tensor::try_into_data) {
            self.meter.device_failed(&error);
        }
    }
}
