//! Convolution as a product over a cache-sized, padded copy of the input. Nothing is unfolded:
//! channels-last, each line of a window is already a stretch of memory.

use super::grid::Grid;
use super::tiles::{Filter, Share, Shares, Tile, Tiling};
use crate::conv::geometry::Geometry;
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::product::{Onto, PANEL, Product};
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::{LANES, padded};
use crate::cpu::view::{Dense, View};
use crate::shape::{elements, of_rank, offsets, pieces};
use burn::tensor::Tensor;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Floats of a tile's input, and of a block of weights, that a core's own cache holds together.
const CACHED: usize = 96 << 10;

/// How a correlation from `from` channels to `to` channels uses the workspace.
struct Blocking {
    workers: usize,
    tiling: Tiling,
    tile_len: usize,
    panel: usize,
    /// Output channels whose weights are packed at one time.
    slab: usize,
    terms: usize,
}

impl Blocking {
    fn new(grid: &Grid, from: usize, to: usize, workspace: usize) -> Self {
        let (workers, terms) = (tasks::workers(grid.work(from, to)), grid.tap_count() * from);
        let tile_len = |extent| grid.reach(extent).iter().product::<usize>() * from;
        let room = (workspace / 4 / workers).min(CACHED + CACHED / 2);
        // Few positions are shared out by panel, so that each thread reads its own weights.
        let positions: usize = grid.counts().iter().product();
        let most = (positions / (4 * workers)).clamp(128, 1024);
        let tiling = Tiling::new(grid.counts(), most, |extent| tile_len(extent) <= room);
        let tile_len = tile_len(tiling.extent);
        let columns = workspace.saturating_sub(workers * tile_len).min(workspace * 3 / 4) / terms;
        let panel = (columns / LANES * LANES).clamp(LANES, PANEL).min(padded(to));
        let slab =
            (columns.min((1 << 20) / terms) / panel).max(workers.min(columns / panel)).max(1)
                * panel;
        Self { workers, tiling, tile_len, panel, slab: slab.min(to.next_multiple_of(panel)), terms }
    }

    fn scratch(&self) -> usize {
        self.workers * self.tile_len + self.slab * self.terms
    }
}

#[derive(Default)]
struct Tables {
    /// The extent and the input's strides that they were made for.
    key: [[usize; 4]; 2],
    left_rows: Vec<usize>,
    out_rows: Vec<usize>,
    segments: Vec<usize>,
}

/// One group's correlation, written into a channels-last tensor.
struct Correlation<'a> {
    grid: &'a Grid,
    source: &'a View,
    from: Range<usize>,
    filter: Filter<'a>,
    bias: Option<&'a [f32]>,
    target: Shared<'a>,
    target_dims: [usize; 5],
    to: Range<usize>,
}

impl Correlation<'_> {
    fn run(&self, workspace: usize) {
        let blocking = Blocking::new(self.grid, self.from.len(), self.to.len(), workspace);
        let Blocking { workers, tiling, panel, terms, .. } = blocking;
        let mut packed = Buffer::scratch(blocking.slab * terms);
        let new_scratch = |_| (Buffer::scratch(blocking.tile_len), Tables::default());
        let mut scratch: Vec<_> = (0..workers).map(new_scratch).collect();

        for slab in pieces(self.to.len(), blocking.slab) {
            let panels: Vec<_> = pieces(slab.len(), panel)
                .map(|at| slab.start + at.start..slab.start + at.end)
                .collect();
            self.pack(&panels, panel, &mut packed);
            let per_task = if tiling.count() >= 8 * workers { panels.len() } else { 1 };
            let tasks = pieces(panels.len(), per_task)
                .flat_map(|at| (0..tiling.count()).map(move |tile| (at.clone(), tile)));
            tasks::with_scratch(&mut scratch, tasks, |(input, tables), (at, tile)| {
                let weights = packed.chunks(panel * terms).skip(at.start);
                self.tile(&tiling.tile(tile), input, tables, panels[at].iter().zip(weights), panel);
            });
        }
    }

    /// Lays each panel out as `[tap][from][to]`.
    fn pack(&self, panels: &[Range<usize>], width: usize, packed: &mut [f32]) {
        let (inputs, taps) =
            (self.from.len(), self.grid.taps([0; 4]).map(|(_, k)| k).collect::<Vec<_>>());
        let (per_panel, packed) = (taps.len() * inputs * width, Shared::new(packed));
        let tasks = panels
            .iter()
            .enumerate()
            .flat_map(|panel| pieces(inputs, 32).map(move |from| (panel, from)));
        tasks::each(panels.len() * per_panel, tasks, |((index, to), from)| {
            for columns in pieces(to.len(), LANES) {
                for from in from.clone() {
                    for (at, &tap) in taps.iter().enumerate() {
                        let start =
                            index * per_panel + (at * inputs + from) * width + columns.start;
                        // SAFETY: each task has its own panel and input channels.
                        let row = unsafe { packed.part(start, LANES) };
                        self.filter.row(
                            to.start + columns.start..to.start + columns.end,
                            from,
                            tap,
                            row,
                        );
                    }
                }
            }
        });
    }

    fn tile<'p>(
        &self,
        tile: &Tile,
        input: &mut [f32],
        tables: &mut Tables,
        panels: impl Iterator<Item = (&'p Range<usize>, &'p [f32])>,
        width: usize,
    ) {
        let (input, [strides, of_positions]) =
            self.grid.input(self.source, tile, self.from.clone(), 0, input);
        let ((start, out_strides), joined) =
            (self.grid.in_output(tile, self.target_dims), self.grid.joined_taps());
        if tables.key != [tile.extent, strides] {
            tables.key = [tile.extent, strides];
            offsets(&mut tables.left_rows, tile.extent, of_positions);
            offsets(&mut tables.out_rows, tile.extent, out_strides);
            tables.segments =
                self.grid.taps(strides).step_by(joined).map(|(offset, _)| offset).collect();
        }
        let len = joined * self.from.len();

        for (to, weights) in panels {
            for terms in pieces(tables.segments.len(), CACHED / (len * width)) {
                let first = self.bias.map_or(Onto::Zero, |bias| Onto::Row(&bias[to.clone()]));
                let product = Product {
                    left: input,
                    left_rows: &tables.left_rows,
                    right: &weights[terms.start * len * width..],
                    onto: if terms.start == 0 { first } else { Onto::Output },
                    segments: &tables.segments[terms],
                    len,
                    left_step: 1,
                    right_step: width,
                    columns: to.len(),
                    out_rows: &tables.out_rows,
                };
                // SAFETY: each task has its own positions or its own channels.
                unsafe { product.run(self.target, start + self.to.start + to.start) };
            }
        }
    }
}

