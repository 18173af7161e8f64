//! A convolution in which each channel has its own filter. A vector holds neighbouring channels.

mod run;

use super::grid::{Grid, Grids};
use super::tiles::{Tile, Tiling, dense_strides};
use super::work::Work;
use crate::conv::geometry::{Geometry, Pass};
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::{AHEAD, lanes, padded};
use crate::cpu::view::{Dense, View};
use crate::shape::{elements, of_rank, pieces};
use burn::tensor::Tensor;
use run::{Run, SUMMED, add_weight_gradient, correlate};
use std::ops::Range;

/// Floats of a tile's input.
const CACHED: usize = 48 << 10;
const MOST_CHANNELS: usize = 192;
/// A weight's gradient is summed in at most so many parts, whatever the threads.
const PARTS: usize = 8;

pub(crate) fn supports(geometry: &Geometry) -> bool {
    geometry.groups > 1 && [geometry.channels_in, geometry.channels_out] == [geometry.groups; 2]
}

struct Blocking {
    workers: usize,
    channels: usize,
    tiling: Tiling,
    tile_len: usize,
}

impl Blocking {
    fn new(grid: &Grid, all: usize, workspace: usize) -> Self {
        let (workers, channels) = (
            tasks::workers(grid.work(1, all)),
            padded(all.div_ceil(all.div_ceil(MOST_CHANNELS))).min(all),
        );
        let tile_len = |extent| grid.reach(extent).iter().product::<usize>() * channels;
        let storage = CACHED.min(workspace / 2 / workers);
        let tiling = Tiling::capped(grid.counts(), grid.caps(64), 2048, |extent| {
            tile_len(extent) <= storage
        });
        Self { workers, channels, tiling, tile_len: tile_len(tiling.extent) }
    }

    fn scratch(&self) -> Vec<Buffer> {
        (0..self.workers).map(|_| Buffer::scratch(self.tile_len)).collect()
    }

    fn parts(&self, taps: usize, all: usize, workspace: usize) -> usize {
        PARTS.min(self.tiling.count()).min(workspace / 2 / (taps * padded(all))).max(1)
    }
}

/// A tile's input: the tensor itself if its channels lie side by side, and else a copy with its padding.
struct Window<'a> {
    values: &'a [f32],
    strides: [usize; 4],
    /// The inputs that it has, along each axis.
    inputs: [Range<isize>; 4],
    channels: usize,
}

impl<'a> Window<'a> {
    fn new(
        grid: &Grid,
        source: &'a View,
        tile: &Tile,
        channels: Range<usize>,
        storage: &'a mut [f32],
    ) -> Self {
        let width = channels.len();
        if source.strides[1] == 1 {
            let strides = [0, 2, 3, 4].map(|axis| source.strides[axis]);
            let inputs = [0, 2, 3, 4].map(|axis| 0..source.dims[axis] as isize);
            return Self {
                values: &source.values()[channels.start..],
                strides,
                inputs,
                channels: width,
            };
        }
        let (origin, extent) = (grid.corner(tile), grid.reach(tile.extent));
        source.gather(origin, extent, channels, width, storage);
        let inputs = std::array::from_fn(|axis| origin[axis]..origin[axis] + extent[axis] as isize);
        Self { values: storage, strides: dense_strides(extent, width), inputs, channels: width }
    }

