//! Cuts a convolution's positions and weights into tasks.

use crate::conv::geometry::Geometry;
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::copy::{self, Axis};
use crate::cpu::{matmul::PANEL, tasks};
use crate::shape::{elements, of_rank, pieces};
use burn::tensor::Tensor;
use std::ops::Range;

/// A box in a grid of four axes.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub origin: [usize; 4],
    pub extent: [usize; 4],
}

/// A grid cut into boxes of one size.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    grid: [usize; 4],
    pub extent: [usize; 4],
}

impl Tiling {
    /// The largest boxes of at most `most` cells that `fit`, or single cells. Outer axes are cut first.
    pub fn new(grid: [usize; 4], most: usize, fit: impl Fn([usize; 4]) -> bool) -> Self {
        Self::capped(grid, grid, most, fit)
    }

    /// With a bound on each axis.
    pub fn capped(
        grid: [usize; 4],
        caps: [usize; 4],
        mut most: usize,
        fit: impl Fn([usize; 4]) -> bool,
    ) -> Self {
        let evenly = |axis: usize, most: usize| grid[axis].div_ceil(grid[axis].div_ceil(most));
        let widest: [usize; 4] = std::array::from_fn(|axis| evenly(axis, caps[axis]));
        loop {
            let extent = std::array::from_fn(|axis| {
                let inner: usize = widest[axis + 1..].iter().product();
                evenly(axis, (most / inner).clamp(1, widest[axis]))
            });
            let cells: usize = extent.iter().product();
            if cells == 1 || fit(extent) {
                return Self { grid, extent };
            }
            most = cells - cells.div_ceil(8);
        }
    }

    pub fn cells(&self) -> usize {
        self.extent.iter().product()
    }

    pub fn count(&self) -> usize {
        (0..4).map(|axis| self.grid[axis].div_ceil(self.extent[axis])).product()
    }

    pub fn tile(&self, mut index: usize) -> Tile {
        let mut tile = Tile { origin: [0; 4], extent: self.extent };
        for axis in (0..4).rev() {
            let parts = self.grid[axis].div_ceil(self.extent[axis]);
            tile.origin[axis] = index % parts * self.extent[axis];
            tile.extent[axis] = self.extent[axis].min(self.grid[axis] - tile.origin[axis]);
            index /= parts;
        }
        tile
    }
}

/// The strides of a dense box with `width` floats to a cell.
pub(super) fn dense_strides(extent: [usize; 4], width: usize) -> [usize; 4] {
    std::array::from_fn(|axis| extent[axis + 1..].iter().product::<usize>() * width)
}

/// A weight read as `[to, from, depth, height, width]`: as stored, or with the channels swapped
/// for the input's gradient.
#[derive(Clone, Copy)]
pub(super) struct Filter<'a> {
    pub values: &'a [f32],
    pub per_to: usize,
    pub per_from: usize,
}

impl<'a> Filter<'a> {
    pub fn of_group(
        weight: &'a [f32],
        geometry: &Geometry,
        group: usize,
        is_swapped: bool,
    ) -> Self {
        let (per_input, per_group) = (geometry.taps(), weight.len() / geometry.groups);
        let per_output = geometry.weight()[1] * per_input;
        let (per_to, per_from) =
            if is_swapped { (per_input, per_output) } else { (per_output, per_input) };
        Self { values: &weight[group * per_group..][..per_group], per_to, per_from }
    }

    /// Writes the weights from one channel to the channels `to`, as a row for each of nine taps.
    pub fn nine_taps(&self, to: Range<usize>, from: usize, first: usize, rows: &mut [f32]) {
        let source = &self.values[to.start * self.per_to + from * self.per_from + first..];
        let columns = Axis { len: to.len(), from: self.per_to, to: 1 };
        let taps = Axis { len: 9, from: 1, to: rows.len() / 9 };
        copy::plane(source, rows, taps, columns);
    }

