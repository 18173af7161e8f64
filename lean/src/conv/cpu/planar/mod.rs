//! Convolution for groups of few channels, which would not fill a vector. A vector holds neighbouring positions.

mod kernels;
mod layout;

use super::grid::{Grid, Grids};
use super::tiles::Filter;
use super::work::Work;
use crate::conv::geometry::{Geometry, Pass};
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::lanes;
use crate::cpu::view::{Dense, View};
use crate::shape::{elements, of_rank, pieces};
use burn::tensor::Tensor;
use kernels::{MOST_ROWS, Planes};
use layout::{CHANNELS, Groups, Layout};
use std::ops::Range;

/// A weight's gradient is summed in at most so many parts, whatever the threads.
const PARTS: usize = 8;

fn groups(geometry: &Geometry, is_backward: bool) -> Groups {
    let mut sizes = [geometry.channels_in, geometry.channels_out].map(|all| all / geometry.groups);
    sizes.rotate_left(usize::from(is_backward));
    Groups { count: geometry.groups, from: sizes[0], to: sizes[1] }
}

pub(crate) fn supports(geometry: &Geometry, pass: Pass) -> bool {
    groups(geometry, pass == Pass::InputGradient).to <= CHANNELS
}

/// A thread's planes, and the vectors of its latest tile.
struct Scratch {
    input: Buffer,
    output: Buffer,
    extent: [usize; 4],
    vectors: Vec<usize>,
}

impl Scratch {
    fn of(layout: &Layout) -> Vec<Self> {
        let one = |_| {
            let [input, output] = layout.lens().map(Buffer::scratch);
            Self { input, output, extent: [0; 4], vectors: Vec::new() }
        };
        (0..layout.workers).map(one).collect()
    }

    fn cover(&mut self, layout: &Layout, extent: [usize; 4]) {
        if self.extent != extent {
            (self.extent, self.vectors) = (extent, layout.vectors(extent));
        }
    }
}

/// `weight` is read as `filter` gives it for each group.
fn correlate<'a>(
    layout: &Layout,
    source: &View,
    filter: impl Fn(usize) -> Filter<'a> + Sync,
    bias: Option<&[f32]>,
    target: (Shared, [usize; 5]),
) {
    let Layout { groups: groups @ Groups { count, from, to }, tiling, plane, .. } = *layout;
    let (terms, taps) = (layout.terms(filter(0).per_from), layout.grid.tap_count());
    let tasks = (0..tiling.count())
        .flat_map(|tile| pieces(count, groups.at_once()).map(move |own| (tile, own)));
    tasks::with_scratch(&mut Scratch::of(layout), tasks, |scratch, (tile, own)| {
        let (tile, outputs) = (tiling.tile(tile), Groups::channels(&own, to, &(0..to)));
        scratch.cover(layout, tile.extent);
        let Scratch { input, output, vectors, .. } = scratch;
        for (channel, sums) in outputs.clone().zip(output.chunks_mut(plane)) {
            sums.fill(bias.map_or(0.0, |bias| bias[channel]));
        }
        for inputs in pieces(from, groups.inputs_at_once()) {
            layout.gather(source, &tile, Groups::channels(&own, from, &inputs), input);
            let each =
                input.chunks(inputs.len() * layout.per_input()).zip(output.chunks_mut(to * plane));
            for (filter, (input, output)) in own.clone().map(&filter).zip(each) {
                let (terms, per_output) = (&terms[..inputs.len() * taps], filter.per_to);
                let planes = Planes { input, terms, vectors, outputs: to, plane, per_output };
                kernels::correlate(
                    &planes,
                    &filter.values[inputs.start * filter.per_from..],
                    output,
                );
            }
        }
        // SAFETY: each task has its own positions or its own channels.
        unsafe { layout.scatter(output, &tile, outputs, target) };
    });
}

pub(crate) fn forward<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    x: &Tensor<D>,
    weight: &Tensor<D>,
    bias: Option<&Tensor<1>>,
) -> Tensor<D> {
    let (weight, bias) = (Dense::of(weight.clone()), bias.cloned().map(Dense::of));
    let (grid, dims) = (Grid::forward(geometry), geometry.output());
    let mut y = Unwritten::new(elements(dims));
    correlate(
        &Layout::new(&grid, groups(geometry, false), workspace),
        &View::of(x.clone()),
        |group| Filter::of_group(weight.values(), geometry, group, false),
        bias.as_ref().map(Dense::values),
        (y.shared(), dims),
    );
    // SAFETY: the tiles and their groups cover the output.
    unsafe { y.written() }.into_channels_last(of_rank(dims))
}

pub(crate) fn input_gradient<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    weight: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let (source, weight) = (View::of(gradient.clone()), Dense::of(weight.clone()));
    let (grids, dims) = (Grid::backward(geometry), geometry.input());
    let mut of_input = Grid::workspace(&grids, dims);
    for grid in &grids {
        let filter = |group| Filter::of_group(weight.values(), geometry, group, true);
        let layout = Layout::new(grid, groups(geometry, true), workspace);
        correlate(&layout, &source, filter, None, (of_input.shared(), dims));
    }
    // SAFETY: the classes cover it, or else it began as zeros.
    unsafe { of_input.written() }.into_channels_last(of_rank(dims))
}