fn of_group(channels: usize, geometry: &Geometry, group: usize) -> Range<usize> {
    let size = channels / geometry.groups;
    group * size..(group + 1) * size
}

pub(crate) fn forward<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    x: &Tensor<D>,
    weight: &Tensor<D>,
    bias: Option<&Tensor<1>>,
) -> Tensor<D> {
    let (source, weight, bias) =
        (&View::of(x.clone()), Dense::of(weight.clone()), bias.cloned().map(Dense::of));
    let (grid, target_dims) = (&Grid::forward(geometry), geometry.output());
    let mut y = Unwritten::new(elements(target_dims));
    for group in 0..geometry.groups {
        let [from, to] =
            [geometry.channels_in, geometry.channels_out].map(|all| of_group(all, geometry, group));
        let filter = Filter::of_group(weight.values(), geometry, group, false);
        let bias = bias.as_ref().map(|bias| &bias.values()[to.clone()]);
        let target = y.shared();
        Correlation { grid, source, from, filter, bias, target, target_dims, to }.run(workspace);
    }
    // SAFETY: the groups' tiles and panels cover the output.
    unsafe { y.written() }.into_channels_last(of_rank(target_dims))
}

pub(crate) fn input_gradient<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    weight: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let (source, weight) = (&View::of(gradient.clone()), Dense::of(weight.clone()));
    let (grids, target_dims) = (Grid::backward(geometry), geometry.input());
    let mut of_input = Grid::room(&grids, target_dims);
    for (grid, group) in
        grids.iter().flat_map(|grid| (0..geometry.groups).map(move |group| (grid, group)))
    {
        let [from, to] =
            [geometry.channels_out, geometry.channels_in].map(|all| of_group(all, geometry, group));
        let filter = Filter::of_group(weight.values(), geometry, group, true);
        let target = of_input.shared();
        Correlation { grid, source, from, filter, bias: None, target, target_dims, to }
            .run(workspace);
    }
    // SAFETY: the classes cover it, or else it began as zeros.
    unsafe { of_input.written() }.into_channels_last(of_rank(target_dims))
}

/// How a weight gradient uses the workspace.
struct Summing {
    workers: usize,
    tiling: Tiling,
    shares: Shares,
    width: usize,
    /// Of a tile's input, its output gradient, and the running sums.
    lens: [usize; 3],
}

impl Summing {
    fn new(geometry: &Geometry, grid: &Grid, workspace: usize) -> Self {
        let (inputs, outputs) = (geometry.weight()[1], geometry.channels_out / geometry.groups);
        let workers = tasks::workers(grid.work(inputs, outputs) * geometry.groups);
        let (width, room) = (padded(outputs).min(PANEL), (workspace / 4 / workers).min(CACHED));
        let at_once = (room / (geometry.taps() * width)).max(1);
        let at_once = (if at_once > LANES { at_once / LANES * LANES } else { at_once }).min(inputs);
        let lens = |extent: [usize; 4]| {
            let [reach, cells] =
                [grid.reach(extent), extent].map(|extent| extent.iter().product::<usize>());
            [reach * at_once, cells * width, geometry.taps() * at_once * width]
        };
        let tiling = Tiling::new(grid.counts(), (8 << 10) / width, |extent| {
            lens(extent)[0] + lens(extent)[1] <= room
        });
        let shares = Shares::new(geometry, at_once, tiling.count(), workers, workspace / 2);
        Self { workers, tiling, shares, width, lens: lens(tiling.extent) }
    }
}

