//! Each line of the output is a blend of some lines of the input, which is then mapped along its width.

use super::table::{Map, Table};
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::vector::{fill, load, padded, store, vectorized};
use crate::cpu::{flat::Flat, half::largest_part, tasks};
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{DynTensor, Raw, any_rank, exactly};
use crate::shape::elements;
use burn::tensor::DType;
use std::mem::MaybeUninit;

#[derive(Clone, Copy)]
pub(super) struct Resampling {
    pub maps: [Map; 3],
    pub input: [usize; 5],
    pub output: [usize; 5],
}

struct Kernel {
    resampling: Resampling,
    output: Vec<usize>,
    is_backward: bool,
}

impl CpuKernel for Kernel {
    fn needs(&self, _: &[Raw]) -> Needs {
        Needs {
            access: vec![Access::Packed],
            scratch: self.resampling.scratch(self.is_backward) as u64,
            ..Output::new(&self.output, Storage::AsFirst).into()
        }
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [x] = exactly(inputs).map(Flat::packed);
        vec![self.resampling.of_values(&x, self.is_backward).into_raw(&self.output, x.storage())]
    }
}

struct Lines<'a> {
    tables: [Table; 3],
    source: &'a [f32],
    /// The spatial axes of the source and of the target.
    from: &'a [usize],
    to: &'a [usize],
    /// The floats at each position.
    depth: usize,
}

impl Resampling {
    fn sizes(&self, axis: usize) -> [usize; 2] {
        [self.input[2 + axis], self.output[2 + axis]]
    }

    fn workers(&self) -> usize {
        tasks::workers(2 * (elements(self.input) + elements(self.output)))
    }

    /// Floats of a blended line, with room for all channels.
    fn blend_len(&self, is_backward: bool) -> usize {
        let source = if is_backward { self.output } else { self.input };
        if [self.sizes(0), self.sizes(1)] == [[1; 2]; 2] {
            0
        } else {
            padded(source[1] * source[4])
        }
    }

    pub fn scratch(&self, is_backward: bool) -> usize {
        let tables = (0..3).map(|axis| Table::bytes(self.maps[axis], self.sizes(axis)));
        let tables = tables.map(|[own, transposed]| own + if is_backward { transposed } else { 0 });
        tables.sum::<usize>() + self.workers() * self.blend_len(is_backward) * size_of::<f32>()
    }

    /// Whether its scratch is small beside the tensors. That also keeps a table's numbers within 32 bits.
    pub fn pays(&self, dtype: DType) -> bool {
        let bytes = dtype.size() * elements(self.input).min(elements(self.output));
        let len = elements(self.input).max(elements(self.output));
        let is_plane_small = len / (self.input[0] * self.input[1]) <= 3 * largest_part(len);
        self.scratch(false).max(self.scratch(true)) <= (bytes / 4).clamp(1 << 19, 1 << 30)
            && (dtype == DType::F32 || is_plane_small)
    }

    pub fn run(self, x: DynTensor, dims: &[usize], is_backward: bool) -> DynTensor {
        any_rank(
            Kernel { resampling: self, output: dims.to_vec(), is_backward }
                .launch_one([x.into_dispatch()]),
        )
    }

    fn of_values(&self, x: &Flat, is_backward: bool) -> Buffer {
        let (from, to) =
            if is_backward { (self.output, self.input) } else { (self.input, self.output) };
        assert_eq!(x.values().len(), elements(from));
        let forward = [0, 1, 2].map(|axis| Table::new(self.maps[axis], self.sizes(axis)));
        let lines = Lines {
            tables: if is_backward {
                [0, 1, 2].map(|axis| forward[axis].transposed(to[2 + axis]))
            } else {
                forward
            },
            source: x.values(),
            from: &from[2..],
            to: &to[2..],
            depth: if x.storage() == Storage::ChannelsLast { from[1] } else { 1 },
        };
        let (mut y, line) = (Unwritten::new(elements(to)), to[4] * lines.depth);
        let at_once = (1usize << 14).div_ceil(line.max(from[4] * lines.depth));
        let mut blends = Vec::from_iter(
            (0..self.workers()).map(|_| Buffer::scratch(self.blend_len(is_backward))),
        );
        let tasks = y.slots().chunks_mut(at_once * line).enumerate();
        tasks::with_scratch(&mut blends, tasks, |blend, (task, out)| {
            write(&lines, task * at_once, blend, out)
        });
        // SAFETY: each line writes all its positions.
        unsafe { y.written() }
    }
}

