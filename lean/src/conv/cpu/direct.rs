//! Convolution as a matmul over a cache-sized, padded copy of the input. Nothing is unfolded:
//! channels-last, each line of a window is already a stretch of memory.

use super::grid::{Grid, Grids};
use super::tiles::{Filter, Share, Shares, Tile, Tiling};
use super::work::Work;
use crate::conv::geometry::{Geometry, Pass};
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::copy::{self, Axis};
use crate::cpu::matmul::{Matmul, Onto, PANEL};
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::{LANES, lanes, padded};
use crate::cpu::view::{Dense, View};
use crate::shape::{elements, of_rank, offsets, pieces};
use burn::tensor::Tensor;
use std::ops::Range;

/// Floats of a tile's input, and of a block of weights, that a core's own cache holds together.
const CACHED: usize = 96 << 10;
/// Floats of inputs and outputs that stay in the first-level cache beside a few weights.
const NEAREST: usize = 3 << 10;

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
        let storage = (workspace / 4 / workers).min(CACHED + CACHED / 2);
        // Few positions are shared out by panel, so that each thread reads its own weights.
        let positions: usize = grid.counts().iter().product();
        let most = (positions / (4 * workers)).clamp(128, 1024);
        let tiling = Tiling::capped(grid.counts(), grid.caps(128), most, |extent| {
            tile_len(extent) <= storage
        });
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
        let tasks = panels.iter().enumerate().flat_map(|panel| {
            pieces(inputs, (64 / taps.len()).max(8)).map(move |from| (panel, from))
        });
        tasks::each(panels.len() * per_panel, tasks, |((index, to), from)| {
            for (at, &tap) in taps.iter().enumerate() {
                let start = index * per_panel + (at * inputs + from.start) * width;
                // SAFETY: each task has its own panel and input channels, of a buffer that is initialised.
                let rows = unsafe { packed.part(start, from.len() * width).assume_init_mut() };
                self.filter.one_tap(to, &from, tap, rows);
            }
        });
    }

    fn tile<'p>(
        &self,
        tile: &Tile,
        input: &mut [f32],
        tables: &mut Tables,
        panels: impl Iterator<Item = (&'p Range<usize>, &'p [f32])> + Clone,
        width: usize,
    ) {
        let (input, [strides, of_positions]) =
            self.grid.input(self.source, tile, self.from.clone(), input);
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

        // With few weights the memory is the limit, and a few rows at a time go through it in order.
        let weights = tables.segments.len() * len * self.to.len();
        let few = (NEAREST / (self.from.len() + self.to.len())).next_multiple_of(24).max(24);
        let at_once = if weights <= CACHED / 4 { few } else { usize::MAX };
        let blocks = pieces(tables.left_rows.len(), at_once);
        for (rows, (to, weights)) in
            blocks.flat_map(|rows| std::iter::repeat(rows).zip(panels.clone()))
        {
            for terms in pieces(tables.segments.len(), CACHED / (len * width)) {
                let first = self.bias.map_or(Onto::Zero, |bias| Onto::Row(&bias[to.clone()]));
                let product = Matmul {
                    left: input,
                    left_rows: &tables.left_rows[rows.clone()],
                    right: &weights[terms.start * len * width..],
                    onto: if terms.start == 0 { first } else { Onto::Output },
                    segments: &tables.segments[terms],
                    len,
                    left_step: 1,
                    right_step: width,
                    columns: to.len(),
                    out_rows: &tables.out_rows[rows.clone()],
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
    let mut of_input = Grid::workspace(&grids, target_dims);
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
        let (width, storage) = (padded(outputs).min(PANEL), (workspace / 4 / workers).min(CACHED));
        let at_once = (storage / (geometry.taps() * width)).max(1);
        let at_once = (if at_once > LANES { at_once / LANES * LANES } else { at_once }).min(inputs);
        let lens = |extent: [usize; 4]| {
            let [reach, cells] =
                [grid.reach(extent), extent].map(|extent| extent.iter().product::<usize>());
            [reach * at_once, cells * width, geometry.taps() * at_once * width]
        };
        let tiling = Tiling::new(grid.counts(), (8 << 10) / width, |extent| {
            lens(extent)[0] + lens(extent)[1] <= storage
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
                grid.input(&x, &tile, share.inputs.clone(), input);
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
            let product = Matmul {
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
        let rows = Axis { len: share.outputs.len(), from: 1, to: share.per_output };
        let columns = Axis { len: inputs * taps, from: width, to: 1 };
        // SAFETY: shares do not overlap.
        unsafe { copy::into_shared(sums, target, share.start, rows, columns) };
    };
    // SAFETY: the last copy writes each weight of the share.
    unsafe { shares.run(&mut scratch, sum) }
}

/// Of each group: the channels that a pass reads, and those that fill its vectors.
fn channels(geometry: &Geometry, pass: Pass) -> [usize; 2] {
    let mut both = [geometry.channels_in, geometry.channels_out].map(|all| all / geometry.groups);
    both.rotate_left(usize::from(pass == Pass::InputGradient));
    both
}

/// Floats that a pass uses as workspace.
pub(crate) fn scratch(geometry: &Geometry, workspace: usize, pass: Pass) -> usize {
    let [from, to] = channels(geometry, pass);
    let of_grid = |grid: &Grid| {
        if pass != Pass::WeightGradient {
            return Blocking::new(grid, from, to, workspace).scratch();
        }
        let summing = Summing::new(geometry, grid, workspace);
        summing.workers * summing.lens.iter().sum::<usize>() + summing.shares.scratch()
    };
    Grid::of_pass(geometry, pass).iter().map(of_grid).max().unwrap_or(0)
}

pub(crate) fn work(geometry: &Geometry, grids: &Grids, pass: Pass) -> Work {
    let ([from, to], groups) = (channels(geometry, pass), geometry.groups as f64);
    let of_grid = |grid: &Grid| {
        let (counts, terms) = (grid.counts(), grid.tap_count() * from);
        let [positions, inputs] = [counts, grid.reach(counts)]
            .map(|extent| groups * extent.iter().product::<usize>() as f64);
        let (vectors, lines) = (to.div_ceil(lanes()) as f64, positions / counts[3] as f64);
        // The micro-kernel takes eight rows at a time, and a matmul of one vector has a load to itself.
        let rows =
            if pass == Pass::WeightGradient { terms.next_multiple_of(8) } else { terms } as f64;
        let segments =
            if pass == Pass::WeightGradient { 0 } else { grid.tap_count() / grid.joined_taps() };
        let is_apart = geometry.groups > 1;
        let (read, written) = (inputs * from as f64, positions * to as f64);
        let singly = if is_apart && from < 4 { read } else { 0.0 };
        Work {
            products: positions * rows * vectors,
            vectors: positions * (rows / 4.0 + 4.0 * vectors + segments as f64 + 2.0),
            copied: read
                + written
                + if is_apart { (inputs + positions) * LANES as f64 } else { 0.0 },
            turned: groups * (terms * to) as f64 + singly,
            loops: if grid.tap_count() > 1 || is_apart { lines } else { 0.0 },
            launches: if pass == Pass::WeightGradient { 1.0 } else { groups },
        }
    };
    grids[pass as usize].iter().map(of_grid).sum()
}
