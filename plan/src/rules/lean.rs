//! The kernels of `burn-lean`, which state their own needs.

use crate::memory::Tensor;
use burn_repro_recorder::{Access, Needs, Output, Storage};

pub fn apply(needs: &Needs, mut inputs: Vec<Tensor>) -> Vec<Tensor> {
    // As the kernels tell it: where both orders are the same, it is row-major.
    let has_channels_last = |input: &Tensor| {
        (3..=5).contains(&input.rank()) && !input.layout.is_contiguous() && input.is_channels_last()
    };
    for (at, access) in needs.access.iter().enumerate() {
        let (input, is_by_channel) =
            (&inputs[at], *access == Access::AsFirst && has_channels_last(&inputs[0]));
        let is_readable = match access {
            _ if is_by_channel => input.is_channels_last(),
            Access::AnyLayout => true,
            Access::NotBroadcast => !is_broadcast(input),
            Access::RowMajor | Access::AsFirst => input.layout.is_contiguous(),
            Access::Packed => input.layout.is_contiguous() || has_channels_last(input),
            Access::PaddedRows => {
                let strides = input.layout.strides();
                input.layout.is_contiguous()
                    || strides.is_sorted_by(|a, b| a >= b) && strides.last() == Some(&1)
            }
            Access::Lines => {
                input.layout.strides().last() == Some(&1) || input.dims().last() == Some(&1)
            }
        };
        if !is_readable {
            inputs[at] = if is_by_channel {
                input.like_channels_last(&input.dims())
            } else {
                input.like(&input.dims())
            };
        }
    }
    let (first, memory) = (&inputs[0], inputs[0].memory());
    drop(memory.allocate(needs.scratch_before));
    let store =
        |Output { dims, storage, dtype, packed_bytes, overwrites, only_rearranges }: &Output| {
            if let Some(bytes) = packed_bytes {
                return Tensor::new(memory, &[*bytes as usize], 1);
            }
            let is_by_channel = *storage == Storage::ChannelsLast
                || *storage == Storage::AsFirst && has_channels_side_by_side(first);
            let is_stored_so = match storage {
                Storage::AsFirst => true,
                Storage::ChannelsLast => first.is_channels_last(),
                Storage::RowMajor => first.layout.is_contiguous(),
            };
            let size = dtype.map_or(first.element_size, |dtype| dtype.size() as u64);
            let typed = || Tensor { element_size: size, ..first.clone() };
            match overwrites.iter().map(|at| &inputs[*at]).find(|input| is_writable(input)) {
                Some(overwritten) => overwritten.clone(),
                None if *only_rearranges && is_stored_so => first.clone(),
                None if is_by_channel => typed().like_channels_last(dims),
                None => typed().like(dims),
            }
        };
    let outputs = needs.outputs.iter().map(store).collect();
    drop(memory.allocate(needs.scratch));
    outputs
}

/// Channels-last, perhaps with the padding that CUDA gives each position's channels.
fn has_channels_side_by_side(tensor: &Tensor) -> bool {
    (3..=5).contains(&tensor.rank())
        && !tensor.layout.is_contiguous()
        && (tensor.is_channels_last() || tensor.layout.strides()[1] == 1 && tensor.dims()[1] > 1)
}

/// A broadcast tensor stores one value for several elements, so no result can overwrite it.
fn is_writable(tensor: &Tensor) -> bool {
    tensor.is_unique() && !is_broadcast(tensor)
}

fn is_broadcast(tensor: &Tensor) -> bool {
    let mut axes = tensor.dims().into_iter().zip(tensor.layout.strides());
    axes.any(|(size, stride)| size > 1 && *stride == 0)
}
