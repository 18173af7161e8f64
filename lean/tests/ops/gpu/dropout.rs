use super::{SmallWorkspace, for_each_gpu_case};
use crate::common::values;
use burn::nn::DropoutConfig;
use burn::prelude::*;
use burn_lean::{Attention, Recompute, dropout};

#[test]
fn both_passes_have_one_mask_whatever_their_layouts() {
    for_each_gpu_case(12, |case| {
        let dims = [2, case.size(12), 20 + case.size(9), 100];
        let rate = [0.25, 0.5, 0.875][case.rng.usize(..3)];
        let (layer, x) = (
            DropoutConfig::new(rate).init(),
            Tensor::<4>::ones(dims, (&case.device, case.dtype)).require_grad(),
        );
        let y = dropout(&layer, case.laid_out(x.clone()));
        let mask = values(y.clone());
        let gradients = (y * case.laid_out(x.ones_like())).sum().backward();
        assert_eq!(values(x.grad(&gradients).unwrap()), mask);

        let scale = (1.0 / (1.0 - rate)) as f32;
        assert!(mask.iter().all(|value| *value == 0.0 || (value / scale - 1.0).abs() < 4e-3));
        // Within five deviations: the share that is dropped, and the shares that a neighbour and the next call drop too.
        let next = values(dropout(&layer, x));
        for (other, chance) in
            [(&mask[..], rate), (&mask[1..], rate * rate), (&next[..], rate * rate)]
        {
            let both = mask
                .iter()
                .zip(other)
                .filter(|(own, other)| **own == 0.0 && **other == 0.0)
                .count();
            let len = other.len() as f64;
            assert!(
                (both as f64 / len - chance).abs()
                    < 5.0 * (2.0 * chance * (1.0 - chance) / len).sqrt()
            );
        }
    });
}

#[test]
fn a_segment_repeats_its_masks_with_no_reseeding() {
    for_each_gpu_case(2, |case| {
        let (layer, recompute) =
            (DropoutConfig::new(0.5).init(), Recompute::new().only_lean_dropout());
        let mask = || {
            let x = Tensor::<2>::ones([10, 300], (&case.device, case.dtype)).require_grad();
            let y = recompute.checkpoint(&layer, x.clone(), move |layer, x| {
                let inner = move |layer: &_, x| {
                    recompute.checkpoint(layer, dropout(layer, x), dropout).unwrap()
                };
                dropout(layer, recompute.chunked(layer, dropout(layer, x), 4, inner).unwrap())
            });
            let y = y.unwrap();
            let mask = values(y.clone());
            assert_eq!(values(x.grad(&y.sum().backward()).unwrap()), mask);
            mask
        };
        case.device.seed(3);
        let (first, second) = (mask(), mask());
        case.device.seed(3);
        assert!(first != second && first == mask() && first.contains(&16.0));
    });
}

/// With the identity as values, the output is the weights after dropout, which shows the mask.
#[test]
fn attention_has_the_gradient_of_its_own_mask() {
    for_each_gpu_case(3, |case| {
        let (_in_blocks, tokens) = (SmallWorkspace::begin(), 30 + case.size(40));
        let [q, k] =
            [4, 2].map(|heads| case.pair([1, heads, tokens, 8], 0.0).map(Tensor::require_grad));
        let identity = Tensor::<2>::eye(tokens, &case.device)
            .cast(case.dtype)
            .unsqueeze::<4>()
            .repeat_dim(1, 2);
        let found = Attention::new().causal().dropout(0.25).forward(
            q[0].clone(),
            k[0].clone(),
            identity.clone(),
        );
        let on_cpu = |own: Tensor<4>| {
            Tensor::<4>::from_data(
                own.into_data().convert_dtype(q[1].dtype()),
                (&q[1].device(), q[1].dtype()),
            )
        };
        let weights =
            Attention::new().causal().forward(q[1].clone(), k[1].clone(), on_cpu(identity));
        let is_dropped = on_cpu(found.clone()).equal_elem(0.0);
        let share =
            values(is_dropped.clone().float()).iter().sum::<f32>() / (4 * tokens * tokens) as f32;
        assert!((share - 0.625).abs() < 0.05, "{share} of the weights are hidden or dropped");
        let expected = weights.mask_fill(is_dropped, 0.0) / 0.75;
        case.assert_close(found.clone(), expected.clone(), "the weights");
        let [own, exact] = case.pair(found.dims(), 0.0);
        let [of_found, of_expected] = [found * own, expected * exact].map(|y| y.sum().backward());
        for [own, exact] in [q, k] {
            case.assert_close(
                own.grad(&of_found).unwrap(),
                exact.grad(&of_expected).unwrap(),
                "a gradient",
            );
        }
    });
}
