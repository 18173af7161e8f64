//! The fused op with a pool whose windows tile the input.

use super::kernels::{Affine, Pass};
use super::windows::Windows;
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::flat::Flat;
use crate::cpu::sums::{self, TASK, totals};
use crate::cpu::tasks::{self, Shared};
use crate::fused::window::Window;
use crate::raw::Raw;
use crate::shape::pieces;
use std::ops::Range;

pub(super) struct Tiles<'a> {
    windows: Windows,
    affine: &'a Affine,
    relu: bool,
}

/// The bytes that [`Tiles::sums`] uses as workspace.
pub(super) fn scratch(window: &Window, input: [usize; 5]) -> u64 {
    let windows = Windows::new(window, input);
    sums::scratch(windows.count(), windows.floats(), input[1])
}

impl<'a> Tiles<'a> {
    pub fn new(window: &Window, input: [usize; 5], affine: &'a Affine, relu: bool) -> Self {
        Self { windows: Windows::new(window, input), affine, relu }
    }

    fn pass(&'a self, input: Shared<'a>) -> Pass<'a> {
        Pass::new(&self.windows, self.affine, self.relu, input)
    }

    fn in_tasks(&self, run: impl Fn(Range<usize>) + Sync) {
        let (count, floats) = (self.windows.count(), self.windows.floats());
        tasks::each(count * floats, pieces(count, TASK / floats), run);
    }

    pub fn forward(&self, x: &Flat) -> Buffer {
        let mut y = Unwritten::new(self.windows.output_len());
        let (input, output) = (Shared::read_only(x.values()), y.shared());
        // SAFETY: each task has its own windows.
        self.in_tasks(|range| unsafe { self.pass(input).forward(range, output) });
        // SAFETY: each whole window has written its output.
        unsafe { y.written() }
    }

    /// By channel, the gradient that reaches the maxima, and that times `x − mean`.
    pub fn sums(&self, x: &Flat, gradient: &Flat) -> [Vec<f64>; 2] {
        let [input, gradient] = [x, gradient].map(|flat| Shared::read_only(flat.values()));
        // SAFETY: the tensors are only read.
        let sum = |range, sums: &mut [f32]| unsafe { self.pass(input).sums(range, gradient, sums) };
        totals(self.windows.count(), self.windows.floats(), self.windows.channels, sum)
    }

    pub fn backward(&self, x: Flat, gradient: &Flat, [slope, level]: &[Vec<f32>; 2]) -> Raw {
        let gradient = Shared::read_only(gradient.values());
        // SAFETY: each task has its own windows. Whole and cut, they cover the input.
        unsafe {
            x.replace(|input, target| {
                self.in_tasks(|range| {
                    self.pass(input).backward(range, gradient, [slope, level], target)
                })
            })
        }
    }
}
