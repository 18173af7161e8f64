//! A tile with each channel as a plane of its own, in which a tap is the same distance from every position.
//!
//! Under a stride, a channel has a plane for each phase that a tap meets. All planes of a tile have one
//! pitch, that of its positions with their halo, so a vector may run from one line into the next.

use crate::conv::cpu::grid::Grid;
use crate::conv::cpu::tiles::{Tile, Tiling, dense_strides};
use crate::cpu::copy::{self, Axis};
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::{LANES, lanes, padded};
use crate::cpu::view::View;
use crate::shape::offsets;
use std::ops::Range;

/// Floats of a tile's planes.
const CACHED: usize = 80 << 10;
const MOST_POSITIONS: usize = 8192;
/// Channels that a tile has at once, on either side.
pub(super) const CHANNELS: usize = 32;

/// The channels of a correlation.
#[derive(Clone, Copy)]
pub(super) struct Groups {
    pub count: usize,
    /// Of each group.
    pub from: usize,
    pub to: usize,
}

impl Groups {
    pub fn at_once(self) -> usize {
        (CHANNELS / self.from.max(self.to)).clamp(1, self.count)
    }

    /// A group's inputs that a tile has at once.
    pub fn inputs_at_once(self) -> usize {
        self.from.div_ceil(self.from.div_ceil(CHANNELS))
    }

    /// `own` of each group's `size` channels. Several groups come only with all of theirs.
    pub fn channels(groups: &Range<usize>, size: usize, own: &Range<usize>) -> Range<usize> {
        groups.start * size + own.start..(groups.end - 1) * size + own.end
    }
}

pub(super) struct Layout<'a> {
    pub grid: &'a Grid,
    pub groups: Groups,
    pub workers: usize,
    pub tiling: Tiling,
    phases: [Vec<usize>; 3],
    pitch: [usize; 4],
    pub plane: usize,
}

/// UninitOutput for a last vector, and an odd number of cache lines, so that the planes fall into different sets.
fn plane_len(grid: &Grid, extent: [usize; 4]) -> usize {
    padded(grid.with_halo(extent).iter().product::<usize>() + LANES) | LANES
}

fn tiling(grid: &Grid, groups: Groups, room: usize, most: usize) -> Tiling {
    let planes = groups.at_once() * (groups.inputs_at_once() * grid.phase_count() + groups.to);
    Tiling::capped(grid.counts(), grid.caps(256), most, |extent| {
        planes * plane_len(grid, extent) <= room
    })
}

/// One plane's floats over all tiles, whatever the threads. A wide halo leaves room for few positions,
/// and is copied again for each tile.
pub(super) fn gathered(grid: &Grid, groups: Groups) -> f64 {
    let tiling = tiling(grid, groups, CACHED, MOST_POSITIONS);
    tiling.count() as f64 * grid.with_halo(tiling.extent).iter().product::<usize>() as f64
}

impl<'a> Layout<'a> {
    pub fn new(grid: &'a Grid, groups: Groups, workspace: usize) -> Self {
        let phases = grid.sweeps.each_ref().map(|sweep| sweep.phases());
        let positions: usize = grid.counts().iter().product();
        let per_position = (grid.tap_count() * groups.from * groups.to).div_ceil(LANES);
        let workers =
            tasks::workers(positions * groups.count * (per_position + groups.from + groups.to));
        let room = CACHED.min(workspace / 2 / workers);
        let most = (positions / (4 * workers)).clamp(256, MOST_POSITIONS);
        let tiling = tiling(grid, groups, room, most);
        let (pitch, plane) =
            (dense_strides(grid.with_halo(tiling.extent), 1), plane_len(grid, tiling.extent));
        Self { grid, groups, workers, tiling, phases, pitch, plane }
    }

    pub fn per_input(&self) -> usize {
        self.phases.iter().map(Vec::len).product::<usize>() * self.plane
    }

    /// The floats of a tile's inputs and outputs.
    pub fn lens(&self) -> [usize; 2] {
        [self.groups.inputs_at_once() * self.per_input(), self.groups.to * self.plane]
            .map(|len| len * self.groups.at_once())
    }

    /// For each of a group's inputs and each tap: its offset in the planes, and that of its weight.
    pub fn terms(&self, weights_per_input: usize) -> Vec<[usize; 2]> {
        let (mut taps, mut per_phase) = (vec![0], self.per_input());
        for (axis, (sweep, phases)) in self.grid.sweeps.iter().zip(&self.phases).enumerate() {
            per_phase /= phases.len();
            let offset = |distance: usize| {
                phases.partition_point(|phase| *phase < distance % sweep.step) * per_phase
                    + distance / sweep.step * self.pitch[axis + 1]
            };
            let along =
                |outer: &usize| sweep.distances().map(offset).zip(std::iter::repeat(*outer));
            taps = taps.iter().flat_map(along).map(|(own, outer)| own + outer).collect();
        }
        let mut terms = Vec::with_capacity(self.groups.inputs_at_once() * taps.len());
        for from in 0..self.groups.inputs_at_once() {
            terms.extend(taps.iter().zip(self.grid.taps([0; 4])).map(|(offset, (_, tap))| {
                [from * self.per_input() + offset, from * weights_per_input + tap]
            }));
        }
        terms
    }

