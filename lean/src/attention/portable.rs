//! Attention on any backend: Burn's own ops, on a block of queries at a time.

use super::{Backward, Sizes};
use crate::device::{self, default_workspace};
use crate::raw::{DynTensor, Raw, reshaped, widened};
use crate::recompute::Seed;
use crate::shape::pieces;
use burn::tensor::{Bool, Distribution, Tensor};
use std::ops::Range;

/// Tensors of a block's scores that the backward pass has at once.
const COPIES: usize = 5;
/// A block adds to the gradients of all the keys, which fewer queries would not pay for.
const LEAST_QUERIES: usize = 16;

/// Queries, keys and values by head. The queries that share keys are taken as further rows.
struct Blocks {
    sizes: Sizes,
    inputs: [Tensor<4>; 3],
    terms: Vec<Tensor<4>>,
}

fn by_head(sizes: &Sizes, x: DynTensor, which: usize) -> Tensor<4> {
    let [batch, heads, tokens, width] = sizes.by_head()[which];
    match sizes.is_joined {
        true => reshaped::<4>(x.into_dispatch(), &[batch, tokens, heads, width]).swap_dims(1, 2),
        false => Tensor::from_dispatch(x.into_dispatch()),
    }
}

fn as_given(sizes: &Sizes, x: Tensor<4>) -> Raw {
    if sizes.is_joined {
        x.swap_dims(1, 2).flatten::<3>(2, 3).into_dispatch()
    } else {
        x.into_dispatch()
    }
}

fn add(total: Option<Tensor<4>>, part: Tensor<4>) -> Option<Tensor<4>> {
    total.into_iter().chain([part]).reduce(Tensor::add)
}

/// Writes a block's rows into a tensor with `count` of them, which the first call allocates.
fn place(
    whole: Option<Tensor<4>>,
    count: usize,
    rows: &Range<usize>,
    part: Tensor<4>,
) -> Option<Tensor<4>> {
    let [batch, heads, _, width] = part.dims();
    if rows.len() == count {
        return Some(part);
    }
    let whole = whole.unwrap_or_else(|| {
        device::once_allocated(Tensor::empty(
            [batch, heads, count, width],
            (&part.device(), part.dtype()),
        ))
    });
    Some(whole.slice_assign([0..batch, 0..heads, rows.clone(), 0..width], part))
}

impl Blocks {
    fn all(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (Sizes { batch, heads, tokens, widths, .. }, device) =
            (self.sizes, self.inputs[0].device());
        let per_query = COPIES * size_of::<f32>() * batch * heads[0] * tokens[1];
        // Scores of a few times the inputs' size are enough to keep a device busy.
        let most = (default_workspace(&device) / per_query).min(4 * widths[0]).max(LEAST_QUERIES);
        device::rounds(&device, pieces(tokens[0], most))
    }

    fn grouped(&self, x: Tensor<4>) -> Tensor<4> {
        let [batch, heads, rows, width] = x.dims();
        x.reshape([batch, self.sizes.heads[1], heads / self.sizes.heads[1] * rows, width])
    }

    fn ungrouped(&self, x: Tensor<4>) -> Tensor<4> {
        let [batch, shared, rows, width] = x.dims();
        x.reshape([batch, self.sizes.heads[0], shared * rows / self.sizes.heads[0], width])
    }

    fn of_rows(&self, x: &Tensor<4>, rows: &Range<usize>) -> Tensor<4> {
        self.grouped(x.clone().slice_dim(2, rows.clone()))
    }

