//! An optimizer's whole step in one pass over the weight and its state.

use super::rule::Update;
use crate::cpu::vector::{load, store, vectorized};
use crate::cpu::{buffer::Buffer, tasks, view::Dense};
use crate::device::{self, Access, Needs, Output, Storage};
use crate::raw::{Raw, any_rank};
use burn::tensor::Tensor;

const CHUNK: usize = 1 << 15;

/// In one allocation, where Burn's takes two.
pub(super) fn zeros_like(tensor: &Tensor<1>) -> Tensor<1> {
    let dims = tensor.dims();
    let needs = || Output::new(&dims, Storage::RowMajor).into();
    device::launch(tensor.clone(), needs, |_| Buffer::zeroed(dims[0]).into_row_major(dims))
}

pub(super) fn apply(
    update: Update,
    tensors: Vec<Tensor<1>>,
    offset: usize,
    gradient: Tensor<1>,
) -> Vec<Tensor<1>> {
    let (dims, count) = (tensors[0].dims(), tensors.len());
    let in_place = |at| Output { overwrites: vec![at], ..Output::new(&dims, Storage::RowMajor) };
    let needs = || Needs {
        access: vec![Access::RowMajor; count + 1],
        outputs: (0..count).map(in_place).collect(),
        ..Default::default()
    };
    let kernel = |mut inputs: Vec<Raw>| {
        let gradient = any_rank(inputs.remove(count));
        let updated = step(update, inputs.into_iter().map(any_rank).collect(), offset, gradient);
        updated.into_iter().map(Tensor::into_dispatch).collect()
    };
    let inputs = tensors.into_iter().chain([gradient]).map(Tensor::into_dispatch).collect();
    device::launch_many(inputs, needs, kernel).into_iter().map(any_rank).collect()
}

fn step(
    update: Update,
    tensors: Vec<Tensor<1>>,
    offset: usize,
    gradient: Tensor<1>,
) -> Vec<Tensor<1>> {
    let (gradient, mut tensors) =
        (Dense::of(gradient), tensors.into_iter().map(Dense::of).collect::<Vec<_>>());
    let gradient = gradient.values();
    let mut chunks: Vec<_> = tensors
        .iter_mut()
        .map(|tensor| tensor.values_mut()[offset..][..gradient.len()].chunks_mut(CHUNK))
        .collect();
    let tasks = gradient.chunks(CHUNK).map(|gradient| {
        let mut next = chunks.iter_mut().flat_map(Iterator::next);
        (gradient, [(); 3].map(|()| next.next().unwrap_or_default()))
    });
    tasks::each(gradient.len(), tasks, |(gradient, state)| of_chunk(update, gradient, state));
    tensors.into_iter().map(Dense::into_tensor).collect()
}

vectorized! {
    /// Moments that the rule does not have are empty.
    fn of_chunk<'a, S>(simd, update: Update, gradient: &'a [f32], state: [&'a mut [f32]; 3]) {
        let [weight, first, second] = state;
        match update {
            Update::Sgd { rate, .. } if first.is_empty() => {
                for (weight, gradient) in weight.iter_mut().zip(gradient) {
                    *weight -= rate as f32 * gradient;
                }
            }
            Update::Sgd { rate, momentum } => {
                for ((weight, velocity), gradient) in weight.iter_mut().zip(first).zip(gradient) {
                    *velocity = momentum as f32 * *velocity + gradient;
                    *weight -= rate as f32 * *velocity;
                }
            }
            Update::Adam { rate, betas: [b1, b2], epsilon, shrink } => {
                let (keep_first, take_first) = (simd.splat_f32s(b1 as f32), simd.splat_f32s((1.0 - b1) as f32));
                let (keep_second, take_second) = (simd.splat_f32s(b2 as f32), simd.splat_f32s((1.0 - b2) as f32));
                let (rate, epsilon) = (simd.splat_f32s(-rate as f32), simd.splat_f32s(epsilon as f32));
                let shrink = simd.splat_f32s(shrink as f32);
                for at in (0..gradient.len()).step_by(S::F32_LANES) {
                    let g = load(simd, &gradient[at..]);
                    let m = simd.mul_add_e_f32s(keep_first, load(simd, &first[at..]), simd.mul_f32s(take_first, g));
                    let squared = simd.mul_f32s(take_second, simd.mul_f32s(g, g));
                    let v = simd.mul_add_e_f32s(keep_second, load(simd, &second[at..]), squared);
                    let direction = simd.div_f32s(m, simd.add_f32s(simd.sqrt_f32s(v), epsilon));
                    let w = simd.mul_add_e_f32s(rate, direction, simd.mul_f32s(shrink, load(simd, &weight[at..])));
                    store(simd, &mut first[at..], m);
                    store(simd, &mut second[at..], v);
                    store(simd, &mut weight[at..], w);
                }
            }
        }
    }
}
