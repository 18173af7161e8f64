use super::{ACTIVATIONS, SmallWorkspace, for_each_gpu_case};
use crate::common::{param, values};
use burn::nn::{Embedding, LayerNormConfig, Linear, RmsNorm};
use burn::prelude::*;
use burn::tensor::{DType, FloatDType};
use burn_lean::{Attention, Norm, Projection};

#[test]
fn activations_and_gates() {
    for_each_gpu_case(4, |case| {
        for activation in ACTIVATIONS {
            let dims = [case.size(3), case.size(12), case.size(9)];
            // Powers of two are exact, and these reach both ends of each function.
            case.check(&[dims], &[], |mut x, _| activation.forward(x.remove(0) * 4.0));
            case.check(&[dims; 2], &[], |mut x, _| activation.gate(x.remove(0), x.remove(0)));
        }
    });
}

#[test]
fn layer_and_rms_norms() {
    for_each_gpu_case(24, |case| {
        let most = [12, 70, 2500][case.rng.usize(..3)];
        let dims @ [.., width] = [case.size(4), case.size(11), 3 + case.size(most)];
        let count = case.rng.usize(..3);
        let is_rms = count == 1 && case.rng.bool();
        case.check(&[dims], &vec![width; count], |mut x, weights| {
            let mut layer = LayerNormConfig::new(width).init(&x[0].device());
            let norm = match &weights[..] {
                [] => Norm::plain_layer(1e-3),
                [gamma] if is_rms => Norm::rms(&RmsNorm { gamma: param(gamma), epsilon: 1e-3 }),
                [gamma, beta @ ..] => {
                    (layer.gamma, layer.beta) = (param(gamma), beta.first().map(param));
                    Norm::layer(&layer, 1e-3)
                }
            };
            norm.forward(x.remove(0))
        });
    });
}

#[test]
fn rotary_positions() {
    for_each_gpu_case(8, |case| {
        let heads = case.size(3);
        let dims = [case.size(3), case.size(40), heads * 2 * case.size(12)];
        case.check(&[dims], &[], |mut x, _| burn_lean::rotary(x.remove(0), heads, 1e4));
    });
}

#[test]
fn cross_entropies() {
    for_each_gpu_case(8, |case| {
        let _in_rounds = case.rng.bool().then(SmallWorkspace::begin);
        let most = [9, 3000][case.rng.usize(..2)];
        let [rows, classes, width] = [case.size(20), 1 + case.size(most), case.size(8)];
        let labels = Vec::from_iter((0..rows).map(|_| case.rng.i32(0..classes as i32)));
        let labels = |like: &Tensor<2>| Tensor::from_ints(&labels[..], &like.device());
        // The factor lifts the gradient above what counts as zero.
        case.check(&[[rows, classes]], &[], |x, _| {
            burn_lean::cross_entropy(x[0].clone() * 4.0, labels(&x[0])) * 64.0
        });
        case.check(&[[rows, width], [width, classes]], &[classes], |x, bias| {
            let layer = Linear { weight: param(&x[1]), bias: Some(param(&bias[0])) };
            Projection::new(&layer).cross_entropy(x[0].clone() * 0.25, labels(&x[0])) * 64.0
        });
    });
}

#[test]
fn element_wise_losses() {
    for_each_gpu_case(4, |case| {
        let dims = [case.size(3), case.size(12), case.size(900)];
        let len = dims.iter().product::<usize>();
        let (targets, scale) = (case.pair(dims, 0.0), len.min(1000) as f32);
        let target = case.laid_out(targets[0].clone());
        case.check(&[dims], &[], |mut x, _| {
            let target = if x[0].dtype() == target.dtype() { &target } else { &targets[1] };
            burn_lean::mse(x.remove(0), target.clone()) * scale
        });
        let labels = Vec::from_iter((0..len).map(|_| case.rng.i32(0..2)));
        case.check(&[[len]], &[], |mut x, _| {
            let labels = Tensor::<1, Int>::from_ints(&labels[..], &x[0].device());
            let logits = x.remove(0) * 8.0;
            // Burn's own loss takes only the device's default type.
            let loss = match logits.dtype() {
                DType::F64 => {
                    (logits.clone().exp().log1p() - logits * labels.cast(FloatDType::F64)).mean()
                }
                _ => burn_lean::binary_cross_entropy(logits, labels),
            };
            loss * scale
        });
    });
}

