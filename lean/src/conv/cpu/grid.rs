//! The positions and taps of a convolution's pass, which is one or several correlations.

use super::tiles::{Tile, dense_strides};
use crate::conv::geometry::{Axis, Geometry, Pass};
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::{vector::LANES, view::View};
use crate::shape::{channels_last_strides, elements};
use std::ops::Range;

/// One axis of a correlation: position `p` reads `p · step + offset` for each tap, and is written
/// at `first + p · every`.
#[derive(Clone)]
pub(super) struct Sweep {
    count: usize,
    pub step: usize,
    /// Offsets in rising order, each with its index in the kernel.
    pub taps: Vec<(isize, usize)>,
    first: usize,
    every: usize,
}

impl Sweep {
    fn forward(axis: &Axis) -> Self {
        let taps =
            (0..axis.kernel).map(|k| ((k * axis.dilation) as isize - axis.padding, k)).collect();
        Self { count: axis.output, step: axis.stride, taps, first: 0, every: 1 }.within(axis.input)
    }

    /// Under a stride, inputs fall into classes that each meet only some of the taps.
    fn backward(axis: &Axis) -> Vec<Self> {
        let stride = axis.stride as isize;
        let class = |first: usize| {
            let distance = |k: usize| first as isize + axis.padding - (k * axis.dilation) as isize;
            let met = (0..axis.kernel).rev().filter(|k| distance(*k) % stride == 0);
            let taps = met.map(|k| (distance(k) / stride, k)).collect();
            Self {
                count: (axis.input - first).div_ceil(axis.stride),
                step: 1,
                taps,
                first,
                every: axis.stride,
            }
        };
        (0..axis.stride.min(axis.input))
            .map(class)
            .filter(|class: &Self| !class.taps.is_empty())
            .map(|class| class.within(axis.output))
            .collect()
    }

    /// Without the taps that meet only the padding around `len` inputs. One always stays.
    fn within(mut self, len: usize) -> Self {
        let (any, last) = (self.taps[0], ((self.count - 1) * self.step) as isize);
        self.taps.retain(|(offset, _)| (-last..len as isize).contains(offset));
        if self.taps.is_empty() {
            self.taps.push(any);
        }
        self
    }

    /// The taps of a position that meet these inputs, and the next position for which they are others.
    pub fn meeting(&self, position: usize, inputs: &Range<isize>) -> (Range<usize>, usize) {
        let place = (position * self.step) as isize;
        let [first, end] = [inputs.start, inputs.end]
            .map(|bound| self.taps.partition_point(|(offset, _)| place + offset < bound));
        let change = |bound: isize, tap: usize| match tap {
            0 => usize::MAX,
            _ => ((bound - self.taps[tap - 1].0) as usize).div_ceil(self.step),
        };
        (first..end, change(inputs.start, first).min(change(inputs.end, end)))
    }

    /// Of each tap from the first.
    pub fn distances(&self) -> impl Iterator<Item = usize> {
        self.taps.iter().map(|(offset, _)| (offset - self.taps[0].0) as usize)
    }

    /// The distances' remainders by the step, each once and in rising order.
    pub fn phases(&self) -> Vec<usize> {
        let mut phases = Vec::from_iter(self.distances().map(|distance| distance % self.step));
        phases.sort_unstable();
        phases.dedup();
        phases
    }

    /// Inputs under `count` positions.
    fn reach(&self, count: usize) -> usize {
        (count - 1) * self.step + (self.taps[self.taps.len() - 1].0 - self.taps[0].0) as usize + 1
    }
}

/// The positions and taps of a correlation.
pub(crate) struct Grid {
    batch: usize,
    pub(super) sweeps: [Sweep; 3],
    kernel: [usize; 3],
}

/// Those of each pass.
pub(crate) type Grids<'a> = [&'a [Grid]; 3];

impl Grid {
    pub fn of_pass(geometry: &Geometry, pass: Pass) -> Vec<Self> {
        if pass == Pass::InputGradient {
            Self::backward(geometry)
        } else {
            vec![Self::forward(geometry)]
        }
    }

    pub fn forward(geometry: &Geometry) -> Self {
        Self::new(geometry, geometry.axes.each_ref().map(Sweep::forward))
    }

    pub fn backward(geometry: &Geometry) -> Vec<Self> {
        let [depths, heights, widths] = geometry.axes.each_ref().map(Sweep::backward);
        let mut grids = Vec::new();
        for (depth, height) in depths.iter().flat_map(|d| heights.iter().map(move |h| (d, h))) {
            let grid =
                |width: &Sweep| Self::new(geometry, [depth, height, width].map(Sweep::clone));
            grids.extend(widths.iter().map(grid));
        }
        grids
    }

    fn new(geometry: &Geometry, sweeps: [Sweep; 3]) -> Self {
        Self { batch: geometry.batch, sweeps, kernel: geometry.axes.map(|axis| axis.kernel) }
    }

    pub fn counts(&self) -> [usize; 4] {
        let [depth, height, width] = self.sweeps.each_ref().map(|sweep| sweep.count);
        [self.batch, depth, height, width]
    }

    pub fn tap_count(&self) -> usize {
        self.sweeps.iter().map(|sweep| sweep.taps.len()).product()
    }