    /// Where the vectors start that cover a tile's positions. They do not overlap.
    pub fn vectors(&self, [batch, depth, height, width]: [usize; 4]) -> Vec<usize> {
        let (mut lines, mut starts, mut covered, lanes) = (Vec::new(), Vec::new(), 0, lanes());
        offsets(&mut lines, [batch, depth, height, 1], self.pitch);
        for line in lines {
            covered = covered.max(line);
            while covered < line + width {
                starts.push(covered);
                covered += lanes;
            }
        }
        starts
    }

    /// Copies the inputs under a tile, with zeros for the padding.
    pub fn gather(&self, source: &View, tile: &Tile, channels: Range<usize>, planes: &mut [f32]) {
        let sweeps = &self.grid.sweeps;
        let steps = [1, sweeps[0].step, sweeps[1].step, sweeps[2].step];
        let (corner, [depths, heights, widths]) = (self.grid.corner(tile), &self.phases);
        planes[..channels.len() * self.per_input()].fill(0.0);
        let mut start = 0;
        for (d, h) in depths.iter().flat_map(|d| heights.iter().map(move |h| (*d, *h))) {
            for w in widths {
                let origin =
                    std::array::from_fn(|axis| corner[axis] + [0, d, h, *w][axis] as isize);
                let part = Part { origin, steps, extent: self.grid.with_halo(tile.extent) };
                self.copy_in(source, &part, &channels, self.per_input(), &mut planes[start..]);
                start += self.plane;
            }
        }
    }

    /// Copies a tile of the output's gradient, with zeros between its lines.
    pub fn gather_outputs(
        &self,
        source: &View,
        tile: &Tile,
        channels: Range<usize>,
        planes: &mut [f32],
    ) {
        planes[..channels.len() * self.plane].fill(0.0);
        let origin = tile.origin.map(|at| at as isize);
        let part = Part { origin, steps: [1; 4], extent: tile.extent };
        self.copy_in(source, &part, &channels, self.plane, planes);
    }

    fn copy_in(
        &self,
        source: &View,
        part: &Part,
        channels: &Range<usize>,
        per_channel: usize,
        planes: &mut [f32],
    ) {
        let (mut from, mut to) = (channels.start * source.strides[1], 0);
        let mut axes = [Axis { len: 0, from: 0, to: 0 }; 4];
        for (axis, own) in [0, 2, 3, 4].into_iter().enumerate() {
            let (origin, step) = (part.origin[axis], part.steps[axis]);
            let before = |end: usize| ((end as isize - origin).max(0) as usize).div_ceil(step);
            let inside = before(0)..before(source.dims[own]).min(part.extent[axis]);
            if inside.is_empty() {
                return;
            }
            from += (origin + (inside.start * step) as isize) as usize * source.strides[own];
            to += inside.start * self.pitch[axis];
            axes[axis] =
                Axis { len: inside.len(), from: step * source.strides[own], to: self.pitch[axis] };
        }
        let rows = Axis { len: channels.len(), from: source.strides[1], to: per_channel };
        let values = &source.values()[from..];
        each_line(axes, |from, own, line| {
            copy::plane(&values[from..], &mut planes[to + own..], rows, line)
        });
    }

    /// Writes a tile's `channels` to a channels-last tensor.
    ///
    /// # Safety
    ///
    /// No other thread may touch those.
    pub unsafe fn scatter(
        &self,
        planes: &[f32],
        tile: &Tile,
        channels: Range<usize>,
        (target, dims): (Shared, [usize; 5]),
    ) {
        let (start, strides) = self.grid.in_output(tile, dims);
        let axes = std::array::from_fn(|axis| Axis {
            len: tile.extent[axis],
            from: self.pitch[axis],
            to: strides[axis],
        });
        let columns = Axis { len: channels.len(), from: self.plane, to: 1 };
        each_line(axes, |from, to, line| unsafe {
            copy::into_shared(&planes[from..], target, start + channels.start + to, line, columns)
        });
    }
}

/// A box of a tensor's positions, which may reach beyond it.
struct Part {
    origin: [isize; 4],
    steps: [usize; 4],
    extent: [usize; 4],
}

/// Gives each line's start on both sides. Lines that follow each other without a gap are one.
fn each_line(mut axes: [Axis; 4], mut copy: impl FnMut(usize, usize, Axis)) {
    let mut line = axes[3];
    for axis in axes[..3].iter_mut().rev() {
        if line.len == 1 {
            line = *axis;
        } else if [axis.from, axis.to] == [line.len * line.from, line.len * line.to] {
            line.len *= axis.len;
        } else {
            continue;
        }
        axis.len = 1;
    }
    let [a, b, c, _] = axes;
    for (n, d) in (0..a.len).flat_map(|n| (0..b.len).map(move |d| (n, d))) {
        for h in 0..c.len {
            copy(n * a.from + d * b.from + h * c.from, n * a.to + d * b.to + h * c.to, line);
        }
    }
}
