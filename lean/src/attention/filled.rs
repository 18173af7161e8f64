//! The two ways in which Burn's `MultiHeadAttention` departs from plain attention: hidden scores get a finite
//! value, and the softmax may be quiet.

use super::{Attention, Sizes};
use crate::raw::{Raw, any_rank, reshaped};
use burn::nn::DropoutConfig;
use burn::tensor::activation::{quiet_softmax, softmax};
use burn::tensor::{Bool, Device, Tensor};

/// Beside any real score, the softmax of one that is this low is exactly 0.
const AS_IF_HIDDEN: f64 = -1e4;

pub(super) fn run(mut attention: Attention, sizes: Sizes, inputs: [Raw; 3]) -> Raw {
    let (fill, device) = (attention.fill.take(), any_rank(inputs[0].clone()).device());
    let is_quiet = std::mem::take(&mut attention.is_quiet);
    let weighs_hidden_keys = fill.is_some_and(|fill| fill > AS_IF_HIDDEN)
        && (attention.hidden.is_some() || sizes.is_causal);
    if weighs_hidden_keys || is_quiet {
        let mut at = 0..3;
        let inputs = inputs.map(|x| by_head(&sizes, x, at.next().unwrap_or_default()));
        let hidden = whole_mask(&attention, &sizes, &device);
        let y = match fill.filter(|_| weighs_hidden_keys) {
            Some(fill) => with_all_scores(
                attention.bias,
                &sizes,
                inputs,
                hidden.map(|own| (own, fill)),
                is_quiet,
            ),
            None => with_a_key_of_zeros(attention.bias, &sizes, inputs, hidden),
        };
        return match sizes.is_joined {
            true => y.swap_dims(1, 2).flatten::<3>(2, 3).into_dispatch(),
            false => y.into_dispatch(),
        };
    }
    let blind = fill
        .filter(|fill| fill.is_finite())
        .and_then(|_| blind_queries(&attention, &sizes, &device));
    let Some(blind) = blind else { return attention.run(sizes, inputs) };

    // A query whose scores are all the same takes the mean of the values, where the kernels give it zeros.
    let (tokens, heads) = if sizes.is_joined { (1, 2) } else { (2, 1) };
    let in_four_axes = |x: Raw, which: usize| {
        let mut dims = sizes.by_head()[which];
        dims.swap(2, tokens);
        reshaped::<4>(x, &dims)
    };
    let mut mean = in_four_axes(inputs[2].clone(), 2).mean_dim(tokens);
    if sizes.heads[0] > sizes.heads[1] {
        mean = for_each_query_head(mean.swap_dims(heads, 1), &sizes).swap_dims(heads, 1);
    }
    let of_blind = blind.cast(mean.dtype()).swap_dims(2, tokens) * mean;
    let y = in_four_axes(attention.run(sizes, inputs), 3) + of_blind;
    reshaped::<1>(y.into_dispatch(), &sizes.dims()[3]).into_dispatch()
}

fn by_head(sizes: &Sizes, x: Raw, which: usize) -> Tensor<4> {
    let [batch, heads, tokens, width] = sizes.by_head()[which];
    match sizes.is_joined {
        true => reshaped::<4>(x, &[batch, tokens, heads, width]).swap_dims(1, 2),
        false => Tensor::from_dispatch(x),
    }
}

fn for_each_query_head(x: Tensor<4>, sizes: &Sizes) -> Tensor<4> {
    let [batch, shared, tokens, width] = x.dims();
    let grouped = [batch, shared, sizes.heads[0] / shared, tokens, width];
    x.unsqueeze_dim::<5>(2).expand(grouped).flatten(1, 2)
}

/// The caller's mask, the causal one and the window together.
fn whole_mask(attention: &Attention, sizes: &Sizes, device: &Device) -> Option<Tensor<4, Bool>> {
    let later = sizes.is_causal.then(|| Tensor::<2, Bool>::tril_mask(sizes.tokens, 0, device));
    let earlier = sizes
        .window
        .map(|keys| Tensor::<2, Bool>::triu_mask(sizes.tokens, 1 - keys as i64, device));
    let by_position = later.into_iter().chain(earlier).map(Tensor::unsqueeze);
    attention.hidden.clone().into_iter().chain(by_position).reduce(either)
}

/// The union of two masks, broadcast to each other.
pub(crate) fn either(first: Tensor<4, Bool>, second: Tensor<4, Bool>) -> Tensor<4, Bool> {
    let dims: [usize; 4] = std::array::from_fn(|axis| first.dims()[axis].max(second.dims()[axis]));
    first.expand(dims).bool_or(second.expand(dims))
}

/// 1 for each query that sees no key and else 0, as `[batch, heads, queries, 1]` with broadcast axes.
fn blind_queries(attention: &Attention, sizes: &Sizes, device: &Device) -> Option<Tensor<4>> {
    let hidden = attention.hidden.clone()?;
    let seen = match hidden.dims() {
        // Counting the keys so far needs no mask of queries by keys.
        [_, _, 1, _] if sizes.is_causal && sizes.window.is_none() => {
            hidden.bool_not().float().cumsum(3).transpose()
        }
        _ => whole_mask(attention, sizes, device)?.bool_not().float().sum_dim(3),
    };
    Some(seen.equal_elem(0.0).float())
}

/// A quiet softmax has 1 added to its denominator, as if there were one more key whose score and value are 0.
fn with_a_key_of_zeros(
    bias: Option<Tensor<4>>,
    sizes: &Sizes,
    [queries, keys, values]: [Tensor<4>; 3],
    hidden: Option<Tensor<4, Bool>>,
) -> Tensor<4> {
    let longer = |x: Tensor<4>, axis: usize| {
        let mut dims = x.dims();
        dims[axis] = sizes.tokens[1];
        let x = x.expand(dims);
        Tensor::cat(vec![x.clone().narrow(axis, 0, 1).zeros_like(), x], axis)
    };
    let hidden = hidden.map(|hidden| longer(hidden.float(), 3).greater_elem(0.0));
    let plain = Attention::new().scale(sizes.scale).dropout(sizes.dropout);
    Attention { hidden, bias: bias.map(|bias| longer(bias, 3)), ..plain }.forward(
        queries,
        longer(keys, 2),
        longer(values, 2),
    )
}

/// Where a hidden key keeps some weight, no kernel applies, and the whole matrix of scores is saved.
fn with_all_scores(
    bias: Option<Tensor<4>>,
    sizes: &Sizes,
    [queries, keys, values]: [Tensor<4>; 3],
    mask: Option<(Tensor<4, Bool>, f64)>,
    is_quiet: bool,
) -> Tensor<4> {
    log::debug!(
        "burn-lean runs attention with Burn's own ops, because hidden scores are above {AS_IF_HIDDEN}"
    );
    let [keys, values] = [keys, values].map(|x| for_each_query_head(x, sizes));
    let scores = bias.into_iter().fold(queries.matmul(keys.transpose()) * sizes.scale, Tensor::add);
    let scores = mask.into_iter().fold(scores, |scores, (mask, fill)| scores.mask_fill(mask, fill));
    let weights = if is_quiet { quiet_softmax(scores, 3) } else { softmax(scores, 3) };
    crate::dropout::dropout(&DropoutConfig::new(sizes.dropout).init(), weights).matmul(values)
}