    /// Vector operations, roughly.
    pub fn work(&self, from: usize, to: usize) -> usize {
        (self.counts().iter().product::<usize>() + LANES)
            * (self.tap_count() * from + 4)
            * to.div_ceil(LANES)
    }

    /// The box of inputs under a box of positions.
    pub fn reach(&self, [batch, depth, height, width]: [usize; 4]) -> [usize; 4] {
        let [d, h, w] = &self.sweeps;
        [batch, d.reach(depth), h.reach(height), w.reach(width)]
    }

    /// A box of positions with the further ones, a step apart, that its taps reach.
    pub fn with_halo(&self, mut extent: [usize; 4]) -> [usize; 4] {
        for (len, sweep) in extent[1..].iter_mut().zip(&self.sweeps) {
            *len += (sweep.reach(1) - 1) / sweep.step;
        }
        extent
    }

    /// Bounds on a tile's extent. Under a halo, long lines are cut, so that a tile has several.
    pub fn caps(&self, line: usize) -> [usize; 4] {
        let [_, depth, height, width] = self.with_halo([0; 4]);
        let cap = |outer: usize, most: usize| if outer > 0 { most } else { usize::MAX };
        [
            usize::MAX,
            usize::MAX,
            cap(depth, 8 * height.max(1)),
            cap(depth + height, line.max(8 * width)),
        ]
    }

    pub fn phase_count(&self) -> usize {
        self.sweeps.iter().map(|sweep| sweep.phases().len()).product()
    }

    pub fn is_strided(&self) -> bool {
        self.sweeps.iter().any(|sweep| sweep.step > 1 || sweep.every > 1)
    }

    /// The first input under a tile, which may lie in the padding.
    pub(super) fn corner(&self, tile: &Tile) -> [isize; 4] {
        std::array::from_fn(|axis| match axis.checked_sub(1).map(|axis| &self.sweeps[axis]) {
            Some(sweep) => (tile.origin[axis] * sweep.step) as isize + sweep.taps[0].0,
            None => tile.origin[axis] as isize,
        })
    }

    /// Each tap's offset in a gathered box with these strides, and its index in the kernel.
    pub fn taps(&self, strides: [usize; 4]) -> impl Iterator<Item = (usize, usize)> {
        let along = |axis: usize| {
            let taps = &self.sweeps[axis].taps;
            taps.iter()
                .map(move |&(offset, k)| ((offset - taps[0].0) as usize * strides[axis + 1], k))
        };
        let (along, [_, rows, columns]) = ([0, 1, 2].map(along), self.kernel);
        let [depths, heights, widths] = along;
        let lines =
            depths.flat_map(move |d| heights.clone().map(move |h| (d.0 + h.0, d.1 * rows + h.1)));
        lines.flat_map(move |line| {
            widths.clone().map(move |w| (line.0 + w.0, line.1 * columns + w.1))
        })
    }

    /// A tile's input, copied to `scratch` if it needs padding or rearranging; the strides of that
    /// input; and the strides of the tile's positions in it.
    pub(super) fn input<'a>(
        &self,
        source: &'a View,
        tile: &Tile,
        channels: Range<usize>,
        scratch: &'a mut [f32],
    ) -> (&'a [f32], [[usize; 4]; 2]) {
        let (extent, width) = (self.reach(tile.extent), channels.len());
        let sweep = |axis: usize| axis.checked_sub(1).map(|axis| &self.sweeps[axis]);
        let steps: [usize; 4] =
            std::array::from_fn(|axis| sweep(axis).map_or(1, |sweep| sweep.step));
        let origin = self.corner(tile);
        let in_place = source
            .in_place(origin, extent, channels.start)
            .filter(|(_, strides)| strides[3] == width);
        let (values, strides) = in_place.unwrap_or_else(|| {
            source.gather(origin, extent, channels, width, scratch);
            (scratch, dense_strides(extent, width))
        });
        (values, [strides, std::array::from_fn(|axis| strides[axis] * steps[axis])])
    }

    /// Where a tile's first position lies in a channels-last output, and its positions' strides there.
    pub(super) fn in_output(&self, tile: &Tile, dims: [usize; 5]) -> (usize, [usize; 4]) {
        let ([per_sample, _, per_plane, per_line, per_column], [d, h, w]) =
            (channels_last_strides(dims), &self.sweeps);
        let strides = [per_sample, per_plane * d.every, per_line * h.every, per_column * w.every];
        let corner = d.first * per_plane + h.first * per_line + w.first * per_column;
        (corner + (0..4).map(|axis| tile.origin[axis] * strides[axis]).sum::<usize>(), strides)
    }

    /// How many neighbouring taps of a line are one stretch of memory.
    pub fn joined_taps(&self) -> usize {
        let line = &self.sweeps[2];
        if line.reach(1) == line.taps.len() { line.taps.len() } else { 1 }
    }

    /// For what these classes write. It begins as zeros unless they cover it.
    pub fn workspace(classes: &[Self], dims: [usize; 5]) -> Unwritten {
        let reached: usize =
            classes.iter().map(|grid| grid.counts().iter().product::<usize>()).sum();
        let len = elements(dims);
        if reached * dims[1] == len { Unwritten::new(len) } else { Buffer::zeroed(len).into() }
    }
}
