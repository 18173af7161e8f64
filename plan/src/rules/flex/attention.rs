//! Flex's attention, which Burn runs only outside autodiff.

use super::basic::converted;
use crate::memory::Tensor;
use burn_ir::AttentionOpIr;

/// Up to so many scores in a head, they are all stored. Beyond it, a tile of keys at a time.
const MOST_STORED_SCORES: usize = 256 << 10;
const KEYS_IN_A_TILE: usize = 64;

pub fn attend(op: &AttentionOpIr, mut inputs: Vec<Tensor>, threads: usize) -> Tensor {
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
    let row = if queries * keys <= MOST_STORED_SCORES { keys } else { KEYS_IN_A_TILE + 2 };
    drop(output.scratch(threads.min(heads) * queries * row));
    drop((packed, inputs));
    if element_size == 2 { converted(&output, 2) } else { output }
}
