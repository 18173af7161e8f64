//! Convolution with 3×3 planes in 36 multiplications for 16 outputs, in place of 144.
//!
//! Each plane is cut into patches of 4×4 outputs. After a transform, each of a patch's 36 cells is
//! an independent matrix product over the channels and, in 3D, the kernel's depth.

mod transform;

use super::tiles::{Filter, Share, Shares, Tile, Tiling, dense_strides};
use crate::conv::geometry::Geometry;
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::product::{Onto, PANEL, Product};
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::{LANES, padded};
use crate::cpu::view::{Dense, View};
use crate::shape::{channels_last_strides, elements, of_rank, offsets, pieces};
use burn::tensor::Tensor;
use std::mem::MaybeUninit;
use std::ops::Range;
use transform::{Cells, Transform, scatter};

const CELLS: usize = 36;

pub(crate) fn supports(geometry: &Geometry) -> bool {
    let [_, height, width] = geometry.axes;
    let is_plain = geometry.axes.iter().all(|axis| axis.stride == 1 && axis.dilation == 1);
    geometry.groups == 1 && is_plain && [height.kernel, width.kernel] == [3, 3]
}

/// Whether it beats the direct form, by a count of vector operations.
pub(crate) fn pays(geometry: &Geometry) -> bool {
    let (depth, patches) = (geometry.axes[0].kernel, Patches::forward(geometry).count());
    let positions = elements(geometry.output()) / geometry.channels_out;
    let [inputs, outputs] = [geometry.channels_in, geometry.channels_out].map(|c| padded(c) as f64);
    let (weights, lanes) = (depth as f64 * inputs * outputs, LANES as f64);
    let per_patch = CELLS as f64 * weights / lanes + 40.0 * (inputs + outputs);
    let direct = positions as f64 * 9.0 * weights / lanes * geometry.channels_in as f64 / inputs;
    patches as f64 * per_patch + 40.0 * weights < 0.8 * direct
}

/// The patches of a correlation's output, as a grid over batch, row, column and depth.
/// Depth comes last, so that the planes under a kernel lie side by side.
#[derive(Clone, Copy)]
struct Patches {
    /// Of the output.
    dims: [usize; 5],
    inputs: usize,
    kernel_depth: usize,
    padding: [isize; 3],
}

impl Patches {
    fn forward(geometry: &Geometry) -> Self {
        let (padding, kernel_depth) =
            (geometry.axes.map(|axis| axis.padding), geometry.axes[0].kernel);
        Self { dims: geometry.output(), inputs: geometry.channels_in, kernel_depth, padding }
    }

    fn backward(geometry: &Geometry) -> Self {
        let padding = geometry.axes.map(|axis| axis.kernel as isize - 1 - axis.padding);
        Self {
            dims: geometry.input(),
            inputs: geometry.channels_out,
            padding,
            ..Self::forward(geometry)
        }
    }

    fn grid(&self) -> [usize; 4] {
        let [batch, _, depth, height, width] = self.dims;
        [batch, height.div_ceil(4), width.div_ceil(4), depth]
    }

    fn count(&self) -> usize {
        self.grid().iter().product()
    }

    fn workers(&self) -> usize {
        tasks::workers(
            (self.count() + LANES)
                * CELLS
                * self.kernel_depth
                * self.inputs
                * self.dims[1].div_ceil(LANES),
        )
    }

    /// The input patches under a box of output patches.
    fn reach(&self, [batch, rows, columns, depth]: [usize; 4]) -> [usize; 4] {
        [batch, rows, columns, depth + self.kernel_depth - 1]
    }

    /// Transforms a tile's input into `[cell][patch][channel]`.
    fn input(
        &self,
        source: &View,
        tile: &Tile,
        channels: Range<usize>,
        patch: &mut [f32],
        target: &mut [f32],
    ) {
        let (width, stride) = (padded(channels.len()), target.len() / CELLS);
        let reach = Tile { extent: self.reach(tile.extent), ..*tile };
        for (index, [n, d, h, w]) in corners(&reach).enumerate() {
            let origin = [n, d - self.padding[0], h - self.padding[1], w - self.padding[2]];
            source.gather(origin, [1, 1, 6, 6], channels.clone(), width, patch);
            Transform::Input.run(width, (patch, width), (&mut target[index * width..], stride));
        }
    }
}