    /// Gives each run of a tile, and where it starts in an output with these strides. Taps that meet the padding
    /// are left out. The weights are `per_tap` apart, in the order of [`Grid::taps`].
    fn each_run(
        &self,
        (grid, tile): (&Grid, &Tile),
        per_tap: usize,
        output: [usize; 4],
        mut visit: impl FnMut(&Run, usize),
    ) {
        let [_, heights, widths] = &grid.sweeps;
        let (mut taps, mut fresh) = (Vec::with_capacity(grid.tap_count()), Vec::new());
        let ahead = (AHEAD / self.channels).max(SUMMED);
        let meeting = |axis: usize, at: usize| {
            grid.sweeps[axis - 1].meeting(tile.origin[axis] + at, &self.inputs[axis])
        };
        let place = |axis: usize, at: usize, tap: usize| {
            let sweep = &grid.sweeps[axis - 1];
            let input = ((tile.origin[axis] + at) * sweep.step) as isize + sweep.taps[tap].0;
            (input - self.inputs[axis].start) as usize * self.strides[axis]
        };
        let ([batch, depth, height, width], steps) =
            (tile.extent, [widths.step * self.strides[3], output[3]]);
        for (n, d, h) in (0..batch * depth * height)
            .map(|at| (at / (depth * height), at / height % depth, at % height))
        {
            let sample = (tile.origin[0] + n - self.inputs[0].start as usize) * self.strides[0];
            let (planes, lines, mut w) = (meeting(1, d).0, meeting(2, h).0, 0);
            while w < width {
                let (columns, next) = meeting(3, w);
                taps.clear();
                fresh.clear();
                for (i, j) in planes.clone().flat_map(|i| lines.clone().map(move |j| (i, j))) {
                    let line = sample + place(1, d, i) + place(2, h, j);
                    let first = (i * heights.taps.len() + j) * widths.taps.len();
                    taps.extend(
                        columns.clone().map(|k| [line + place(3, w, k), (first + k) * per_tap]),
                    );
                    if i + 1 == planes.end && j + heights.step >= lines.end {
                        let last = taps.iter().rev().take(widths.step.min(columns.len()));
                        fresh.extend(last.map(|[input, _]| input));
                    }
                }
                let count = (next - tile.origin[3]).min(width) - w;
                let run = Run {
                    input: self.values,
                    taps: &taps,
                    fresh: &fresh,
                    ahead,
                    count,
                    channels: self.channels,
                    steps,
                };
                visit(&run, n * output[0] + d * output[1] + h * output[2] + w * output[3]);
                w += count;
            }
        }
    }
}

fn run(
    grid: &Grid,
    source: &View,
    weight: &[f32],
    bias: &[f32],
    workspace: usize,
    target: Shared,
    dims: [usize; 5],
) {
    let (all, blocking) = (dims[1], Blocking::new(grid, dims[1], workspace));
    let (step, per_channel) = (padded(all), weight.len() / all);
    let mut weights = vec![0.0; (grid.tap_count() + 1) * step];
    for ((_, tap), row) in grid.taps([0; 4]).zip(weights.chunks_mut(step)) {
        row.iter_mut()
            .zip(weight[tap..].iter().step_by(per_channel))
            .for_each(|(own, value)| *own = *value);
    }
    weights[grid.tap_count() * step..][..bias.len()].copy_from_slice(bias);
    let tasks = (0..blocking.tiling.count())
        .flat_map(|tile| pieces(all, blocking.channels).map(move |channels| (tile, channels)));
    tasks::with_scratch(&mut blocking.scratch(), tasks, |scratch, (tile, channels)| {
        let tile = blocking.tiling.tile(tile);
        let (start, strides) = grid.in_output(&tile, dims);
        let rows = [0, grid.tap_count() * step].map(|row| &weights[row + channels.start..]);
        let start = start + channels.start;
        Window::new(grid, source, &tile, channels, scratch).each_run(
            (grid, &tile),
            step,
            strides,
            // SAFETY: each task has its own tile and channels of the output.
            |run, at| unsafe { correlate(run, rows, target, start + at) },
        );
    });
}

pub(crate) fn forward<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    x: &Tensor<D>,
    weight: &Tensor<D>,
    bias: Option<&Tensor<1>>,
) -> Tensor<D> {
    let (x, weight, bias) =
        (View::of(x.clone()), Dense::of(weight.clone()), bias.cloned().map(Dense::of));
    let (dims, mut y) = (geometry.output(), Unwritten::new(elements(geometry.output())));
    run(
        &Grid::forward(geometry),
        &x,
        weight.values(),
        bias.as_ref().map_or(&[], Dense::values),
        workspace,
        y.shared(),
        dims,
    );
    // SAFETY: the tiles and their channels cover the output.
    unsafe { y.written() }.into_channels_last(of_rank(dims))
}