/// A tile of a channels-last gradient as rows of whole vectors, and the distance between the rows.
fn rows<'a>(
    gradient: &'a View,
    tile: &Tile,
    channels: Range<usize>,
    scratch: &'a mut [f32],
) -> (&'a [f32], usize) {
    let (origin, width) = (tile.origin.map(|at| at as isize), padded(channels.len()));
    let (cells, step) = (tile.extent.iter().product::<usize>(), gradient.dims[1]);
    // A vector may run into the next row, since those lanes' sums are never used. Rows that lie far
    // apart would crowd the same cache sets.
    let is_usable = |(values, _): &(&[f32], _)| {
        gradient.is_channels_last() && step <= PANEL && (cells - 1) * step + width <= values.len()
    };
    if let Some((values, _)) =
        gradient.in_place(origin, tile.extent, channels.start).filter(is_usable)
    {
        return (values, step);
    }
    gradient.gather(origin, tile.extent, channels, width, scratch);
    (scratch, width)
}

pub(crate) fn weight_gradient<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    x: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let (x, gradient, grid) =
        (View::of(x.clone()), View::of(gradient.clone()), Grid::forward(geometry));
    let Summing { workers, tiling, shares, width, lens } = Summing::new(geometry, &grid, workspace);
    let new_scratch = |_| (lens.map(Buffer::scratch), Tables::default());
    let mut scratch: Vec<_> = (0..workers).map(new_scratch).collect();

    type Scratch = ([Buffer; 3], Tables);
    let sum = |([input, of_output, sums], tables): &mut Scratch, share: &Share, target: Shared| {
        let (inputs, taps) = (share.inputs.len(), geometry.taps());
        tables.key = Default::default();
        tables.out_rows.clear();
        tables.out_rows.extend(
            grid.taps([0; 4])
                .flat_map(|(_, tap)| (0..inputs).map(move |from| (from * taps + tap) * width)),
        );
        if grid.tap_count() < taps {
            sums.fill(0.0);
        }
        for index in share.tiles.clone() {
            let tile = tiling.tile(index);
            let (input, [strides, of_positions]) =
                grid.input(&x, &tile, share.inputs.clone(), 0, input);
            let (right, right_step) = rows(&gradient, &tile, share.outputs.clone(), of_output);
            // Lines that follow each other without a gap are one stretch.
            let (mut stretches, mut len) = (tile.extent, 1);
            for axis in (0..4).rev() {
                if tile.extent[axis] > 1 && of_positions[axis] != len * of_positions[3] {
                    break;
                }
                len *= std::mem::replace(&mut stretches[axis], 1);
            }
            if tables.key != [tile.extent, strides] {
                tables.key = [tile.extent, strides];
                tables.left_rows =
                    grid.taps(strides).flat_map(|(offset, _)| offset..offset + inputs).collect();
                offsets(&mut tables.segments, stretches, of_positions);
            }
            let product = Product {
                left: input,
                left_rows: &tables.left_rows,
                segments: &tables.segments,
                len,
                left_step: of_positions[3],
                right,
                right_step,
                columns: padded(share.outputs.len()),
                onto: if index == share.tiles.start { Onto::Zero } else { Onto::Output },
                out_rows: &tables.out_rows,
            };
            product.write(sums);
        }
        // A few rows at a time stay in the first-level cache while they are transposed.
        for rows in pieces(inputs * taps, 64) {
            for to in 0..share.outputs.len() {
                // SAFETY: shares do not overlap.
                let weights = unsafe {
                    target.part(share.start + to * share.per_output + rows.start, rows.len())
                };
                weights
                    .iter_mut()
                    .zip(rows.clone())
                    .for_each(|(weight, row)| *weight = MaybeUninit::new(sums[row * width + to]));
            }
        }
    };
    // SAFETY: the last loop writes each weight of the share.
    unsafe { shares.run(&mut scratch, sum) }
}

/// Floats borrowed by the forward pass, the input's gradient and the weight's gradient.
pub(crate) fn scratch(geometry: &Geometry, workspace: usize) -> [usize; 3] {
    let [inputs, outputs] =
        [geometry.channels_in, geometry.channels_out].map(|all| all / geometry.groups);
    let grid = Grid::forward(geometry);
    let backward = |grid: &Grid| Blocking::new(grid, outputs, inputs, workspace).scratch();
    let summing = Summing::new(geometry, &grid, workspace);
    [
        Blocking::new(&grid, inputs, outputs, workspace).scratch(),
        Grid::backward(geometry).iter().map(backward).max().unwrap_or(0),
        summing.workers * summing.lens.iter().sum::<usize>() + summing.shares.scratch(),
    ]
}