/// Each patch's first position, over batch, depth, height and width.
fn corners(tile: &Tile) -> impl Iterator<Item = [isize; 4]> {
    let strides = dense_strides(tile.extent, 1);
    (0..tile.extent.iter().product()).map(move |index: usize| {
        let at =
            |axis: usize| (tile.origin[axis] + index / strides[axis] % tile.extent[axis]) as isize;
        [at(0), at(3), 4 * at(1), 4 * at(2)]
    })
}

/// Floats for 36 planes of `len`, spaced so that they do not compete for the same cache sets.
fn planes(len: usize) -> usize {
    CELLS * (len.next_multiple_of(2 * LANES) + LANES)
}

/// How a correlation uses the workspace.
struct Blocking {
    workers: usize,
    tiling: Tiling,
    panel: usize,
    panel_len: usize,
    /// Panels whose weights are transformed at one time.
    slab: usize,
    /// Of one patch, a tile's inputs, and its products.
    lens: [usize; 3],
}

impl Blocking {
    fn new(patches: &Patches, workspace: usize) -> Self {
        let (workers, inputs, outputs) =
            (patches.workers(), padded(patches.inputs), patches.dims[1]);
        let panel_len = |panel: usize| planes(patches.kernel_depth * inputs * panel);
        let widths = [PANEL, PANEL / 2, LANES].map(|panel| panel.min(padded(outputs)));
        let panel = widths
            .into_iter()
            .find(|panel| panel_len(*panel) <= workspace * 5 / 8)
            .unwrap_or(LANES);
        let lens = |extent: [usize; 4]| {
            let [reach, cells] =
                [patches.reach(extent), extent].map(|extent| extent.iter().product::<usize>());
            [CELLS * inputs.max(panel), planes(reach * inputs), planes(cells * panel)]
        };
        let room = workspace.saturating_sub(panel_len(panel)) / workers;
        // Weights that outgrow the cache are read once per tile, so they call for larger tiles.
        let most = if panel_len(panel) > 1 << 17 { 66 } else { 24 };
        let most = patches.count().div_ceil(workers).min(most);
        let tiling =
            Tiling::new(patches.grid(), most, |extent| lens(extent).iter().sum::<usize>() <= room);
        let lens = lens(tiling.extent);
        let left = workspace.saturating_sub(workers * lens.iter().sum::<usize>());
        let slab = (left / panel_len(panel)).clamp(1, outputs.div_ceil(panel));
        Self { workers, tiling, panel, panel_len: panel_len(panel), slab, lens }
    }

    fn scratch(&self) -> usize {
        self.workers * self.lens.iter().sum::<usize>() + self.slab * self.panel_len
    }
}

/// Transforms each panel's weights into `[cell][depth][from][to]`.
fn pack(
    patches: &Patches,
    (filter, is_flipped): (Filter, bool),
    panels: &[Range<usize>],
    blocking: &Blocking,
    packed: &mut [f32],
) {
    let (width, inputs, taps) = (blocking.panel, padded(patches.inputs), 9 * patches.kernel_depth);
    let target = Shared::new(packed);
    let tasks = panels
        .iter()
        .enumerate()
        .flat_map(|panel| pieces(inputs, LANES).map(move |from| (panel, from)));
    tasks::each(panels.len() * blocking.panel_len, tasks, |((index, to), from)| {
        let mut plane = [0.0; 9 * LANES];
        for columns in pieces(to.len(), LANES) {
            for (from, depth) in from
                .clone()
                .flat_map(|from| (0..patches.kernel_depth).map(move |depth| (from, depth)))
            {
                for (tap, row) in (9 * depth..).zip(plane.chunks_mut(LANES)) {
                    let to = to.start + columns.start..to.start + columns.end;
                    match from < patches.inputs {
                        true => {
                            let tap = if is_flipped { taps - 1 - tap } else { tap };
                            // SAFETY: the borrow is exclusive, and `row` writes nothing but values.
                            filter.row(to, from, tap, unsafe { Shared::new(row).part(0, LANES) })
                        }
                        false => row.fill(0.0),
                    }
                }
                let cells = Cells {
                    source: &plane,
                    source_stride: LANES,
                    target,
                    target_start: index * blocking.panel_len
                        + (depth * inputs + from) * width
                        + columns.start,
                    target_stride: blocking.panel_len / CELLS,
                    width: LANES,
                };
                // SAFETY: each task has its own panel and input channels.
                unsafe { Transform::Weight.shared(&cells) };
            }
        }
    });
}

