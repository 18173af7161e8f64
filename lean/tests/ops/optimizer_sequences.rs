//! Every way to call the optimizer gives the right update or panics, at any size and in any step.

use crate::common::*;
use burn::module::{Module, Param};
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn_lean::Optimizer;

fn loss(model: &Linear) -> Tensor<1> {
    let x = Tensor::<2>::ones([2, model.weight.dims()[0]], &model.weight.device());
    weighted_sum(burn_lean::linear(model, x).tanh())
}

fn trained(mut model: Linear, optimizer: &mut Optimizer, steps: usize) -> Linear {
    for _ in 0..steps {
        let gradients = optimizer.backward(loss(&model), &model);
        model = optimizer.step(1e-3, model, gradients);
    }
    model
}

/// The same weights under new ids, as a model has them when it is loaded from safetensors.
fn with_new_ids(model: &Linear) -> Linear {
    let device = model.weight.device();
    let bias = model.bias.as_ref().map(|bias| Param::from_data(bias.to_data(), &device));
    Linear { weight: Param::from_data(model.weight.to_data(), &device), bias }
}

#[test]
fn anything_but_a_step_after_its_backward_pass_panics() {
    let (_guard, device) = (devices().0, cpu().autodiff());
    for (width, steps) in [(2, 0), (2, 2), (128, 0), (128, 2)] {
        let begun = || {
            let mut optimizer = Optimizer::adam();
            let model = LinearConfig::new(width, width).init(&device);
            let model = trained(model, &mut optimizer, steps);
            (optimizer.backward(loss(&model), &model), optimizer, model)
        };
        let (gradients, _, model) = begun();
        assert_refused("To inspect, clip", || gradients.to_params(&model));
        let (_, mut optimizer, model) = begun();
        assert_refused("never went to", || optimizer.backward(loss(&model), &model));
        let (_, mut optimizer, model) = begun();
        let other_gradients = burn_lean::backward(loss(&model), &model);
        assert_refused("never went to", || optimizer.step(1e-3, model, other_gradients));
        let (gradients, _, model) = begun();
        assert_refused("another optimizer", || Optimizer::adam().step(1e-3, model, gradients));
        let (gradients, mut optimizer, model) = begun();
        assert_refused("needs the module", || optimizer.step(1e-3, model.bias, gradients));
        let folder = tempfile::tempdir().unwrap();
        assert!(begun().1.save(folder.path().join("state.bpk")).is_err());
    }
}

#[test]
fn a_saved_state_finds_weights_whose_ids_have_changed() {
    let (_guard, folder) = (devices().0, tempfile::tempdir().unwrap());
    let path = folder.path().join("state.bpk");
    for width in [2, 128] {
        let mut optimizer = Optimizer::adam();
        let model =
            trained(LinearConfig::new(width, width).init(&cpu().autodiff()), &mut optimizer, 3);
        optimizer.save(&path).unwrap();
        let load = || Optimizer::adam().load(&path).unwrap();
        let change = |model: Linear, optimizer: &mut Optimizer| {
            let before = model.weight.val().inner();
            values((trained(model, optimizer, 2).weight.val().inner() - before) * 1e3)
        };
        let resumed = change(with_new_ids(&model), &mut load());
        let restarted = change(with_new_ids(&model), &mut Optimizer::adam());
        let stranger = vec![with_new_ids(&model)];
        let gradients = burn_lean::backward(loss(&stranger[0]), &stranger);
        assert_refused("none of this module's weights", || load().step(1e-3, stranger, gradients));
        let expected = change(model.valid().train(), &mut optimizer);
        assert_within(1e-4, &resumed, &expected, "the resumed update");
        assert_ne!(restarted, expected);
    }
}
