//! The CPU kernels of `burn-lean`, which state their own needs.

use crate::memory::Tensor;
use burn_lean::capture::{Access, Needs, Output, Storage};

pub fn apply(needs: &Needs, mut inputs: Vec<Tensor>) -> Vec<Tensor> {
    for (input, access) in inputs.iter_mut().zip(&needs.access) {
        let is_readable = match access {
            Access::AnyLayout => true,
            Access::RowMajor => input.layout.is_contiguous(),
            Access::Lines => {
                input.layout.strides().last() == Some(&1) || input.dims().last() == Some(&1)
            }
        };
        if !is_readable {
            *input = input.like(&input.dims());
        }
    }
    let (first, memory) = (&inputs[0], inputs[0].memory());
    drop(memory.allocate(needs.scratch_before));
    let store = |Output { dims, storage, overwrites, only_rearranges }: &Output| {
        let is_by_channel = *storage == Storage::ChannelsLast;
        let is_stored_so =
            if is_by_channel { first.is_channels_last() } else { first.layout.is_contiguous() };
        match overwrites.iter().map(|at| &inputs[*at]).find(|input| input.is_unique()) {
            Some(spare) => spare.clone(),
            None if *only_rearranges && is_stored_so => first.clone(),
            None if is_by_channel => first.like_channels_last(dims),
            None => first.like(dims),
        }
    };
    let outputs = needs.outputs.iter().map(store).collect();
    drop(memory.allocate(needs.scratch));
    outputs
}
