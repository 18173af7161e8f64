//! The cross entropy with the settings that Burn's has.

use crate::common::*;
use burn::nn::LinearConfig;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn_lean::{CrossEntropy, Projection};

#[test]
fn every_setting_of_burns_loss_carries_over_alone_and_with_the_head() {
    for_each_case(320, |rng, device| {
        let is_large = rng.u8(..10) == 0;
        let [rows, width, classes] =
            if is_large { [900, 20, 3000] } else { [40, 20, 30] }.map(|most| rng.usize(3..most));
        let config = CrossEntropyLossConfig::new()
            .with_pad_tokens(rng.bool().then(|| vec![0, 2][..rng.usize(1..3)].to_vec()))
            .with_smoothing(rng.bool().then(|| rng.f32()))
            .with_weights(rng.bool().then(|| (0..classes).map(|_| 0.1 + rng.f32()).collect()));
        let (burns, head) =
            (config.init(device), perturbed(LinearConfig::new(width, classes).init(device)));
        // The first row always counts, and about a third of the others are the first pad token.
        let targets =
            labels([rows], classes, device).mask_fill(normal([rows], device).greater_elem(0.4), 0);
        let (targets, x) = (targets.slice_fill(0..1, 1), leaf([rows, width], device));
        let (lean, scale) = (CrossEntropy::from(&burns), rows as f64);
        let stock = || burns.forward(head.forward(x.clone()), targets.clone()) * scale;
        assert_same_module(
            &head,
            [flat(&x)],
            || lean.forward(head.forward(x.clone()), targets.clone()) * scale,
            stock,
        );
        assert_same_module(
            &head,
            [flat(&x)],
            || lean.forward_with_head(&head, x.clone(), targets.clone()) * scale,
            stock,
        );
    });
}

#[test]
fn a_loss_of_probabilities_stays_one() {
    for_each_case(8, |rng, device| {
        let config = CrossEntropyLossConfig::new()
            .with_logits(false)
            .with_smoothing(rng.bool().then_some(0.2));
        let (burns, x, targets) =
            (config.init(device), leaf([6, 5], device), labels([6], 5, device));
        assert_same(
            &[flat(&x)],
            || CrossEntropy::from(&burns).forward(softmax(x.clone(), 1), targets.clone()),
            || burns.forward(softmax(x.clone(), 1), targets.clone()),
        );
    });
}

#[test]
fn the_label_minus_100_is_ignored_by_default() {
    for_each_case(1, |_, device| {
        let (head, x) = (LinearConfig::new(4, 5).init(device), leaf([4, 4], device));
        let ints = |values: &[i32]| Tensor::<1, Int>::from_ints(values, device);
        let stock = || {
            let counted = head.forward(x.clone().select(0, ints(&[0, 3])));
            CrossEntropyLossConfig::new().init(device).forward(counted, ints(&[4, 0]))
        };
        let targets = || ints(&[4, -100, -100, 0]);
        assert_same_module(
            &head,
            [flat(&x)],
            || burn_lean::cross_entropy(head.forward(x.clone()), targets()),
            stock,
        );
        assert_same_module(
            &head,
            [flat(&x)],
            || Projection::new(&head).cross_entropy(x.clone(), targets()),
            stock,
        );

        let loss = Projection::new(&head).cross_entropy(x.clone(), ints(&[-100; 4]));
        assert!(values(loss.clone())[0].is_nan());
        assert_eq!(flat(&x)(&loss.backward()), [0.0; 16]);
    });
}