fn parts(layout: &Layout, geometry: &Geometry, workspace: usize) -> usize {
    PARTS.min(layout.tiling.count()).min(workspace / 4 / elements(geometry.weight())).max(1)
}

pub(crate) fn weight_gradient<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    x: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let (x, gradient, grid) =
        (View::of(x.clone()), View::of(gradient.clone()), Grid::forward(geometry));
    let layout = &Layout::new(&grid, groups(geometry, false), workspace);
    let Layout { groups: groups @ Groups { count, from, to }, tiling, plane, .. } = *layout;
    let (len, per_output) = (elements(geometry.weight()), from * geometry.taps());
    let (terms, parts) = (layout.terms(geometry.taps()), parts(layout, geometry, workspace));
    let (mut total, mut later) = (Buffer::zeroed(len), Buffer::zeroed((parts - 1) * len));
    let copies = [&mut total[..]].into_iter().chain(later.chunks_mut(len));
    let tasks = copies.enumerate().flat_map(|(part, sums)| {
        let tiles = part * tiling.count() / parts..(part + 1) * tiling.count() / parts;
        let sums = sums.chunks_mut(groups.at_once() * to * per_output);
        pieces(count, groups.at_once()).zip(sums).map(move |(own, sums)| (tiles.clone(), own, sums))
    });
    type Task<'a> = (Range<usize>, Range<usize>, &'a mut [f32]);
    tasks::with_scratch(&mut Scratch::of(layout), tasks, |scratch, (tiles, own, sums): Task| {
        for tile in tiles.map(|tile| tiling.tile(tile)) {
            scratch.cover(layout, tile.extent);
            let Scratch { input, output, vectors, .. } = scratch;
            layout.gather_outputs(&gradient, &tile, Groups::channels(&own, to, &(0..to)), output);
            for inputs in pieces(from, groups.inputs_at_once()) {
                layout.gather(&x, &tile, Groups::channels(&own, from, &inputs), input);
                let each =
                    input.chunks(inputs.len() * layout.per_input()).zip(output.chunks(to * plane));
                for (sums, (input, output)) in sums.chunks_mut(to * per_output).zip(each) {
                    let terms = &terms[..inputs.len() * grid.tap_count()];
                    let planes = Planes { input, terms, vectors, outputs: to, plane, per_output };
                    kernels::sum(&planes, output, &mut sums[inputs.start * geometry.taps()..]);
                }
            }
        }
    });
    for part in later.chunks(len) {
        total.iter_mut().zip(part).for_each(|(total, part)| *total += part);
    }
    total.into_row_major(of_rank(geometry.weight()))
}

/// Floats that a pass uses as workspace.
pub(crate) fn scratch(geometry: &Geometry, workspace: usize, pass: Pass) -> usize {
    let of_grid = |grid: &Grid| {
        let layout = Layout::new(grid, groups(geometry, pass == Pass::InputGradient), workspace);
        let terms = 4 * layout.groups.inputs_at_once() * grid.tap_count();
        let copies =
            if pass == Pass::WeightGradient { parts(&layout, geometry, workspace) - 1 } else { 0 };
        layout.workers * layout.lens().iter().sum::<usize>()
            + terms
            + copies * elements(geometry.weight())
    };
    Grid::of_pass(geometry, pass).iter().map(of_grid).max().unwrap_or(0)
}

pub(crate) fn work(geometry: &Geometry, grids: &Grids, pass: Pass) -> Work {
    let groups @ Groups { count, from, to } = groups(geometry, pass == Pass::InputGradient);
    let of_grid = |grid: &Grid| {
        let (counts, lanes) = (grid.counts(), lanes());
        let lines = counts[..3].iter().product::<usize>();
        let per_line = grid.with_halo(counts)[3].min(counts[3].next_multiple_of(lanes));
        let vectors = (lines * per_line).div_ceil(lanes) as f64;
        let terms = (count * from * grid.tap_count()) as f64;
        let phases = grid.phase_count();
        let copies = count.div_ceil(groups.at_once()) * (from.div_ceil(CHANNELS) * phases + 1);
        let has_gaps = grid.tap_count() > 1 || grid.is_strided();
        let positions = (lines * counts[3]) as f64;
        // The price of a position covers a halo of its own size.
        let inputs = positions.max(layout::gathered(grid, groups) / 2.0);
        Work {
            products: vectors * terms * to as f64,
            vectors: vectors * terms * to.div_ceil(MOST_ROWS) as f64,
            turned: inputs * (count * from * phases) as f64 + positions * (count * to) as f64,
            loops: if has_gaps && counts[3] > 1 { (lines * copies) as f64 } else { 0.0 },
            launches: 1.0,
            ..Work::default()
        }
    };
    grids[pass as usize].iter().map(of_grid).sum()
}