pub(crate) fn input_gradient<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    weight: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let (gradient, weight, dims) =
        (View::of(gradient.clone()), Dense::of(weight.clone()), geometry.input());
    let grids = Grid::backward(geometry);
    let mut of_input = Grid::workspace(&grids, dims);
    grids.iter().for_each(|grid| {
        run(grid, &gradient, weight.values(), &[], workspace, of_input.shared(), dims)
    });
    // SAFETY: the classes cover it, or else it began as zeros.
    unsafe { of_input.written() }.into_channels_last(of_rank(dims))
}

/// `gradient` has its channels side by side.
fn sum_parts(geometry: &Geometry, workspace: usize, x: &View, gradient: &View) -> Buffer {
    let (grid, all, taps) = (Grid::forward(geometry), geometry.groups, geometry.taps());
    assert!(gradient.strides[1] == 1 && gradient.dims == geometry.output());
    let (blocking, strides) =
        (Blocking::new(&grid, all, workspace), [0, 2, 3, 4].map(|axis| gradient.strides[axis]));
    let (tiles, step) = (blocking.tiling.count(), padded(blocking.channels));
    let blocks = pieces(all, blocking.channels);
    let shares = pieces(tiles, tiles.div_ceil(blocking.parts(taps, all, workspace)));
    let shares = Vec::from_iter(
        shares.flat_map(|tiles| blocks.clone().map(move |channels| (tiles.clone(), channels))),
    );
    let mut sums = Buffer::zeroed(shares.len() * taps * step);
    tasks::with_scratch(
        &mut blocking.scratch(),
        shares.iter().zip(sums.chunks_mut(taps * step)),
        |scratch, ((tiles, channels), sums)| {
            for tile in tiles.clone().map(|tile| blocking.tiling.tile(tile)) {
                let start: usize = (0..4).map(|axis| tile.origin[axis] * strides[axis]).sum();
                let gradient = &gradient.values()[start + channels.start..];
                Window::new(&grid, x, &tile, channels.clone(), scratch).each_run(
                    (&grid, &tile),
                    step,
                    strides,
                    |run, at| add_weight_gradient(run, &gradient[at..], sums),
                );
            }
        },
    );
    let mut of_weight = Buffer::zeroed(all * taps);
    for ((_, channels), sums) in shares.iter().zip(sums.chunks(taps * step)) {
        for ((_, tap), row) in grid.taps([0; 4]).zip(sums.chunks(step)) {
            channels
                .clone()
                .zip(row)
                .for_each(|(channel, sum)| of_weight[channel * taps + tap] += sum);
        }
    }
    of_weight
}

pub(crate) fn weight_gradient<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    x: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    sum_parts(geometry, workspace, &View::of(x.clone()), &View::of(gradient.clone()))
        .into_row_major(of_rank(geometry.weight()))
}

/// Floats that a pass uses as workspace.
pub(crate) fn scratch(geometry: &Geometry, workspace: usize, pass: Pass) -> usize {
    let (all, taps) = (geometry.groups, geometry.taps());
    let of_grid = |grid: &Grid| {
        let blocking = Blocking::new(grid, all, workspace);
        let rows = if pass == Pass::WeightGradient {
            blocking.parts(taps, all, workspace) * taps
        } else {
            grid.tap_count() + 1
        };
        blocking.workers * blocking.tile_len + rows * padded(all)
    };
    Grid::of_pass(geometry, pass).iter().map(of_grid).max().unwrap_or(0)
}

pub(crate) fn work(geometry: &Geometry, grids: &Grids, pass: Pass) -> Work {
    let of_grid = |grid: &Grid| {
        let counts = grid.counts();
        let [positions, inputs] =
            [counts, grid.reach(counts)].map(|extent| extent.iter().product::<usize>() as f64);
        let vectors = positions * geometry.groups.div_ceil(lanes()) as f64;
        Work {
            products: vectors * grid.tap_count() as f64,
            vectors: vectors * (grid.tap_count() as f64 / 4.0 + 3.0),
            copied: (inputs + positions) * geometry.groups as f64,
            turned: (grid.tap_count() * geometry.groups) as f64,
            loops: positions / counts[3] as f64 * grid.with_halo([1; 4])[3].min(counts[3]) as f64,
            launches: 1.0,
        }
    };
    grids[pass as usize].iter().map(of_grid).sum()
}
