use crate::common::*;
use burn::prelude::*;
use burn::tensor::{module::attention, ops::AttentionModuleOptions};
use burn_lean::Attention;

fn joined(x: &Tensor<4>) -> Tensor<3> {
    x.clone().swap_dims(1, 2).flatten(2, 3)
}

#[test]
fn it_is_burns_with_any_mask_bias_and_grouping() {
    for_each_case(160, |rng, device| {
        let [batch, shared, group, width, of_values] =
            [1..3, 1..4, 1..3, 1..80, 1..80].map(|range| rng.usize(range));
        let (is_causal, queries) = (rng.bool(), rng.usize(1..130));
        let scores @ [_, heads, _, keys] =
            [batch, shared * group, queries, if is_causal { queries } else { rng.usize(1..150) }];
        let (q, k, v) = (
            leaf([batch, heads, queries, width], device),
            leaf([batch, shared, keys, width], device),
            leaf([batch, shared, keys, of_values], device),
        );
        let mut term = || {
            rng.bool().then(|| normal(scores.map(|size| if rng.bool() { size } else { 1 }), device))
        };
        let (mask, bias) = (term().map(|drawn| drawn.greater_elem(0.5)), term());
        // Burn gives a bias NaNs where a whole row is hidden.
        let bias = bias.map(|bias| bias.set_require_grad(mask.is_none()));
        let options = AttentionModuleOptions {
            is_causal,
            scale: rng.bool().then_some(0.2),
            ..Default::default()
        };

        let mut own = if is_causal { Attention::new().causal() } else { Attention::new() };
        own = options.scale.into_iter().fold(own, Attention::scale);
        own = mask.iter().cloned().fold(own, Attention::mask);
        own = bias.iter().cloned().fold(own, Attention::bias);
        let stock = || {
            let [k, v] = [&k, &v]
                .map(|x| x.clone().unsqueeze_dim::<5>(2).repeat_dim(2, group).flatten::<4>(1, 2));
            attention(
                q.clone(),
                k,
                v,
                mask.clone().map(|mask| mask.expand(scores)),
                bias.clone().map(|bias| bias.expand(scores)),
                options,
            )
        };
        let leaves = Vec::from_iter(
            [&q, &k, &v]
                .into_iter()
                .chain(bias.iter().filter(|bias| bias.is_require_grad()))
                .map(flat),
        );
        if rng.bool() {
            assert_same(&leaves, || own.forward(q.clone(), k.clone(), v.clone()), stock);
        } else {
            assert_same(
                &leaves,
                || own.forward_joined(heads, joined(&q), joined(&k), joined(&v)),
                || joined(&stock()),
            );
        }
    });
}

/// With the identity for values, the output is the weights, and so shows the mask.
#[test]
fn the_backward_pass_drops_what_the_forward_pass_did() {
    for_each_case(4, |_, device| {
        let [q, k] = [(); 2].map(|()| leaf([2, 2, 100, 4], device));
        let v = (Tensor::<2>::eye(100, device).unsqueeze::<4>().repeat(&[2, 2, 1, 1]))
            .detach()
            .require_grad();
        let y = Attention::new().scale(0.1).dropout(0.25).forward(q.clone(), k.clone(), v.clone());
        let factors = y.clone().detach().greater_elem(0.0).float() / 0.75;
        assert!((values(factors.clone().mean())[0] - 1.0).abs() < 0.03);
        let weights =
            || burn::tensor::activation::softmax(q.clone().matmul(k.clone().transpose()) * 0.1, 3);
        assert_same(&[&q, &k, &v].map(flat), || y, || (weights() * factors).matmul(v.clone()));
    });
}

#[test]
#[should_panic(expected = "do not fit each other")]
fn keys_of_another_width_are_refused() {
    let [q, k] = [8, 6].map(|width| Tensor::<4>::ones([1, 2, 3, width], &Device::flex()));
    Attention::new().forward(q, k.clone(), k);
}
