use crate::common::*;
use burn::prelude::*;
use burn::tensor::{module::attention, ops::AttentionModuleOptions};
use burn_lean::Attention;

fn joined(x: &Tensor<4>) -> Tensor<3> {
    x.clone().swap_dims(1, 2).flatten(2, 3)
}

/// Burn's own on the CPU is the reference for every device.
#[test]
fn it_is_burns_with_any_mask_bias_and_grouping() {
    for_each_case(160, |rng, device| {
        let [batch, shared, group, width, of_values] =
            [1..3, 1..4, 1..3, 1..80, 1..80].map(|range| rng.usize(range));
        let (is_causal, queries) = (rng.bool(), rng.usize(1..130));
        let scores @ [_, heads, _, keys] =
            [batch, shared * group, queries, if is_causal { queries } else { rng.usize(1..150) }];
        let inputs = [
            [batch, heads, queries, width],
            [batch, shared, keys, width],
            [batch, shared, keys, of_values],
        ]
        .map(|dims| normal(dims, &cpu()));
        let mut term = || {
            rng.bool().then(|| normal(scores.map(|size| if rng.bool() { size } else { 1 }), &cpu()))
        };
        let (mask, bias) = (term(), term());
        let options = AttentionModuleOptions {
            is_causal,
            scale: rng.bool().then_some(0.2),
            ..Default::default()
        };
        let is_joined = rng.bool();
        println!(
            "{scores:?} in groups of {group}, {options:?}, {:?}",
            [&mask, &bias].map(|term| term.as_ref().map(Tensor::dims))
        );

        let run = |device: &Device, is_lean: bool| {
            let copy = |x: &Tensor<4>| Tensor::<4>::from_data(x.to_data(), device);
            let [q, k, v] = inputs.each_ref().map(|x| copy(x).require_grad());
            let mask = mask.as_ref().map(|drawn| copy(drawn).greater_elem(0.5));
            // Burn gives a bias NaNs where a whole row is hidden.
            let bias = bias.as_ref().map(|bias| copy(bias).set_require_grad(mask.is_none()));
            let y = if is_lean {
                let mut own = if is_causal { Attention::new().causal() } else { Attention::new() };
                own = options.scale.into_iter().fold(own, Attention::scale);
                own = mask.into_iter().fold(own, Attention::mask);
                own = bias.iter().cloned().fold(own, Attention::bias);
                match is_joined {
                    true => own.forward_joined(heads, joined(&q), joined(&k), joined(&v)),
                    false => joined(&own.forward(q.clone(), k.clone(), v.clone())),
                }
            } else {
                let [k, v] = [&k, &v].map(|x| {
                    x.clone().unsqueeze_dim::<5>(2).repeat_dim(2, group).flatten::<4>(1, 2)
                });
                joined(&attention(
                    q.clone(),
                    k,
                    v,
                    mask.map(|mask| mask.expand(scores)),
                    bias.clone().map(|bias| bias.expand(scores)),
                    options,
                ))
            };
            let (output, gradients) = (values(y.clone()), weighted_sum(y).backward());
            let leaves = [q, k, v].into_iter().chain(bias.filter(Tensor::is_require_grad));
            Vec::from_iter([output].into_iter().chain(leaves.map(|leaf| flat(&leaf)(&gradients))))
        };
        for (at, (found, expected)) in
            run(device, true).iter().zip(run(&cpu().autodiff(), false)).enumerate()
        {
            assert_close(found, &expected, &format!("tensor {at}"));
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
    let [q, k] = [8, 6].map(|width| Tensor::<4>::ones([1, 2, 3, width], &cpu()));
    Attention::new().forward(q, k.clone(), k);
}

#[test]
fn a_window_is_a_mask_of_the_older_keys() {
    for_each_case(40, |rng, device| {
        let (tokens, window) = (rng.usize(1..130), rng.usize(1..70));
        let inputs = [4, 2, 2].map(|heads| normal([2, heads, tokens, 8], device));
        let is_hidden = |at: usize| !(0..window).contains(&(at / tokens).wrapping_sub(at % tokens));
        let hidden = Vec::from_iter((0..tokens * tokens).map(is_hidden));
        let mask = Tensor::from_data(TensorData::new(hidden, [1, 1, tokens, tokens]), device);
        let [found, expected] =
            [Attention::new().window(window), Attention::new().mask(mask)].map(|attention| {
                let [q, k, v] = inputs.clone().map(|x| x.detach().require_grad());
                let y = attention.forward(q.clone(), k.clone(), v.clone());
                let gradients = weighted_sum(y.clone()).backward();
                [values(y), [q, k, v].map(|x| values(x.grad(&gradients).unwrap())).concat()]
            });
        assert_close(&found[0], &expected[0], "output");
        assert_close(&found[1], &expected[1], "gradients");
    });
}

#[test]
fn a_frozen_dropout_module_drops_nothing() {
    for_each_case(1, |_, device| {
        let (x, dropout) = (normal([1, 2, 9, 8], device), nn::DropoutConfig::new(0.5).init());
        let run = |attention: Attention| values(attention.forward(x.clone(), x.clone(), x.clone()));
        assert_ne!(run(Attention::new().dropout(&dropout)), run(Attention::new()));
        assert_eq!(run(Attention::new().dropout(&dropout.freeze())), run(Attention::new()));
    });
}
