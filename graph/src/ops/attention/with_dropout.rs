
/// Burn's own attention has no dropout. As there, a query that may see no key gives zeros.
fn attention_with_dropout(
    q: Tensor<4>,
    k: Tensor<4>,
    v: Tensor<4>,
    hidden: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    options: burn::tensor::ops::AttentionModuleOptions,
    rate: f64,
) -> Tensor<4> {
    let scale = options.scale.unwrap_or((q.dims()[3] as f64).sqrt().recip());
    let may_see_nothing = hidden.is_some() || bias.is_some();
    let scores = bias.into_iter().fold(q.matmul(k.transpose()) * scale, Tensor::add);
    let dims @ [_, _, queries, keys] = scores.dims();
    let future = options.is_causal.then(|| {
        Tensor::<2, Bool>::tril_mask([queries, keys], 0, &v.device()).unsqueeze::<4>().expand(dims)
    });
    let masks = hidden.into_iter().chain(future);
    let scores = masks.fold(scores, |scores, mask| scores.mask_fill(mask, f32::NEG_INFINITY));
    let weights = if may_see_nothing {
        // A plain softmax of such a row would be NaN.
        let limits = scores.dtype().finfo().expect("scores are floats");
        let highest = scores.clone().detach().max_dim(3).clamp_min(limits.min);
        let powers = (scores - highest).exp();
        powers.clone() / powers.sum_dim(3).clamp_min(0.5)
    } else {
        burn::tensor::activation::softmax(scores, 3)
    };
    burn::nn::DropoutConfig::new(rate).init().forward(weights).matmul(v)
}