    /// Writes one tap's weights as a row of `width` for each of `from`, with zeros after the channels `to`.
    pub fn one_tap(&self, to: &Range<usize>, from: &Range<usize>, tap: usize, rows: &mut [f32]) {
        let width = rows.len() / from.len();
        if to.len() < width {
            rows.fill(0.0);
        }
        let source = &self.values[to.start * self.per_to + from.start * self.per_from + tap..];
        let columns = Axis { len: to.len(), from: self.per_to, to: 1 };
        copy::plane(
            source,
            rows,
            Axis { len: from.len(), from: self.per_from, to: width },
            columns,
        );
    }
}

/// One task of a weight gradient: some channels, summed over some tiles.
pub(super) struct Share {
    pub outputs: Range<usize>,
    /// In the input tensor.
    pub inputs: Range<usize>,
    pub tiles: Range<usize>,
    /// Where this task's first weight lies, and how far apart its output channels are.
    pub start: usize,
    pub per_output: usize,
}

/// How a weight gradient is shared out. With too few blocks of channels for the threads, each
/// thread also takes a part of the positions and sums into its own copy of the gradient.
pub(super) struct Shares {
    geometry: Geometry,
    inputs_at_once: usize,
    tiles: usize,
    copies: usize,
}

impl Shares {
    pub fn new(
        geometry: &Geometry,
        inputs_at_once: usize,
        tiles: usize,
        workers: usize,
        workspace: usize,
    ) -> Self {
        let [outputs, inputs, ..] = geometry.weight();
        let panels = geometry.groups * (outputs / geometry.groups).div_ceil(PANEL);
        let blocks = panels * inputs.div_ceil(inputs_at_once);
        let is_balanced = blocks.is_multiple_of(workers) || blocks >= 4 * workers;
        let copies = if is_balanced {
            1
        } else {
            workers.min(tiles).min(workspace / elements(geometry.weight()))
        };
        Self { geometry: *geometry, inputs_at_once, tiles, copies: copies.max(1) }
    }

    pub fn scratch(&self) -> usize {
        if self.copies > 1 { self.copies * elements(self.geometry.weight()) } else { 0 }
    }

    /// # Safety
    ///
    /// `sum` must write every weight of its share, at `start + output · per_output + input · taps + tap`.
    pub unsafe fn run<S: Send, const D: usize>(
        &self,
        scratch: &mut [S],
        sum: impl Fn(&mut S, &Share, tasks::Shared) + Sync,
    ) -> Tensor<D> {
        let Self { geometry, inputs_at_once, tiles, copies } = *self;
        let ([_, inputs, ..], len) = (geometry.weight(), elements(geometry.weight()));
        let (outputs, taps) = (geometry.channels_out / geometry.groups, geometry.taps());
        let mut shares = Vec::new();
        for (copy, group) in
            (0..copies).flat_map(|copy| (0..geometry.groups).map(move |group| (copy, group)))
        {
            for to in pieces(outputs, PANEL) {
                shares.extend(pieces(inputs, inputs_at_once).map(|from| Share {
                    outputs: group * outputs + to.start..group * outputs + to.end,
                    inputs: group * inputs + from.start..group * inputs + from.end,
                    tiles: copy * tiles / copies..(copy + 1) * tiles / copies,
                    start: copy * len + ((group * outputs + to.start) * inputs + from.start) * taps,
                    per_output: inputs * taps,
                }));
            }
        }
        let mut all = Unwritten::new(copies * len);
        let target = all.shared();
        tasks::with_scratch(scratch, shares.iter(), |scratch, share| sum(scratch, share, target));
        // SAFETY: the shares cover each copy.
        let mut all = unsafe { all.written() };
        if copies > 1 {
            let mut total = Buffer::zeroed(len);
            for copy in all.chunks(len) {
                total.iter_mut().zip(copy).for_each(|(total, part)| *total += part);
            }
            all = total;
        }
        all.into_row_major(of_rank(geometry.weight()))
    }
}
