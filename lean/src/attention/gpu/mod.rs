//! Attention on a GPU, a block of queries at a time. The matmuls are the backend's, so they run on its tensor cores,
//! and one kernel does all that lies between them. A block leaves out the keys that a causal mask or a window hides from it.

mod softmax;
mod totals;

use super::{Backward, Sizes};
use crate::device::{self, GpuKernel, default_workspace};
use crate::linear::gpu::product;
use crate::raw::{DynTensor, Raw, exactly, reshaped, widened};
use crate::recompute::draw_key;
use burn::tensor::{DType, Tensor};
use softmax::Softmax;
use std::ops::Range;

/// Blocks start at a multiple of this many tokens, where a GPU can slice without copying.
const ALIGNMENT: usize = 32;

/// Some of the queries, and the keys that any of them sees.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
}

/// Each tensor is `[batch, heads of the keys, rows, width]`. The queries that share keys are neighbouring rows, so that a
/// range of tokens is a range of rows.
struct Call {
    sizes: Sizes,
    inputs: [Tensor<4>; 3],
    /// The dropout's key if there is one, and what is added to the scores.
    extras: Vec<Raw>,
}

impl Drop for Call {
    fn drop(&mut self) {
        self.inputs.iter().for_each(|input| device::release(input.clone().into_dispatch()));
    }
}

/// The sizes of a tensor as the caller has it, and the order of its axes in a [`Call`].
fn layout(sizes: &Sizes, which: usize) -> ([usize; 5], [usize; 5]) {
    let ([batch, heads, tokens, width], shared) = (sizes.by_head()[which], sizes.heads[1]);
    match sizes.is_joined {
        true => ([batch, tokens, shared, heads / shared, width], [0, 2, 1, 3, 4]),
        false => ([batch, shared, heads / shared, tokens, width], [0, 1, 3, 2, 4]),
    }
}

/// Stores the tensor in a [`Call`]'s order once, where each matmul would make a copy of its own.
fn arranged(sizes: &Sizes, x: DynTensor, which: usize) -> Tensor<4> {
    let (dims, order) = layout(sizes, which);
    let [batch, shared, tokens, group, width] = order.map(|axis| dims[axis]);
    let flat: Tensor<1> = reshaped::<5>(x.into_dispatch(), &dims).permute(order).reshape([-1]);
    flat.reshape([batch, shared, tokens * group, width])
}

/// Writes some tokens' rows into the caller's form of tensor number `which`, which the first call allocates.
fn place(
    sizes: &Sizes,
    which: usize,
    whole: Option<Tensor<5>>,
    tokens: &Range<usize>,
    rows: Tensor<4>,
) -> Tensor<5> {
    let (dims, order) = layout(sizes, which);
    let mut own = order.map(|axis| dims[axis]);
    own[2] = tokens.len();
    // Both orders swap two axes, so each is its own inverse.
    let part = rows.reshape(own).permute(order);
    if part.dims() == dims {
        return part;
    }
    let whole = whole.unwrap_or_else(|| {
        // With one axis it has no padding, and so takes the caller's shape without a copy.
        let flat =
            Tensor::<1>::empty([dims.iter().product::<usize>()], (&part.device(), part.dtype()));
        device::once_allocated(flat).reshape(dims)
    });
    let mut ranges = dims.map(|len| 0..len);
    ranges[order[2]] = tokens.clone();
    whole.slice_assign(ranges, part)
}

fn as_given(sizes: &Sizes, which: usize, whole: Option<Tensor<5>>) -> Raw {
    reshaped::<1>(whole.expect("there is a query").into_dispatch(), &sizes.dims()[which])
        .into_dispatch()
}

fn rows(x: &Tensor<4>, range: Range<usize>) -> Tensor<4> {
    if range.len() == x.dims()[2] { x.clone() } else { x.clone().slice_dim(2, range) }
}

impl Call {
    /// From the last queries to the first, so that the block with the most keys is allocated first.
    fn blocks(&self) -> impl Iterator<Item = Block> + use<> {
        /// Smaller blocks would be all launches.
        const LEAST_SCORES: usize = 1 << 20;
        let (Sizes { batch, heads, tokens, widths, is_causal, window, .. }, device) =
            (self.sizes, self.inputs[0].device());
        let per_query = batch * heads[0] * tokens[1];
        // The backward pass has two blocks of scores. At four to eight times the keys' size each, that is about
        // what a feed-forward layer needs.
        let preferred =
            (tokens[0] / 4).clamp(4 * widths[0], 8 * widths[0]).max(LEAST_SCORES / per_query);
        // Each block also adds to the whole gradients of the keys and values, which would outweigh the scores of only a
        // few queries. So in a very long sequence a block's scores may take as much as the queries do.
        let fitting = (default_workspace(&device) / (2 * size_of::<f32>() * per_query))
            .max(widths[0] * tokens[0] / tokens[1]);
        let most = preferred.min(fitting).max(ALIGNMENT);
        let size = if tokens[0] <= most { most } else { most / ALIGNMENT * ALIGNMENT };
        // Earlier causal queries have fewer keys, so more of them make as many scores.
        let ending_at = move |end: usize| {
            let count =
                if is_causal { (size * tokens[0] / end).min(preferred).max(size) } else { size };
            end.saturating_sub(count).next_multiple_of(ALIGNMENT)..end
        };
        let ranges = std::iter::successors(Some(ending_at(tokens[0])), move |later| {
            (later.start > 0).then(|| ending_at(later.start))
        });
        let block = move |queries: Range<usize>| {
            let oldest = window.map_or(0, |keys| (queries.start + 1).saturating_sub(keys));
            Block {
                keys: oldest / ALIGNMENT * ALIGNMENT..if is_causal {
                    queries.end
                } else {
                    tokens[1]
                },
                queries,
            }
        };
        device::rounds(&device, ranges.map(block))
    }

