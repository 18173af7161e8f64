//! `checkpoint` and `chunked` against the plain forward pass.

use crate::common::*;
use burn::module::Module;
use burn::nn::{BatchNorm, BatchNormConfig, DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_lean::{Error, checkpoint, chunked};

type Block = (Linear, BatchNorm);

fn block((linear, norm): &Block, x: Tensor<2>) -> Tensor<2> {
    norm.forward(linear.forward(x).tanh())
}

/// The output, the gradients of the input and the weights, and the running statistics.
fn outcome(
    linear: &Linear,
    x: &Tensor<2>,
    forward: impl Fn(&Block, Tensor<2>) -> Tensor<2>,
) -> Vec<f32> {
    let module = (linear.valid().train(), BatchNormConfig::new(x.dims()[1]).init(&x.device()));
    let x = x.clone().detach().require_grad();
    let y = forward(&module, x.clone());
    let gradients = weighted_sum(y.clone()).backward();
    let norm = module.1.valid();
    let of_gamma = module.1.gamma.grad(&gradients).map_or(Vec::new(), values);
    let matrices = [y, x.grad(&gradients).unwrap(), module.0.weight.grad(&gradients).unwrap()];
    let vectors = [norm.running_mean.value(), norm.running_var.value()];
    [matrices.map(values).concat(), vectors.map(values).concat(), of_gamma].concat()
}

#[test]
fn checkpoints_nest_share_weights_and_update_statistics_once() {
    for_each_case(20, |rng, device| {
        let width = rng.usize(2..9);
        let (linear, x) = (
            LinearConfig::new(width, width).init(device),
            normal([rng.usize(8..30), width], device),
        );
        let expected = outcome(&linear, &x, |m, x| block(m, block(m, block(m, x.clone())) * x));
        let found = outcome(&linear, &x, |m, x| {
            let [a, b, _unused] = checkpoint(m, x, |m, x: Tensor<2>| {
                [block(m, checkpoint(m, x.clone(), block).unwrap()), x.clone(), x.exp()]
            })
            .unwrap();
            block(m, a * b)
        });
        assert_close(&found, &expected, "checkpoint");
    });
}

#[test]
fn chunks_of_any_size_give_the_whole_batch_gradients() {
    for_each_case(40, |rng, device| {
        let (batch, chunk) = (rng.usize(8..40), rng.usize(1..50));
        let (linear, x) = (LinearConfig::new(5, 5).init(device), normal([batch, 5], device));
        let part = |linear: &Linear, x: Tensor<2>| linear.forward(linear.forward(x).tanh());
        let expected = outcome(&linear, &x, |m, x| block(m, part(&m.0, x * 2.0)));
        let found =
            outcome(&linear, &x, |m, x| block(m, chunked(&m.0, x * 2.0, chunk, part).unwrap()));
        assert_close(&found, &expected, "chunked");
    });
}

#[test]
fn dropout_draws_the_same_mask_again_and_a_new_one_next_time() {
    for_each_case(3, |_, device| {
        let dropout = DropoutConfig::new(0.5).init();
        let mut masks = Vec::new();
        for _ in 0..2 {
            let x = Tensor::<2>::ones([40, 25], device).require_grad();
            let y = checkpoint(&dropout, x.clone(), |dropout, x| {
                let x = checkpoint(dropout, dropout.forward(x), |d, x| d.forward(x)).unwrap();
                chunked(dropout, x, 7, |d, x: Tensor<2>| d.forward(x)).unwrap()
            })
            .unwrap();
            let mask = values(y.clone());
            // The output of ones is the mask, and so is the gradient of its sum.
            assert_eq!(values(x.grad(&y.sum().backward()).unwrap()), mask);
            let kept = mask.iter().filter(|value| **value != 0.0).count();
            assert!(
                (70..190).contains(&kept),
                "three independent masks keep an eighth, not {kept}"
            );
            masks.push(mask);
        }
        assert_ne!(masks[0], masks[1]);
    });
}

#[test]
fn a_later_seed_is_followed() {
    for_each_case(1, |_, device| {
        let mask = |seed| {
            device.seed(seed);
            let (dropout, x) = (DropoutConfig::new(0.5).init(), Tensor::<1>::ones([200], device));
            values(checkpoint(&dropout, x, |dropout, x| dropout.forward(x)).unwrap())
        };
        let [first, other, again] = [1, 2, 1].map(mask);
        assert!(first == again && first != other);
    });
}

#[test]
fn what_cannot_be_exact_is_refused() {
    for_each_case(1, |_, device| {
        let module = (LinearConfig::new(3, 3).init(device), BatchNormConfig::new(3).init(device));
        let x = normal([8, 3], device);
        let refusal = chunked(&module, x.clone(), 2, block).unwrap_err();
        assert_eq!(refusal, Error::MixesSamples("1".into()));
        assert!(chunked(&module.valid().train().freeze(), x.clone(), 2, block).is_ok());
        assert_eq!(
            chunked(&module.0, x.clone(), 0, Linear::forward).unwrap_err(),
            Error::ChunkShape
        );
        assert_eq!(
            chunked(&module.0, x.clone(), 2, |_, x| x.sum()).unwrap_err(),
            Error::ChunkShape
        );
        let captured = module.0.clone();
        let refusal =
            checkpoint(&module.1, x, move |_, x: Tensor<2>| captured.forward(x)).unwrap_err();
        assert_eq!(refusal, Error::CapturedTensor);
    });
}