/// The commonest lengths are spelled out, since a loop's bookkeeping would take longer than they do.
#[inline(always)]
fn weighed(weights: &[f32], values: &[f32]) -> f32 {
    match (weights, values) {
        ([a], [x, ..]) => a * x,
        ([a, b], [x, y, ..]) => a * x + b * y,
        ([a, b, c], [x, y, z, ..]) => a * x + b * y + c * z,
        ([a, b, c, d], [x, y, z, w, ..]) => (a * x + b * y) + (c * z + d * w),
        _ => weights.iter().zip(values).map(|(weight, value)| weight * value).sum(),
    }
}

vectorized! {
    /// Writes the lines from `first` on.
    fn write<'a, S>(simd, lines: &'a Lines<'a>, first: usize, blend: &'a mut [f32], out: &'a mut [MaybeUninit<f32>]) {
        let (Lines { tables, from, to, depth, .. }, len) = (lines, lines.from[2] * lines.depth);
        // Counted along, since dividing would take longer than a short line does.
        let mut next = [first / (to[0] * to[1]), first / to[1] % to[0], first % to[1]];
        for out in out.chunks_mut(to[2] * depth) {
            let [volume, plane, row] = next;
            next = match (plane + 1 < to[0], row + 1 < to[1]) {
                (_, true) => [volume, plane, row + 1],
                (true, false) => [volume, plane + 1, 0],
                (false, false) => [volume + 1, 0, 0],
            };
            let ((planes, of_planes), (rows, of_rows)) = (tables[0].row(plane), tables[1].row(row));
            let start = |plane: usize, row: usize| ((volume * from[0] + plane) * from[1] + row) * len;
            let (source, factor) = if let ([of_plane], [of_row]) = (of_planes, of_rows) {
                (&lines.source[start(planes.start, rows.start)..], of_plane * of_row)
            } else if let ([of_plane], [a, b]) = (of_planes, of_rows) {
                // Whole vectors are read where the tensor goes on, and their extra lanes are not used.
                let upper = &lines.source[start(planes.start, rows.start)..];
                let lower = &upper[len..];
                let (a, b) = (simd.splat_f32s(*a), simd.splat_f32s(*b));
                for at in (0..len).step_by(S::F32_LANES) {
                    let sum = simd.mul_add_e_f32s(a, load(simd, &upper[at..]), simd.mul_f32s(b, load(simd, &lower[at..])));
                    store(simd, &mut blend[at..], sum);
                }
                (&*blend, *of_plane)
            } else {
                blend[..len].fill(0.0);
                for (plane, of_plane) in planes.zip(of_planes) {
                    for (row, of_row) in rows.clone().zip(of_rows) {
                        for (sum, value) in blend[..len].iter_mut().zip(&lines.source[start(plane, row)..]) {
                            *sum += of_plane * of_row * value;
                        }
                    }
                }
                (&*blend, 1.0)
            };
            if tables[2].is_identity {
                for (slot, value) in out.iter_mut().zip(source) {
                    slot.write(value * factor);
                }
                continue;
            }
            if *depth == 1 {
                for (slot, (first, weights)) in out.iter_mut().zip(tables[2].all()) {
                    slot.write(factor * weighed(weights, &source[first..]));
                }
                continue;
            }
            for (position, (first, weights)) in tables[2].all().enumerate() {
                for c in (0..*depth).step_by(S::F32_LANES) {
                    let mut sum = simd.splat_f32s(0.0);
                    for (at, weight) in (first..).zip(weights) {
                        sum = simd.mul_add_e_f32s(simd.splat_f32s(weight * factor), load(simd, &source[at * depth + c..]), sum);
                    }
                    // Lanes that run into later positions are overwritten by those.
                    fill(simd, &mut out[position * depth + c..], sum);
                }
            }
        }
    }
}