    fn of_queries(&self, x: &Tensor<4>, block: &Block) -> Tensor<4> {
        let group = self.sizes.heads[0] / self.sizes.heads[1];
        rows(x, block.queries.start * group..block.queries.end * group)
    }

    fn operands(&self, block: &Block) -> [Tensor<4>; 3] {
        let [queries, keys, values] = &self.inputs;
        [
            self.of_queries(queries, block),
            rows(keys, block.keys.clone()),
            rows(values, block.keys.clone()),
        ]
    }

    fn softmax(
        &self,
        block: &Block,
        gradient_scale: Option<f64>,
        products: Vec<Tensor<4>>,
    ) -> Vec<Tensor<4>> {
        let kernel = Softmax {
            sizes: self.sizes,
            first_query: block.queries.start,
            first_key: block.keys.start,
            gradient_scale,
        };
        let inputs =
            products.into_iter().map(Tensor::into_dispatch).chain(self.extras.iter().cloned());
        kernel.launch(inputs).into_iter().map(Tensor::from_dispatch).collect()
    }

    /// Adds a block's gradient of the scores to that of a bias, whose axes of size 1 are broadcast.
    fn add_to_bias(&self, total: Tensor<4>, block: &Block, of_scores: Tensor<4>) -> Tensor<4> {
        let (Sizes { batch, heads, .. }, dims) = (self.sizes, total.dims());
        let (queries, keys) = (block.queries.len(), block.keys.len());
        let by_head = of_scores
            .reshape([batch, heads[1], queries, heads[0] / heads[1], keys])
            .swap_dims(2, 3);
        let mut own = widened(by_head.reshape([batch, heads[0], queries, keys]));
        let mut ranges = [0..batch, 0..heads[0], block.queries.clone(), block.keys.clone()];
        for axis in (0..4).filter(|axis| dims[*axis] == 1) {
            (own, ranges[axis]) = (own.sum_dim(axis), 0..1);
        }
        let sum = own + total.clone().slice(ranges.clone());
        total.slice_assign(ranges, sum)
    }

    /// `bias` has the shape and type of a bias that trains.
    fn backward(self, gradient: DynTensor, bias: Option<([usize; 4], DType)>) -> Vec<Raw> {
        let (sizes, dtype, device) = (self.sizes, gradient.dtype(), gradient.device());
        let gradient = arranged(&sizes, gradient, 3);
        let (mut of_queries, mut of_keys, mut of_values) = (None, None, None);
        let mut of_bias = bias.map(|(dims, _)| Tensor::zeros(dims, (&device, DType::F32)));
        for block in self.blocks() {
            let ([queries, keys, values], gradient) =
                (self.operands(&block), self.of_queries(&gradient, &block));
            let products = vec![
                product(queries.clone(), keys.clone().transpose()),
                product(gradient.clone(), values.transpose()),
            ];
            let scale = if bias.is_some() { 1.0 } else { sizes.scale };
            let [weights, mut of_products] = exactly(self.softmax(&block, Some(scale), products));
            of_values = Some(totals::add(
                of_values,
                sizes.tokens[1],
                &block.keys,
                product(weights.transpose(), gradient),
            ));
            if let Some(total) = of_bias {
                of_bias = Some(self.add_to_bias(total, &block, of_products.clone()));
                of_products = of_products * sizes.scale;
            }
            let part = product(of_products.clone().transpose(), queries);
            of_keys = Some(totals::add(of_keys, sizes.tokens[1], &block.keys, part));
            of_queries =
                Some(place(&sizes, 0, of_queries, &block.queries, product(of_products, keys)));
        }
        // Rearranging the gradients copies them, so the inputs go first.
        drop(self);
        device::release(gradient.into_dispatch());
        let whole = |which, total: Option<Tensor<4>>| {
            total.map(|total| place(&sizes, which, None, &(0..sizes.tokens[1]), total.cast(dtype)))
        };
        let of_inputs =
            [of_queries, whole(1, of_keys), whole(2, of_values)].into_iter().enumerate();
        let of_bias =
            of_bias.zip(bias).map(|(total, (_, dtype))| total.cast(dtype).into_dispatch());
        of_inputs.map(|(which, found)| as_given(&sizes, which, found)).chain(of_bias).collect()
    }
}

pub(super) fn forward(
    sizes: Sizes,
    mut inputs: Vec<DynTensor>,
    terms: Vec<Tensor<4>>,
    wants_bias: bool,
) -> (Raw, Backward) {
    crate::device::gpu::assert_one_type(&Vec::from_iter(
        inputs.iter().cloned().map(Tensor::into_dispatch),
    ));
    let bias = wants_bias.then(|| (terms[0].dims(), terms[0].dtype()));
    let key = (sizes.dropout > 0.0).then(|| draw_key(&inputs[0].device()).into_dispatch());
    // The kernel has one type for all the terms.
    let is_mixed = terms.iter().any(|term| term.dtype() != terms[0].dtype());
    let terms =
        terms.into_iter().map(|term| if is_mixed { widened(term) } else { term }.into_dispatch());
    let call = Call {
        sizes,
        inputs: [0, 1, 2].map(|which| arranged(&sizes, inputs.remove(0), which)),
        extras: key.into_iter().chain(terms).collect(),
    };
    let mut y = None;
    for block in call.blocks() {
        let [queries, keys, values] = call.operands(&block);
        let [weights] =
            exactly(call.softmax(&block, None, vec![product(queries, keys.transpose())]));
        y = Some(place(&sizes, 3, y, &block.queries, product(weights, values)));
    }
    (as_given(&sizes, 3, y), Box::new(move |gradient| call.backward(gradient, bias)))
}
