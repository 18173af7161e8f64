use super::for_each_gpu_case;
use crate::common::{param, values};
use burn::nn::{Embedding, Linear};
use burn::prelude::*;
use burn_lean::Optimizer;

#[test]
fn optimizers_on_small_large_and_sparse_weights() {
    for_each_gpu_case(12, |case| {
        let rule = case.rng.usize(..3);
        let width = case.size(40);
        // The first is updated alone and early, the others together, and the table a block at a time.
        let mut sizes = vec![20_000 / width + case.size(9)];
        sizes.extend((0..case.rng.usize(..6)).map(|_| case.size(30)));
        let layers = Vec::from_iter(
            sizes.iter().map(|size| (case.pair([width, *size], 0.0), case.pair([*size], 0.0))),
        );
        let rows = if case.rng.u8(..3) == 0 { (3 << 19) / width } else { 50 };
        let (table, tokens) = (case.pair([rows, width], 0.0), [1, 7, 1, rows as i32 - 1]);
        // No gradient is near 0, where rounding would decide the sign of Adam's step.
        let (x, factors) = (case.pair([1, width], 2.0), case.pair([1, 4, width], 2.0));
        let before = values(layers[0].0[0].clone());

        let [found, expected] = [0, 1].map(|side| {
            let leaf = |own: &Tensor<2>| param(&(own.clone() * 1.0).detach().require_grad());
            let layer = |(weight, bias): &([Tensor<2>; 2], [Tensor<1>; 2])| Linear {
                weight: param(&weight[side].clone().require_grad()),
                bias: Some(param(&bias[side].clone().require_grad())),
            };
            let mut model = (
                Vec::from_iter(layers.iter().map(layer)),
                Embedding { weight: leaf(&table[side]) },
            );
            let mut optimizer =
                [Optimizer::sgd(0.0), Optimizer::sgd(0.75), Optimizer::adamw(0.125)]
                    .into_iter()
                    .nth(rule)
                    .unwrap();
            for step in 1..=3 {
                let looked_up =
                    burn_lean::embedding(&model.1, Tensor::from_ints([tokens], &x[side].device()));
                let outputs =
                    model.0.iter().map(|layer| burn_lean::linear(layer, x[side].clone()).sum());
                let loss =
                    outputs.fold((looked_up * factors[side].clone()).sum(), Tensor::add) / step;
                let gradients = optimizer.backward(loss, &model);
                model = optimizer.step(0.5, model, gradients);
            }
            model
        });
        for (found, expected) in found.0.iter().zip(&expected.0) {
            case.assert_close(found.weight.val(), expected.weight.val(), "a weight");
            case.assert_close(
                found.bias.as_ref().unwrap().val(),
                expected.bias.as_ref().unwrap().val(),
                "a bias",
            );
        }
        let [found, expected] = [found.1, expected.1].map(|table| table.weight.val());
        for rows in [0..rows, 1..2, rows - 1..rows] {
            case.assert_close(
                found.clone().slice_dim(0, rows.clone()),
                expected.clone().slice_dim(0, rows),
                "the table",
            );
        }
        assert_eq!(values(layers[0].0[0].clone()), before, "a shared weight was overwritten");
    });
}
