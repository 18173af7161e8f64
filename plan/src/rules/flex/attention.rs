//! Flex's attention, which Burn runs only outside autodiff.

use super::basic::converted;
use super::gemm::{Packing, Product};
use crate::memory::Tensor;
use burn_ir::AttentionOpIr;

/// Up to so many scores in a head, they are all stored. Beyond it, a tile of keys at a time.
const MOST_STORED_SCORES: usize = 256 << 10;
const KEYS_IN_A_TILE: usize = 64;
/// From this many multiply-adds, the heads are spread over the threads.
const PARALLEL_FROM: usize = 256 << 10;

pub fn attend(op: &AttentionOpIr, mut inputs: Vec<Tensor>, packing: &Packing) -> Tensor {
    let (dims, element_size) = (&op.out.shape[..], inputs[0].element_size);
    let (heads, queries, keys) = (dims[0] * dims[1], dims[2], op.key.shape[2]);
    // Each input goes as soon as it has a copy in f32.
    if element_size == 2 {
        inputs.iter_mut().filter(|x| x.element_size == 2).for_each(|x| *x = converted(x, 4));
    }
    let whole = |(at, x): (usize, &Tensor)| match at {
        3.. if x.dims()[2..] != [queries, keys] => x.like(&[heads, queries, keys]),
        _ => x.contiguous(),
    };
    let packed = Vec::from_iter(inputs.iter().enumerate().map(whole));
    let output = inputs[0].like(dims);
    let (key_width, value_width) = (op.key.shape[3], dims[3]);
    let work =
        [heads, queries, keys].into_iter().fold(key_width + value_width, usize::saturating_mul);
    let tasks = if work >= PARALLEL_FROM { heads } else { 1 };
    // With tiles, each query also has a running maximum and a sum.
    let (tile, row) = match queries * keys <= MOST_STORED_SCORES {
        true => (keys, keys),
        false => (KEYS_IN_A_TILE.min(keys), KEYS_IN_A_TILE + 2),
    };
    let scores = output.scratch(packing.threads.min(tasks) * queries * row);
    for (n, k, right_is_row_major) in [(tile, key_width, false), (value_width, tile, true)] {
        let product = Product { m: queries, n, k, left_is_row_major: true, right_is_row_major };
        drop(packing.borrow_serial(output.memory(), product, tasks));
    }
    drop(scores);
    drop((packed, inputs));
    if element_size == 2 { converted(&output, 2) } else { output }
}