    /// The softmax of a block's scores, and dropout's factors.
    fn weights(&self, rows: &Range<usize>) -> (Tensor<4>, Option<Tensor<4>>) {
        let ([queries, keys, _], Sizes { scale, dropout, tokens, .. }) = (&self.inputs, self.sizes);
        let products = self.of_rows(queries, rows).matmul(keys.clone().transpose());
        let mut scores = widened(self.ungrouped(products)) * scale;
        for term in &self.terms {
            let own = if term.dims()[2] == 1 {
                term.clone()
            } else {
                term.clone().slice_dim(2, rows.clone())
            };
            scores = scores + widened(own);
        }
        if self.sizes.is_causal {
            let later = Tensor::<2, Bool>::tril_mask(
                [rows.len(), tokens[1]],
                rows.start as i64,
                &scores.device(),
            );
            let later = later.unsqueeze::<4>().expand(scores.dims());
            scores = scores.mask_fill(later, f32::NEG_INFINITY);
        }
        if let Some(keys) = self.sizes.window {
            let oldest = rows.start as i64 + 1 - keys as i64;
            let earlier =
                Tensor::<2, Bool>::triu_mask([rows.len(), tokens[1]], oldest, &scores.device());
            let earlier = earlier.unsqueeze::<4>().expand(scores.dims());
            scores = scores.mask_fill(earlier, f32::NEG_INFINITY);
        }
        let highest = scores.clone().max_dim(3).clamp_min(f32::MIN);
        let powers = (scores - highest).exp();
        let sums = powers.clone().sum_dim(3).clamp_min(f32::MIN_POSITIVE);
        let weights = self.grouped((powers / sums).cast(queries.dtype()));
        let factors = (dropout > 0.0)
            .then(|| weights.random_like(Distribution::Bernoulli(1.0 - dropout)) / (1.0 - dropout));
        (weights, factors)
    }

    fn backward(&self, gradient: Tensor<4>, wants_bias: bool) -> Vec<Raw> {
        let ([queries, keys, values], count) = (&self.inputs, self.sizes.tokens[0]);
        let [mut of_queries, mut of_keys, mut of_values, mut of_bias] = [const { None }; 4];
        for rows in self.all() {
            let ((weights, factors), gradient) =
                (self.weights(&rows), self.of_rows(&gradient, &rows));
            let dropped = |x: Tensor<4>| factors.iter().cloned().fold(x, Tensor::mul);
            of_values =
                add(of_values, dropped(weights.clone()).transpose().matmul(gradient.clone()));
            let weighted = dropped(gradient.matmul(values.clone().transpose())) * weights.clone();
            let of_scores = weighted.clone() - weights * weighted.sum_dim(3);
            if wants_bias {
                let dims = self.terms[0].dims();
                let spread = (0..4).filter(|axis| dims[*axis] == 1);
                let own = spread.fold(self.ungrouped(of_scores.clone()), |x, axis| x.sum_dim(axis));
                of_bias = if dims[2] == 1 {
                    add(of_bias, own)
                } else {
                    place(of_bias, count, &rows, own)
                };
            }
            let of_products = of_scores * self.sizes.scale;
            of_keys =
                add(of_keys, of_products.clone().transpose().matmul(self.of_rows(queries, &rows)));
            of_queries =
                place(of_queries, count, &rows, self.ungrouped(of_products.matmul(keys.clone())));
        }
        let of_inputs = [of_queries, of_keys, of_values].into_iter().flatten();
        of_inputs
            .map(|found| as_given(&self.sizes, found))
            .chain(of_bias.map(Tensor::into_dispatch))
            .collect()
    }
}

pub(super) fn forward(
    sizes: Sizes,
    mut inputs: Vec<DynTensor>,
    terms: Vec<Tensor<4>>,
    wants_bias: bool,
) -> (Raw, Backward) {
    let device = inputs[0].device();
    let blocks = Blocks {
        sizes,
        inputs: [0, 1, 2].map(|which| by_head(&sizes, inputs.remove(0), which)),
        terms,
    };
    let (seed, mut y) = ((sizes.dropout > 0.0).then(|| Seed::begin(&device)), None);
    for rows in blocks.all() {
        let (weights, factors) = blocks.weights(&rows);
        let own = factors.into_iter().fold(weights, Tensor::mul).matmul(blocks.inputs[2].clone());
        y = place(y, sizes.tokens[0], &rows, blocks.ungrouped(own));
    }
    let backward = move |gradient| {
        let pass = || blocks.backward(by_head(&sizes, gradient, 3), wants_bias);
        match seed {
            Some(seed) => seed.again(&device, pass),
            None => pass(),
        }
    };
    (as_given(&sizes, y.expect("there is a query")), Box::new(backward))
}
