//! A convolution in which each channel has its own filter. A vector holds neighbouring channels.

use super::grid::Grid;
use super::tiles::{Tile, Tiling};
use crate::conv::geometry::Geometry;
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::{LANES, fill, load, padded, store, vectorized};
use crate::cpu::view::{Dense, View};
use crate::shape::{elements, of_rank, offsets, pieces};
use burn::tensor::Tensor;
use pulp::Simd;
use std::ops::Range;

/// Floats of a tile's input.
const CACHED: usize = 48 << 10;
const MOST_CHANNELS: usize = 192;
/// Positions that are summed side by side.
const RUN: usize = 8;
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
        // Vectors may reach beyond the last position.
        let tile_len = |extent| grid.reach(extent).iter().product::<usize>() * channels + LANES;
        let room = CACHED.min(workspace / 2 / workers);
        let tiling = Tiling::new(grid.counts(), 2048, |extent| tile_len(extent) <= room);
        Self { workers, channels, tiling, tile_len: tile_len(tiling.extent) }
    }

    fn scratch(&self) -> Vec<(Buffer, Tables)> {
        (0..self.workers).map(|_| (Buffer::scratch(self.tile_len), Tables::default())).collect()
    }

    fn parts(&self, taps: usize, all: usize, workspace: usize) -> usize {
        PARTS.min(self.tiling.count()).min(workspace / 2 / (taps * padded(all))).max(1)
    }
}

/// Where a tile's positions and taps lie in its input, and its positions in the other tensor.
#[derive(Default)]
struct Tables {
    key: [[usize; 4]; 2],
    positions: Vec<usize>,
    taps: Vec<usize>,
    others: Vec<usize>,
}

/// A tile's input, padded to whole vectors, so that the loops need no check.
struct Window<'a> {
    input: &'a [f32],
    tables: &'a Tables,
    channels: usize,
}

impl<'a> Window<'a> {
    fn new(
        grid: &Grid,
        source: &'a View,
        tile: &Tile,
        channels: Range<usize>,
        (room, tables): &'a mut (Buffer, Tables),
        other: [usize; 4],
    ) -> Self {
        let width = channels.len();
        let (input, [strides, of_positions]) =
            grid.input(source, tile, channels, padded(width) - width, room);
        if tables.key != [tile.extent, strides] {
            tables.key = [tile.extent, strides];
            offsets(&mut tables.positions, tile.extent, of_positions);
            offsets(&mut tables.others, tile.extent, other);
            tables.taps = grid.taps(strides).map(|(offset, _)| offset).collect();
        }
        // Both rise.
        assert!(
            tables.positions[tables.positions.len() - 1]
                + tables.taps[tables.taps.len() - 1]
                + padded(width)
                <= input.len()
        );
        Self { input, tables, channels: width }
    }

    /// # Safety
    ///
    /// `at` must be the sum of a position, a tap and the first of a vector of channels.
    #[inline(always)]
    unsafe fn read<S: Simd>(&self, at: usize) -> S::f32s {
        unsafe { self.input.as_ptr().add(at).cast::<S::f32s>().read_unaligned() }
    }

    /// Adds the gradients of `N` taps from `first` on, for one vector of channels.
    #[inline(always)]
    fn sum<S: Simd, const N: usize>(
        &self,
        simd: S,
        first: usize,
        c: usize,
        gradient: &[f32],
        sums: &mut [f32],
        step: usize,
    ) -> usize {
        let (mut totals, mut taps) = ([simd.splat_f32s(0.0); N], [0; N]);
        taps.copy_from_slice(&self.tables.taps[first..][..N]);
        for (position, other) in self.tables.positions.iter().zip(&self.tables.others) {
            let factor = load(simd, &gradient[other + c..]);
            for (total, tap) in totals.iter_mut().zip(taps) {
                // SAFETY: as it asks.
                *total = simd.mul_add_e_f32s(
                    factor,
                    unsafe { self.read::<S>(position + tap + c) },
                    *total,
                );
            }
        }
        for (tap, total) in (first..).zip(totals) {
            let sums = &mut sums[tap * step + c..];
            store(simd, sums, simd.add_f32s(load(simd, sums), total));
        }
        N
    }
}

vectorized! {
    /// `weights` are `[tap][channel]`, `step` apart, with the bias as a last tap. No other thread
    /// may touch the tile's channels in `target`.
    fn correlate<'a, S>(simd, window: &'a Window<'a>, weights: &'a [f32], step: usize, target: Shared<'a>, start: usize) {
        let Tables { positions, taps, others, .. } = window.tables;
        for (positions, others) in positions.chunks(RUN).zip(others.chunks(RUN)) {
            // A last, short run repeats its first position.
            let mut run = [positions[0]; RUN];
            run[..positions.len()].copy_from_slice(positions);
            for c in (0..window.channels).step_by(S::F32_LANES) {
                let mut sums = [load(simd, &weights[taps.len() * step + c..]); RUN];
                for (number, tap) in taps.iter().enumerate() {
                    let weight = load(simd, &weights[number * step + c..]);
                    for (sum, position) in sums.iter_mut().zip(run) {
                        // SAFETY: as it asks.
                        *sum = simd.mul_add_e_f32s(weight, unsafe { window.read::<S>(position + tap + c) }, *sum);
                    }
                }
                for (sum, other) in sums.into_iter().zip(others) {
                    // SAFETY: each task has its own positions or its own channels.
                    fill(simd, unsafe { target.part(start + other + c, (window.channels - c).min(S::F32_LANES)) }, sum);
                }
            }
        }
    }
}

vectorized! {
    fn add_weight_gradient<'a, S>(simd, window: &'a Window<'a>, gradient: &'a [f32], sums: &'a mut [f32], step: usize) {
        for c in (0..window.channels).step_by(S::F32_LANES) {
            let mut first = 0;
            while first < window.tables.taps.len() {
                first += match window.tables.taps.len() - first {
                    9.. => window.sum::<S, 9>(simd, first, c, gradient, sums, step),
                    3.. => window.sum::<S, 3>(simd, first, c, gradient, sums, step),
                    _ => window.sum::<S, 1>(simd, first, c, gradient, sums, step),
                };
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
        let window = Window::new(grid, source, &tile, channels.clone(), scratch, strides);
        correlate(&window, &weights[channels.start..], step, target, start + channels.start);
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
    let mut of_input = Grid::room(&grids, dims);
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
                let window = Window::new(&grid, x, &tile, channels.clone(), scratch, strides);
                add_weight_gradient(
                    &window,
                    &gradient.values()[start + channels.start..],
                    sums,
                    step,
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

/// Floats borrowed by the forward pass, the input's gradient and the weight's gradient.
pub(crate) fn scratch(geometry: &Geometry, workspace: usize) -> [usize; 3] {
    let (all, taps, grid) = (geometry.groups, geometry.taps(), Grid::forward(geometry));
    let with_rows = |grid: &Grid, rows: usize| {
        let blocking = Blocking::new(grid, all, workspace);
        blocking.workers * blocking.tile_len + rows * padded(all)
    };
    let correlating = |grid: &Grid| with_rows(grid, grid.tap_count() + 1);
    let parts = Blocking::new(&grid, all, workspace).parts(taps, all, workspace);
    [
        correlating(&grid),
        Grid::backward(geometry).iter().map(correlating).max().unwrap_or(0),
        with_rows(&grid, parts * taps),
    ]
}
