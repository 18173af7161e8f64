//! Gives a run the shared weights and inputs, and reports what it computes.

use crate::exchange::Exchange;
use crate::optimizer::{self, Gradients, Optimizer};
use crate::watch::Watch;
use crate::weights::{self, weights};
use burn::module::{Module, Param};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Distribution, Tensor, TensorData};
use std::cell::RefCell;

fn values(tensor: Tensor<1>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap_or_else(|error| panic!("{error}"))
}

/// A session's side of the exchange.
pub(crate) struct Verifying<'a> {
    exchange: &'a dyn Exchange,
    /// Tells apart the tensors of several models or steps.
    pub prefix: RefCell<String>,
    pub watch: Option<Watch>,
}

impl<'a> Verifying<'a> {
    pub fn new(exchange: &'a dyn Exchange) -> Self {
        let watch = Some(exchange.watched()).filter(|layers| !layers.is_empty()).map(Watch::new);
        Self { exchange, prefix: RefCell::default(), watch }
    }

    pub fn report_watched(&self) {
        self.watch.iter().for_each(|watch| watch.report(self.exchange));
    }

    pub fn share_input<const D: usize>(&self, kind: &str, name: &str, own: Tensor<D>) -> Tensor<D> {
        let (name, dims) = (format!("{kind}.{}{name}", self.prefix.borrow()), own.dims());
        self.share(&name, &dims, own.reshape([-1])).reshape(dims)
    }

    /// The shared values of `name`, or those of the flat tensor `own` if there are none yet.
    fn share(&self, name: &str, dims: &[usize], own: Tensor<1>) -> Tensor<1> {
        let shared = self.exchange.given(name, dims, &|| values(own.clone()));
        Tensor::from_data(TensorData::new(shared, own.dims()), (&own.device(), own.dtype()))
    }

    pub fn share_weights<M: Module>(&self, model: M) -> M {
        let prefix = self.prefix.borrow();
        let names: Vec<_> =
            weights(&model).into_iter().map(|weight| (weight.path, weight.dims)).collect();
        let mut names = names.into_iter();
        weights::replace(model, |mut own| {
            let (path, dims) = names.next().unwrap_or_default();
            // A scale of exactly 1 or a shift of exactly 0 would hide a gradient that ignores it.
            if dims.len() == 1 && !path.ends_with("bias") {
                own = own.random_like(Distribution::Uniform(-0.2, 0.2)) + own;
            }
            self.share(&format!("weight.{prefix}{path}"), &dims, own)
        })
    }

    pub fn report_loss(&self, loss: &Tensor<1>) {
        let prefix = self.prefix.borrow();
        self.exchange.found(&format!("loss.{prefix}value"), &[1], &values(loss.clone()));
    }

    pub fn report_output<const D: usize>(&self, output: &Tensor<D>) {
        let name = format!("output.{}value", self.prefix.borrow());
        self.exchange.found(&name, &output.dims(), &values(output.clone().reshape([-1])));
    }

    pub fn report_gradients(&self, model: &impl Module, gradients: &GradientsParams) {
        let prefix = self.prefix.borrow();
        let mut gradients = optimizer::by_id(gradients, model);
        // `valid` brings the running statistics up to date.
        for weight in weights(&model.valid()) {
            let (kind, tensor) = match gradients.remove(&weight.id) {
                Some(gradient) => ("gradient", gradient),
                None if weight.is_running_statistic => ("statistic", weight.value),
                None => continue,
            };
            self.exchange.found(
                &format!("{kind}.{prefix}{}", weight.path),
                &weight.dims,
                &values(tensor),
            );
        }
    }

    /// Three steps on given gradients, whose sizes range over ten decades so that epsilon matters.
    pub fn report_updates(&self, mut optimizer: Optimizer, device: &Device) {
        const LEN: usize = 4099;
        let random = |distribution| Tensor::<1>::random([LEN], distribution, device);
        let start = self.share("optimizer.weight", &[LEN], random(Distribution::Normal(0.0, 0.05)));
        let sizes = (random(Distribution::Uniform(-9.0, 1.0)) * 10f64.ln()).exp();
        let mut weight = Param::from_tensor(start.clone());
        for step in 1..=3 {
            let own = random(Distribution::Normal(0.0, 1.0)) * sizes.clone();
            let mut gradients = GradientsParams::new();
            gradients.register(
                weight.id,
                self.share(&format!("optimizer.gradient{step}"), &[LEN], own).inner(),
            );
            weight = optimizer.step(weight, Gradients::Stock(gradients));
        }
        self.exchange.found(
            "update.optimizer",
            &[LEN],
            &values(weight.val().inner() - start.inner()),
        );
    }
}
