//! How `verify` gives every run the same weights and inputs, and collects what each computes.

use crate::optimizer::{self, Gradients, Optimizer};
use crate::weights::{self, weights};
use burn::module::{Module, Param};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Distribution, Tensor, TensorData};

/// Named tensors, flat and in `f32`.
pub trait Exchange {
    /// A weight or an input. The first run to ask for it supplies it, through `first`.
    fn given(&self, name: &str, dims: &[usize], first: &dyn Fn() -> Vec<f32>) -> Vec<f32>;

    fn found(&self, name: &str, dims: &[usize], values: &[f32]);
}

fn values(tensor: Tensor<1>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap_or_else(|error| panic!("{error}"))
}

impl dyn Exchange + '_ {
    /// The shared values of `name`, or those of the flat tensor `own` if there are none yet.
    pub(crate) fn share(&self, name: &str, dims: &[usize], own: Tensor<1>) -> Tensor<1> {
        let shared = self.given(name, dims, &|| values(own.clone()));
        Tensor::from_data(TensorData::new(shared, own.dims()), (&own.device(), own.dtype()))
    }

    pub(crate) fn share_weights<M: Module>(&self, prefix: &str, model: M) -> M {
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

    pub(crate) fn report_loss(&self, prefix: &str, loss: &Tensor<1>) {
        self.found(&format!("loss.{prefix}value"), &[1], &values(loss.clone()));
    }

    pub(crate) fn report_gradients(
        &self,
        prefix: &str,
        model: &impl Module,
        gradients: &GradientsParams,
    ) {
        let mut gradients = optimizer::by_id(gradients, model);
        // `valid` brings the running statistics up to date.
        for weight in weights(&model.valid()) {
            let (kind, tensor) = match gradients.remove(&weight.id) {
                Some(gradient) => ("gradient", gradient),
                None if weight.is_running_statistic => ("statistic", weight.value),
                None => continue,
            };
            self.found(&format!("{kind}.{prefix}{}", weight.path), &weight.dims, &values(tensor));
        }
    }

    /// Three steps on given gradients, whose sizes range over ten decades so that epsilon matters.
    pub(crate) fn report_updates(&self, mut optimizer: Optimizer, device: &Device) {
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
        self.found("update.optimizer", &[LEN], &values(weight.val().inner() - start.inner()));
    }
}
