//! The GPU kernel of Adam with 8-bit moments.

use super::Update;
#[cfg(feature = "cubecl")]
use crate::device::gpu::{prelude::*, views::writable};
use crate::device::{GpuKernel, Needs};
use crate::raw::Raw;

impl GpuKernel for Update {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Self::needs(inputs)
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [weight, state, gradient] = crate::raw::exactly(inputs);
        let (weight, state) = (writable(weight), writable(state));
        let (views, len) = (
            Views::new(crate::device::Storage::RowMajor, 1, [&weight, &state, &gradient]),
            weight.meta.num_elements(),
        );
        let super::Factors { moments: [first, second], shrink, rate, epsilon, .. } = self.factors;
        kernels::lean_adam_8bit::launch(
            &views.client,
            views.blocks(len.div_ceil(super::BLOCK)),
            CubeDim::new_1d(super::BLOCK as u32 / 2),
            views.address_type,
            views.of(&weight),
            views.of(&state),
            views.of(&gradient),
            len,
            self.step,
            first[0] as f32,
            first[1] as f32,
            second[0] as f32,
            second[1] as f32,
            shrink as f32,
            rate as f32,
            epsilon as f32,
            self.most_ratio,
            element_type(&weight),
        );
        vec![weight, state]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use super::super::{
        BLOCK, BLOCK_WORDS, LEAST_ROOT, LEVELS_PER_DOUBLING, LOWEST_LEVEL, RATIO_LEVELS,
    };
    use crate::device::gpu::{prelude::*, random::mix};

    /// The natural logarithm of the factor between two levels.
    const LEVEL: f32 = std::f32::consts::LN_2 / LEVELS_PER_DOUBLING;

    /// A block of threads has a block of the weight, and each thread has the two values of one word.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_adam_8bit<F: Float>(
        mut weight: LinearViewMut<'_, F>,
        mut state: LinearViewMut<'_, u32>,
        gradient: LinearView<'_, F>,
        len: usize,
        step: u32,
        old_first: f32,
        new_first: f32,
        old_second: f32,
        new_second: f32,
        shrink: f32,
        rate: f32,
        epsilon: f32,
        most_ratio: f32,
        #[define(F)] _dtype: ElemType,
    ) {
        let thread = usize::cast_from(UNIT_POS);
        let start = CUBE_POS * BLOCK + 2 * thread;
        let scale_at = CUBE_POS * BLOCK_WORDS;
        let mut firsts = Array::<f32>::new(2usize);
        let mut roots = Array::<f32>::new(2usize);
        let mut own_largest = f32::new(LEAST_ROOT);
        #[unroll]
        for half in 0..2usize {
            firsts[half] = 0.0f32;
            roots[half] = 0.0f32;
            if start + half < len {
                let code = state.read(scale_at + 1 + thread) >> comptime!(16 * half as u32);
                let level = f32::reinterpret(state.read(scale_at)) - f32::cast_from(code & 255u32);
                let root = select(step == 1, 0.0f32, (level * LEVEL).exp());
                let ratio = (f32::cast_from((code >> 8) & 127u32)
                    - f32::cast_from((code >> 8) & 128u32))
                    / RATIO_LEVELS;
                let slope = f32::cast_from(gradient.read(start + half));
                firsts[half] =
                    old_first * ratio * ratio.abs() * most_ratio * root + new_first * slope;
                roots[half] = (old_second * root * root + new_second * slope * slope).sqrt();
                let value = shrink * f32::cast_from(weight.read(start + half))
                    - rate * firsts[half] / (roots[half] + epsilon);
                weight.write(start + half, F::cast_from(value));
                own_largest = own_largest.max(roots[half]);
            }
        }
        let mut largest = Shared::<[f32]>::new_slice(comptime!(BLOCK / 2));
        largest[thread] = own_largest;
        sync_cube();
        #[unroll]
        for round in 0..comptime!((BLOCK / 2).ilog2() as usize) {
            let distance = comptime!((BLOCK / 4) >> round);
            if thread < distance {
                largest[thread] = largest[thread].max(largest[thread + distance]);
            }
            sync_cube();
        }
        if start < len {
            let top = (largest[0].ln() / LEVEL).ceil();
            let mut word = 0u32;
            #[unroll]
            for half in 0..2usize {
                let random = mix(u32::cast_from(start + half) ^ mix(step));
                let below = top - roots[half].max(LEAST_ROOT).ln() / LEVEL;
                let level = (below + f32::cast_from(random & 65535u32) / 65536.0)
                    .clamp(0.0, LOWEST_LEVEL)
                    .floor();
                let ratio = firsts[half] / (((top - level) * LEVEL).exp() * most_ratio);
                let size = u32::cast_from(
                    (ratio.abs().sqrt() * RATIO_LEVELS + f32::cast_from(random >> 16) / 65536.0)
                        .min(RATIO_LEVELS)
                        .floor(),
                );
                let signed = select(ratio < 0.0, 256u32 - size, size) & 255u32;
                word |= (u32::cast_from(level) | (signed << 8)) << comptime!(16 * half as u32);
            }
            state.write(scale_at + 1 + thread, word);
            if thread == 0 {
                state.write(scale_at, u32::reinterpret(top));
            }
        }
    }
}
