//! An update on any backend: Burn's own ops, on a block of the weight at a time.

use super::rule::{Update, least_root};
use crate::device::default_workspace;
use burn::tensor::{DType, Device, Tensor};

/// Temporaries of a block's size that the portable update makes.
pub(super) const BLOCK_COPIES: usize = 6;

/// A round number, since a GPU slices without copying only at aligned offsets.
pub(super) fn block_len(device: &Device, dtype: DType, len: usize) -> usize {
    let within_workspace = default_workspace(device) / (BLOCK_COPIES * size_of::<f32>());
    // Half precision is updated in `f32`, and those copies must not outweigh Burn's own temporaries.
    let most = if dtype.size() < size_of::<f32>() { (len / 12).max(1 << 14) } else { usize::MAX };
    within_workspace.min(most).next_multiple_of(1 << 10)
}

impl Update {
    /// Updates the weight and its moments, in that order in `tensors`, from `offset` on.
    pub(super) fn in_blocks(
        self,
        mut tensors: Vec<Tensor<1>>,
        offset: usize,
        gradient: Tensor<1>,
    ) -> Vec<Tensor<1>> {
        let ([len], block) = (
            gradient.dims(),
            block_len(&gradient.device(), gradient.dtype(), tensors[0].dims()[0]),
        );
        if len <= block && tensors[0].dims() == [len] {
            return self.of_block(tensors, gradient);
        }
        let handles = std::iter::repeat_n(gradient, len.div_ceil(block));
        for (start, gradient) in (0..len).step_by(block).zip(handles) {
            let size = block.min(len - start);
            let range = offset + start..offset + start + size;
            // On a backend that slices without copying, a view would keep its base from being written in place.
            let copy = |whole: &Tensor<1>| whole.clone().slice(range.clone()).mul_scalar(1.0);
            let parts = tensors.iter().map(copy).collect();
            let parts = self.of_block(parts, gradient.narrow(0, start, size));
            let assign = |(whole, part): (Tensor<1>, _)| whole.slice_assign(range.clone(), part);
            tensors = tensors.into_iter().zip(parts).map(assign).collect();
        }
        tensors
    }

    fn of_block(self, tensors: Vec<Tensor<1>>, gradient: Tensor<1>) -> Vec<Tensor<1>> {
        let dtype = gradient.dtype();
        let (Self::Adam { .. }, Some(least)) = (self, least_root(dtype)) else {
            return self.arithmetic(tensors, gradient);
        };
        let mut wide: Vec<_> = tensors.into_iter().map(|tensor| tensor.cast(DType::F32)).collect();
        let second = wide.pop().map(|root| root.square());
        wide.extend(second);
        let mut wide = self.arithmetic(wide, gradient.cast(DType::F32));
        let root = wide.pop().map(|second| second.sqrt().clamp_min(least));
        wide.into_iter().chain(root).map(|tensor| tensor.cast(dtype)).collect()
    }

    fn arithmetic(self, mut tensors: Vec<Tensor<1>>, gradient: Tensor<1>) -> Vec<Tensor<1>> {
        let weight = tensors.remove(0);
        match (self, tensors.pop(), tensors.pop()) {
            (Self::Adam { rate, betas: [b1, b2], epsilon, shrink }, Some(second), Some(first)) => {
                let first = first * b1 + gradient.clone() * (1.0 - b1);
                let second = second * b2 + gradient.square() * (1.0 - b2);
                let change = first.clone() * rate / (second.clone().sqrt() + epsilon);
                vec![weight * shrink - change, first, second]
            }
            (Self::Sgd { rate, momentum }, Some(velocity), _) => {
                let velocity = velocity * momentum + gradient;
                vec![weight - velocity.clone() * rate, velocity]
            }
            (Self::Sgd { rate, .. } | Self::Adam { rate, .. }, ..) => {
                vec![weight - gradient * rate]
            }
        }
    }
}