fn correlate<const D: usize>(
    patches: Patches,
    workspace: usize,
    source: &View,
    filter: (Filter, bool),
    bias: Option<&[f32]>,
) -> Tensor<D> {
    let blocking = Blocking::new(&patches, workspace);
    let Blocking { workers, tiling, panel, panel_len, .. } = blocking;
    let (inputs, [_, outputs, _, height, width]) = (padded(patches.inputs), patches.dims);
    let mut y = Unwritten::new(elements(patches.dims));
    let mut packed = Buffer::scratch(blocking.slab * panel_len);
    let mut scratch: Vec<_> =
        (0..workers).map(|_| (blocking.lens.map(Buffer::scratch), Vec::new())).collect();
    let out_rows: Vec<usize> = (0..tiling.cells()).map(|patch| patch * panel).collect();
    let (target, strides) = (y.shared(), channels_last_strides(patches.dims));

    for panels in pieces(outputs, panel).collect::<Vec<_>>().chunks(blocking.slab) {
        pack(&patches, filter, panels, &blocking, &mut packed);
        tasks::with_scratch(
            &mut scratch,
            0..tiling.count(),
            |([patch, factors, products], left_rows), index| {
                let tile = tiling.tile(index);
                patches.input(source, &tile, 0..patches.inputs, patch, factors);
                offsets(left_rows, tile.extent, dense_strides(patches.reach(tile.extent), inputs));
                let (per_factor, per_product) = (factors.len() / CELLS, products.len() / CELLS);
                for (to, weights) in panels.iter().zip(packed.chunks(panel_len)) {
                    let columns = padded(to.len());
                    for cell in 0..CELLS {
                        let product = Product {
                            left: &factors[cell * per_factor..],
                            left_rows,
                            segments: &[0],
                            len: patches.kernel_depth * inputs,
                            left_step: 1,
                            right: &weights[cell * (panel_len / CELLS)..],
                            right_step: panel,
                            columns,
                            onto: Onto::Zero,
                            out_rows: &out_rows[..left_rows.len()],
                        };
                        product.write(&mut products[cell * per_product..]);
                    }
                    let bias = bias.map_or(&[0.0; PANEL][..], |bias| &bias[to.clone()]);
                    for (index, corner) in corners(&tile).enumerate() {
                        Transform::Output.run(
                            columns,
                            (&products[index * panel..], per_product),
                            (patch, columns),
                        );
                        let [n, d, h, w] = corner.map(|at| at as usize);
                        let mut rows: [_; 16] = std::array::from_fn(|cell| {
                            let (h, w) = (h + cell / 4, w + cell % 4);
                            let start =
                                n * strides[0] + d * strides[2] + h * strides[3] + w * strides[4];
                            // SAFETY: each task has its own patches.
                            (h < height && w < width)
                                .then(|| unsafe { target.part(start + to.start, to.len()) })
                        });
                        scatter(patch, columns, bias, &mut rows);
                    }
                }
            },
        );
    }
    // SAFETY: the patches and panels cover the output.
    unsafe { y.written() }.into_channels_last(of_rank(patches.dims))
}

pub(crate) fn forward<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    x: &Tensor<D>,
    weight: &Tensor<D>,
    bias: Option<&Tensor<1>>,
) -> Tensor<D> {
    let (weight, bias) = (Dense::of(weight.clone()), bias.cloned().map(Dense::of));
    let filter = (Filter::of_group(weight.values(), geometry, 0, false), false);
    correlate(
        Patches::forward(geometry),
        workspace,
        &View::of(x.clone()),
        filter,
        bias.as_ref().map(Dense::values),
    )
}

pub(crate) fn input_gradient<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    weight: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let weight = Dense::of(weight.clone());
    let filter = (Filter::of_group(weight.values(), geometry, 0, true), true);
    correlate(Patches::backward(geometry), workspace, &View::of(gradient.clone()), filter, None)
}

/// How a weight gradient uses the workspace.
struct Summing {
    workers: usize,
    tiling: Tiling,
    shares: Shares,
    /// Of one patch, a tile's inputs, its output gradients, and the running sums.
    lens: [usize; 4],
}