#[test]
fn a_label_that_is_no_class_gives_no_plausible_loss() {
    for_each_gpu_case(2, |case| {
        for label in [-100, -1, 5] {
            let labels = Tensor::from_ints([0, label], &case.device);
            let [logits, _] = case.pair([2, 5], 0.0);
            let first = logits.clone().narrow(1, 0, 1).reshape([2]);
            assert!(values(burn_lean::binary_cross_entropy(first, labels.clone()))[0].is_nan());
            let is_ignored = label == -100;
            assert_eq!(values(burn_lean::cross_entropy(logits, labels))[0].is_nan(), !is_ignored);
        }
    });
}

#[test]
fn embedding_gradients() {
    for_each_gpu_case(8, |case| {
        let [count, width, len] = [case.size(300), case.size(40), case.size(600)];
        let tokens = Vec::from_iter((0..len).map(|_| case.rng.i32(0..count as i32)));
        case.check(&[[count, width]], &[], |table, _| {
            let tokens = Tensor::<1, Int>::from_ints(&tokens[..], &table[0].device()).unsqueeze();
            burn_lean::embedding(&Embedding { weight: param(&table[0]) }, tokens)
        });
    });
}

#[test]
fn attention() {
    for_each_gpu_case(16, |case| {
        let (shared, group) = (case.rng.usize(1..3), case.rng.usize(1..4));
        let in_blocks = case.rng.bool().then(SmallWorkspace::begin);
        let (batch, heads) = (case.size(3), shared * group);
        let queries = case.size(40) + if in_blocks.is_some() { 32 } else { 0 };
        let (is_causal, is_joined) = (case.rng.bool(), case.rng.bool());
        let keys = if is_causal { queries } else { case.size(70) };
        let window = (is_causal && case.rng.bool()).then(|| case.rng.usize(1..=queries));
        let [width, of_values] = [case.size(10), case.size(10)];
        let mut broadcast =
            || [batch, heads, queries, keys].map(|len| if case.rng.bool() { len } else { 1 });
        let [mask_dims, bias_dims] = [broadcast(), broadcast()];
        let hidden = case.rng.bool().then(|| {
            Vec::from_iter((0..mask_dims.iter().product()).map(|_: usize| case.rng.u8(..4) == 0))
        });
        let mut inputs = vec![
            [batch, heads, queries, width],
            [batch, shared, keys, width],
            [batch, shared, keys, of_values],
        ];
        // In half precision, a bias that is the same for all keys has a gradient of nothing but rounding.
        inputs.extend((case.rng.bool() && bias_dims[3] > 1).then_some(bias_dims));
        println!(
            "  causal {is_causal}, joined {is_joined}, window {window:?}, mask {:?}",
            hidden.as_ref().map(|_| mask_dims)
        );
        case.check(&inputs, &[], |mut x, _| {
            let mut attention =
                if is_causal { Attention::new().causal() } else { Attention::new() };
            attention = window.into_iter().fold(attention, Attention::window);
            attention = x.split_off(3).into_iter().fold(attention, Attention::bias);
            if let Some(hidden) = &hidden {
                attention = attention.mask(Tensor::from_data(
                    TensorData::new(hidden.clone(), mask_dims),
                    &x[0].device(),
                ));
            }
            let [q, k, v] = x.try_into().unwrap();
            if !is_joined {
                return attention.forward(q, k, v);
            }
            let [q, k, v] = [q, k, v].map(|own: Tensor<4>| own.swap_dims(1, 2).flatten::<3>(2, 3));
            attention.forward_joined(heads, q, k, v).unsqueeze()
        });
    });
}
