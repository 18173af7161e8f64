/// What sets one attention apart from another, beside its tensors.
struct AttentionSettings {
    /// `None` is one over the square root of a head's width.
    scale: Option<f64>,
    is_causal: bool,
    /// What hidden scores become.
    fill: f64,
    is_quiet: bool,
    dropout: f64,
}

/// Attention as separate matmuls and a softmax, as Burn's `MultiHeadAttention` has it.
fn unfused_attention(
    [q, k, v]: [Tensor<4>; 3],
    bias: Option<Tensor<4>>,
    hidden: Vec<Tensor<4, Bool>>,
    settings: AttentionSettings,
) -> Tensor<4> {
    let scale = settings.scale.unwrap_or((q.dims()[3] as f64).sqrt().recip());
    let scores = bias.into_iter().fold(q.matmul(k.transpose()) * scale, Tensor::add);
    let [_, _, queries, keys] = scores.dims();
    let future =
        settings.is_causal.then(|| Tensor::<2, Bool>::tril_mask([queries, keys], 0, &v.device()));
    let masks = hidden.into_iter().chain(future.map(Tensor::unsqueeze));
    let scores = masks.fold(scores, |scores, mask| scores.mask_fill(mask, settings.fill));
    let weights = match settings.is_quiet {
        true => burn::tensor::activation::quiet_softmax(scores, 3),
        false => burn::tensor::activation::softmax(scores, 3),
    };
    burn::nn::DropoutConfig::new(settings.dropout).init().forward(weights).matmul(v)
}