impl Summing {
    fn new(geometry: &Geometry, workspace: usize) -> Self {
        let patches = Patches::forward(geometry);
        let (workers, width) = (patches.workers(), padded(geometry.channels_out).min(PANEL));
        let room = workspace * 3 / 4 / workers;
        let at_once = room / 2 / (CELLS * patches.kernel_depth * width) / LANES * LANES;
        let at_once = [128, 64, 32]
            .into_iter()
            .find(|size| *size <= at_once)
            .unwrap_or(LANES)
            .min(padded(patches.inputs));
        let lens = |extent: [usize; 4]| {
            let [reach, cells] =
                [patches.reach(extent), extent].map(|extent| extent.iter().product::<usize>());
            let sums = planes(patches.kernel_depth * at_once * width);
            [CELLS * at_once.max(width), planes(reach * at_once), planes(cells * width), sums]
        };
        let tiling =
            Tiling::new(patches.grid(), 64, |extent| lens(extent).iter().sum::<usize>() <= room);
        let shares = Shares::new(geometry, at_once, tiling.count(), workers, workspace / 4);
        Self { workers, tiling, shares, lens: lens(tiling.extent) }
    }
}

pub(crate) fn weight_gradient<const D: usize>(
    geometry: &Geometry,
    workspace: usize,
    x: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let (x, gradient, patches) =
        (View::of(x.clone()), View::of(gradient.clone()), Patches::forward(geometry));
    let Summing { workers, tiling, shares, lens } = Summing::new(geometry, workspace);
    let mut scratch: Vec<_> = (0..workers).map(|_| lens.map(Buffer::scratch)).collect();

    let sum = |[patch, factors, of_output, sums]: &mut [Buffer; 4],
               share: &Share,
               target: Shared| {
        let (inputs, width) = (padded(share.inputs.len()), padded(share.outputs.len()));
        let [per_factor, per_gradient, per_sum] =
            [&*factors, of_output, sums].map(|planes| planes.len() / CELLS);
        let left_rows: Vec<usize> = (0..patches.kernel_depth * inputs).collect();
        let out_rows: Vec<usize> = left_rows.iter().map(|row| row * width).collect();
        let mut segments = Vec::new();
        for index in share.tiles.clone() {
            let tile = tiling.tile(index);
            patches.input(&x, &tile, share.inputs.clone(), patch, factors);
            for (index, corner) in corners(&tile).enumerate() {
                gradient.gather(corner, [1, 1, 4, 4], share.outputs.clone(), width, patch);
                Transform::OutputGradient.run(
                    width,
                    (patch, width),
                    (&mut of_output[index * width..], per_gradient),
                );
            }
            // Without a halo in depth, all patches are one stretch.
            let [batch, rows, columns, depth] = tile.extent;
            let stretches =
                if patches.kernel_depth == 1 { [1; 4] } else { [batch, rows, columns, 1] };
            offsets(&mut segments, stretches, dense_strides(patches.reach(tile.extent), inputs));
            for cell in 0..CELLS {
                let product = Product {
                    left: &factors[cell * per_factor..],
                    left_rows: &left_rows,
                    segments: &segments,
                    len: batch * rows * columns * depth / segments.len(),
                    left_step: inputs,
                    right: &of_output[cell * per_gradient..],
                    right_step: width,
                    columns: width,
                    onto: if index == share.tiles.start { Onto::Zero } else { Onto::Output },
                    out_rows: &out_rows,
                };
                product.write(&mut sums[cell * per_sum..]);
            }
        }
        for (from, depth) in (0..share.inputs.len())
            .flat_map(|from| (0..patches.kernel_depth).map(move |depth| (from, depth)))
        {
            Transform::WeightGradient.run(
                width,
                (&sums[(depth * inputs + from) * width..], per_sum),
                (patch, width),
            );
            for to in 0..share.outputs.len() {
                let start =
                    share.start + to * share.per_output + (from * patches.kernel_depth + depth) * 9;
                // SAFETY: shares do not overlap.
                let plane = unsafe { target.part(start, 9) };
                plane
                    .iter_mut()
                    .enumerate()
                    .for_each(|(tap, weight)| *weight = MaybeUninit::new(patch[tap * width + to]));
            }
        }
    };
    // SAFETY: the last loop writes each weight of the share.
    unsafe { shares.run(&mut scratch, sum) }
}

/// Floats borrowed by the forward pass, the input's gradient and the weight's gradient.
pub(crate) fn scratch(geometry: &Geometry, workspace: usize) -> [usize; 3] {
    let summing = Summing::new(geometry, workspace);
    [
        Blocking::new(&Patches::forward(geometry), workspace).scratch(),
        Blocking::new(&Patches::backward(geometry), workspace).scratch(),
        summing.workers * summing.lens.iter().sum::<usize>() + summing.shares.scratch(),
    ]
}
