//! An optimizer's whole step in one pass over the weight and its state.

use super::rule::{Update, least_root};
use crate::cpu::flat::{Flat, PIECE};
use crate::cpu::math::clamp;
use crate::cpu::tasks;
use crate::cpu::values::{Room, widening};
use crate::cpu::vector::{load, store, vectorized};
use crate::device::{self, Access, Needs, Output, Storage};
use crate::raw::{Raw, any_rank};
use crate::shape::pieces;
use burn::tensor::{DType, Tensor};

const CHUNK: usize = 1 << 15;

/// In one allocation, where Burn's takes two.
pub(super) fn zeros_like(tensor: &Tensor<1>) -> Tensor<1> {
    let (dims, dtype) = (tensor.dims(), tensor.dtype());
    let needs = || Output::new(&dims, Storage::RowMajor).into();
    // SAFETY: it begins as zeros.
    let zeros = |_| unsafe { Room::zeroed(dims[0], dtype).into_raw(&dims, Storage::RowMajor) };
    any_rank(device::launch_one([tensor.clone().into_dispatch()], needs, zeros))
}

pub(super) fn apply(
    update: Update,
    tensors: Vec<Tensor<1>>,
    offset: usize,
    gradient: Tensor<1>,
) -> Vec<Tensor<1>> {
    let (dims, count) = (tensors[0].dims(), tensors.len());
    let scratch = (count as u64 + 1) * widening(gradient.dtype(), gradient.dims()[0], PIECE);
    let in_place = |at| Output { overwrites: vec![at], ..Output::new(&dims, Storage::RowMajor) };
    let needs = || Needs {
        access: vec![Access::RowMajor; count + 1],
        scratch,
        outputs: (0..count).map(in_place).collect(),
        ..Default::default()
    };
    let kernel = |inputs: Vec<Raw>| {
        let mut tensors = Vec::from_iter(inputs.into_iter().map(Flat::row_major));
        let gradient = tensors.remove(count);
        step(update, &mut tensors, offset, &gradient);
        tensors.into_iter().map(Flat::into_raw).collect()
    };
    let inputs = tensors.into_iter().chain([gradient]).map(Tensor::into_dispatch).collect();
    device::launch_many(inputs, needs, kernel).into_iter().map(any_rank).collect()
}

fn step(update: Update, tensors: &mut [Flat], offset: usize, gradient: &Flat) {
    let dtype = gradient.dtype();
    assert!(tensors.iter().all(|own| own.dtype() == dtype), "tensors of one op must share a type");
    let (root, piece) = (least_root(dtype), if dtype == DType::F32 { CHUNK } else { PIECE });
    let slots = Vec::from_iter(tensors.iter_mut().map(Flat::slots));
    tasks::each(gradient.len(), pieces(gradient.len(), piece), |own| {
        let with = |at: usize, change: &mut dyn FnMut(&mut [f32])| match slots.get(at) {
            // SAFETY: each task has its own piece of tensors, which are initialised.
            Some(slots) => unsafe { slots.change(offset + own.start, own.len(), change) },
            None => change(&mut []),
        };
        gradient.read(own.start, own.len(), |gradient| {
            with(0, &mut |weight| {
                with(1, &mut |first| {
                    with(2, &mut |second| of_chunk(update, root, gradient, [weight, first, second]))
                })
            })
        });
    });
}

vectorized! {
    /// Moments that the rule does not have are empty. With a `least_root`, the second is stored as its root.
    fn of_chunk<'a, S>(simd, update: Update, least_root: Option<f32>, gradient: &'a [f32], state: [&'a mut [f32]; 3]) {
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
                    let old = load(simd, &second[at..]);
                    let old = if least_root.is_some() { simd.mul_f32s(old, old) } else { old };
                    let v = simd.mul_add_e_f32s(keep_second, old, squared);
                    let root = simd.sqrt_f32s(v);
                    let direction = simd.div_f32s(m, simd.add_f32s(root, epsilon));
                    let v = match least_root {
                        Some(least) => clamp(simd, root, least, f32::INFINITY),
                        None => v,
                    };
                    let w = simd.mul_add_e_f32s(rate, direction, simd.mul_f32s(shrink, load(simd, &weight[at..])));
                    store(simd, &mut first[at..], m);
                    store(simd, &mut second[at..], v);
                    store(simd, &mut weight[at..], w);
                }
            }
        }
    }
}
