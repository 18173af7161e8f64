//! Walks the pooling windows of a channels-last tensor.

use crate::fused::window::Window;
use crate::shape::{channels_last_strides, offsets};
use std::ops::Range;

/// Windows that cover the input exactly once. Those that the input's edge cuts, or that the
/// stride skips, have no output.
pub(super) struct Windows {
    pub channels: usize,
    /// Offsets within a whole window.
    pub taps: Vec<usize>,
    input: [usize; 4],
    output: [usize; 4],
    kernel: [usize; 4],
    grid: [usize; 4],
    strides: [usize; 4],
}

/// Windows side by side, all whole or all cut alike.
pub(super) struct Run {
    pub count: usize,
    pub input: usize,
    /// From one window to the next.
    pub step: usize,
    pub output: Option<usize>,
    pub extent: [usize; 4],
}

impl Windows {
    pub fn new(window: &Window, mut dims: [usize; 5]) -> Self {
        let channels = dims[1];
        if *window == Window::NONE {
            dims = [1, channels, 1, 1, dims.iter().product::<usize>() / channels];
        }
        let positions =
            |[batch, _, depth, height, width]: [usize; 5]| [batch, depth, height, width];
        let (input, strides) = (positions(dims), positions(channels_last_strides(dims)));
        let kernel = [1, window.kernel[0], window.kernel[1], window.kernel[2]];
        let mut taps = Vec::new();
        offsets(&mut taps, kernel, strides);
        let grid = std::array::from_fn(|axis| input[axis].div_ceil(kernel[axis]));
        Self {
            channels,
            taps,
            input,
            output: positions(window.output(dims)),
            kernel,
            grid,
            strides,
        }
    }

    pub fn count(&self) -> usize {
        self.grid.iter().product()
    }

    pub fn input_len(&self) -> usize {
        self.input.iter().product::<usize>() * self.channels
    }

    pub fn output_len(&self) -> usize {
        self.output.iter().product::<usize>() * self.channels
    }

    pub fn floats(&self) -> usize {
        self.taps.len() * self.channels
    }

    /// Takes the first run off `range`.
    pub fn next_run(&self, range: &mut Range<usize>) -> Option<Run> {
        if range.start >= range.end {
            return None;
        }
        let (mut at, mut rest) = ([0; 4], range.start);
        for axis in (0..4).rev() {
            (rest, at[axis]) = (rest / self.grid[axis], rest % self.grid[axis]);
        }
        let count = self.output[3].saturating_sub(at[3]).clamp(1, range.len());
        range.start += count;
        let is_whole = (0..4).all(|axis| at[axis] < self.output[axis]);
        let output = (0..4).fold(0, |index, axis| index * self.output[axis] + at[axis]);
        Some(Run {
            count,
            input: (0..4).map(|axis| at[axis] * self.kernel[axis] * self.strides[axis]).sum(),
            step: self.kernel[3] * self.channels,
            output: is_whole.then_some(output * self.channels),
            extent: std::array::from_fn(|axis| {
                self.kernel[axis].min(self.input[axis] - at[axis] * self.kernel[axis])
            }),
        })
    }

    /// Offsets within a window of a run that has no output.
    pub fn cut_taps(&self, run: &Run, taps: &mut Vec<usize>) {
        offsets(taps, run.extent, self.strides);
    }
}
