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

/// Features, their labels, and which samples count.
type Batch = (Tensor<2>, Tensor<2, Int>, Tensor<2, Bool>);

fn scored(linear: &Linear, (x, labels, mask): Batch) -> (Tensor<2>, Tensor<2, Int>) {
    let logits = linear.forward(x).tanh();
    (logits.clone().gather(1, labels).mask_fill(mask, 0.0), logits.argmax(1))
}

#[test]
fn labels_and_masks_are_split_with_the_batch_on_either_kind_of_device() {
    for_each_case(12, |rng, device| {
        let device =
            if rng.bool() { device.clone() } else { device.clone().gradient_checkpointing() };
        let (linear, batch, chunk) =
            (LinearConfig::new(5, 3).init(&device), rng.usize(2..20), rng.usize(1..8));
        let (x, labels) =
            (normal([batch, 5], &device).require_grad(), normal([batch, 3], &device).argmax(1));
        let mask = normal([batch, 1], &device).lower_elem(-0.5);
        let outcome = |(scores, best): (Tensor<2>, Tensor<2, Int>)| {
            let gradients = weighted_sum(scores.clone()).backward();
            [
                scores,
                best.float(),
                x.grad(&gradients).unwrap(),
                linear.weight.grad(&gradients).unwrap(),
            ]
            .map(values)
            .concat()
        };
        let input = || (x.clone(), labels.clone(), mask.clone());
        let expected = outcome(scored(&linear, input()));
        assert_close(
            &outcome(chunked(&linear, input(), chunk, scored).unwrap()),
            &expected,
            "chunked",
        );
        assert_close(
            &outcome(checkpoint(&linear, input(), scored).unwrap()),
            &expected,
            "checkpoint",
        );
        let (_, labels, mask) = input();
        let capturing = move |linear: &Linear, x| scored(linear, (x, labels.clone(), mask.clone()));
        assert_close(
            &outcome(checkpoint(&linear, x.clone(), capturing).unwrap()),
            &expected,
            "captured",
        );

        let uneven =
            chunked(&linear, (x.clone(), normal([batch + 1], &device)), chunk, |_, (x, _)| x);
        assert_eq!(uneven.unwrap_err(), Error::BatchSizes(vec![batch, batch + 1]));
    });
}

#[test]
fn a_batch_norm_is_recomputed_on_a_checkpointing_device() {
    for_each_case(1, |_, device| {
        let device = device.clone().gradient_checkpointing();
        let (linear, x) = (LinearConfig::new(4, 4).init(&device), normal([9, 4], &device));
        let gradient = |forward: &dyn Fn(&Block) -> Tensor<2>| {
            let module = (linear.clone(), BatchNormConfig::new(4).init(&device));
            values(linear.weight.grad(&weighted_sum(forward(&module)).backward()).unwrap())
        };
        let fused = |(linear, norm): &Block, x| {
            burn_lean::Fused::new().norm(norm).forward(linear.forward(x).tanh())
        };
        let expected = gradient(&|module| block(module, x.clone()));
        assert_close(
            &gradient(&|module| checkpoint(module, x.clone(), block).unwrap()),
            &expected,
            "stock",
        );
        assert_close(
            &gradient(&|module| checkpoint(module, x.clone(), fused).unwrap()),
            &expected,
            "fused",
        );
    });
}
