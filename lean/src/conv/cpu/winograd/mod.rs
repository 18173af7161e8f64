//! Convolution with 3×3 planes in 36 multiplications for 16 outputs, in place of 144.
//!
//! Each plane is cut into patches of 4×4 outputs. After a transform, each of a patch's 36 cells is
//! an independent matmul over the channels and, in 3D, the kernel's depth.

mod streamed;
mod transform;

use super::tiles::{Filter, Share, Shares, Tile, Tiling, dense_strides};
use super::work::Work;
use crate::conv::geometry::{Geometry, Pass};
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::copy::{self, Axis};
use crate::cpu::matmul::{Matmul, Onto, PANEL};
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::{LANES, lanes, padded};
use crate::cpu::view::{Dense, View};
use crate::shape::{channels_last_strides, elements, of_rank, offsets, pieces};
use burn::tensor::Tensor;
use std::ops::Range;
use streamed::Stream;
use transform::{Cells, Transform, scatter};

const CELLS: usize = 36;

pub(crate) fn supports(geometry: &Geometry) -> bool {
    let [_, height, width] = geometry.axes;
    let is_plain = geometry.axes.iter().all(|axis| axis.stride == 1 && axis.dilation == 1);
    geometry.groups == 1 && is_plain && [height.kernel, width.kernel] == [3, 3]
}

pub(crate) fn work(geometry: &Geometry, workspace: usize, pass: Pass) -> Work {
    let patches = Patches::of_pass(geometry, pass);
    let [inputs, outputs] =
        [patches.inputs, patches.dims[1]].map(|channels| padded(channels) as f64);
    let (count, lanes) = (patches.count() as f64, lanes() as f64);
    let (cells, weights) = (count * CELLS as f64, patches.kernel_depth as f64 * inputs * outputs);
    let stream = Stream::new(&patches, workspace).filter(|_| pass != Pass::WeightGradient);
    // Stored, the transformed weights go to memory and back.
    let (rounds, per_weight) = stream.map_or((1.0, 200.0), |own| (own.tiling.count() as f64, 40.0));
    Work {
        products: cells * weights / lanes,
        vectors: (8.0 * cells * (inputs + outputs) + rounds * per_weight * weights) / lanes
            + cells * weights / outputs / 4.0,
        copied: cells * (inputs + outputs) + CELLS as f64 * weights,
        turned: rounds * 6.0 * weights,
        loops: count * (6.0 + 6.0 * (outputs / PANEL as f64).ceil()),
        launches: 2.0 * rounds,
    }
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
    fn of_pass(geometry: &Geometry, pass: Pass) -> Self {
        if pass == Pass::InputGradient { Self::backward(geometry) } else { Self::forward(geometry) }
    }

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

    /// Transforms a tile's products, as `[cell][patch][width]`, into the channels `to` of the output.
    ///
    /// # Safety
    ///
    /// No other thread may touch those.
    unsafe fn output(
        &self,
        tile: &Tile,
        to: &Range<usize>,
        (products, width): (&[f32], usize),
        bias: Option<&[f32]>,
        patch: &mut [f32],
        target: Shared,
    ) {
        let (columns, strides) = (padded(to.len()), channels_last_strides(self.dims));
        let bias = bias.map_or(&[0.0; PANEL][..], |bias| &bias[to.clone()]);
        for (index, corner) in corners(tile).enumerate() {
            let source = (&products[index * width..], products.len() / CELLS);
            Transform::Output.run(columns, source, (patch, columns));
            let [n, d, h, w] = corner.map(|at| at as usize);
            let mut rows: [_; 16] = std::array::from_fn(|cell| {
                let (h, w) = (h + cell / 4, w + cell % 4);
                let start = n * strides[0] + d * strides[2] + h * strides[3] + w * strides[4];
                (h < self.dims[3] && w < self.dims[4])
                    .then(|| unsafe { target.part(start + to.start, to.len()) })
            });
            scatter(patch, columns, bias, &mut rows);
        }
    }
}

/// Those of a correlation.
struct Weights<'a> {
    filter: Filter<'a>,
    bias: Option<&'a [f32]>,
    /// For the input's gradient.
    is_flipped: bool,
    inputs: usize,
    depth: usize,
}

impl Weights<'_> {
    /// Transforms a block into `target` from `start` on. `strides` are those of its cells, of the kernel's
    /// planes, and of the channels `from`, which may reach into the padding.
    ///
    /// # Safety
    ///
    /// No other thread may touch the block.
    unsafe fn transform(
        &self,
        from: Range<usize>,
        to: &Range<usize>,
        (target, start): (Shared, usize),
        strides: [usize; 3],
    ) {
        let (width, mut storage) = (padded(to.len()), [0.0; 9 * PANEL]);
        let plane = &mut storage[..9 * width];
        for (row, from) in from.enumerate() {
            for depth in 0..self.depth {
                if from < self.inputs {
                    let own = if self.is_flipped { self.depth - 1 - depth } else { depth };
                    self.filter.nine_taps(to.clone(), from, 9 * own, plane);
                } else {
                    plane.fill(0.0);
                }
                let cells = Cells {
                    source: plane,
                    source_stride: width,
                    target,
                    target_start: start + depth * strides[1] + row * strides[2],
                    target_stride: strides[0],
                    width,
                };
                let kind =
                    if self.is_flipped { Transform::FlippedWeight } else { Transform::Weight };
                unsafe { kind.shared(&cells) };
            }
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
        let storage = workspace.saturating_sub(panel_len(panel)) / workers;
        // Weights that outgrow the cache are read once per tile, so they call for larger tiles.
        let most = if panel_len(panel) > 1 << 17 { 66 } else { 24 };
        let most = patches.count().div_ceil(workers).min(most);
        let tiling = Tiling::new(patches.grid(), most, |extent| {
            lens(extent).iter().sum::<usize>() <= storage
        });
        let lens = lens(tiling.extent);
        let left = workspace.saturating_sub(workers * lens.iter().sum::<usize>());
        let slab = (left / panel_len(panel)).clamp(1, outputs.div_ceil(panel));
        Self { workers, tiling, panel, panel_len: panel_len(panel), slab, lens }
    }

    fn scratch(&self) -> usize {
        self.workers * self.lens.iter().sum::<usize>() + self.slab * self.panel_len
    }

    /// Transforms each panel's weights into `[cell][depth][from][to]`.
    fn pack(&self, weights: &Weights, panels: &[Range<usize>], packed: &mut [f32]) {
        let (inputs, target) = (padded(weights.inputs), Shared::new(packed));
        let strides = [self.panel_len / CELLS, inputs * self.panel, self.panel];
        let tasks = panels
            .iter()
            .enumerate()
            .flat_map(|panel| pieces(inputs, LANES).map(move |from| (panel, from)));
        tasks::each(panels.len() * self.panel_len, tasks, |((index, to), from)| {
            let start = index * self.panel_len + from.start * self.panel;
            // SAFETY: each task has its own panel and input channels.
            unsafe { weights.transform(from, to, (target, start), strides) };
        });
    }

    /// Writes all of `target`.
    fn run(&self, patches: &Patches, source: &View, weights: &Weights, target: Shared) {
        let Self { workers, tiling, panel, panel_len, .. } = *self;
        let (inputs, mut packed) = (padded(patches.inputs), Buffer::scratch(self.slab * panel_len));
        let mut scratch: Vec<_> =
            (0..workers).map(|_| (self.lens.map(Buffer::scratch), Vec::new())).collect();
        let out_rows: Vec<usize> = (0..tiling.cells()).map(|patch| patch * panel).collect();
        for panels in pieces(patches.dims[1], panel).collect::<Vec<_>>().chunks(self.slab) {
            self.pack(weights, panels, &mut packed);
            let tiles = (0..tiling.count()).map(|index| tiling.tile(index));
            tasks::with_scratch(
                &mut scratch,
                tiles,
                |([patch, factors, products], left_rows), tile| {
                    patches.input(source, &tile, 0..patches.inputs, patch, factors);
                    offsets(
                        left_rows,
                        tile.extent,
                        dense_strides(patches.reach(tile.extent), inputs),
                    );
                    let (per_factor, per_product) = (factors.len() / CELLS, products.len() / CELLS);
                    for (to, packed) in panels.iter().zip(packed.chunks(panel_len)) {
                        for cell in 0..CELLS {
                            let product = Matmul {
                                left: &factors[cell * per_factor..],
                                left_rows,
                                segments: &[0],
                                len: patches.kernel_depth * inputs,
                                left_step: 1,
                                right: &packed[cell * (panel_len / CELLS)..],
                                right_step: panel,
                                columns: padded(to.len()),
                                onto: Onto::Zero,
                                out_rows: &out_rows[..left_rows.len()],
                            };
                            product.write(&mut products[cell * per_product..]);
                        }
                        // SAFETY: each task has its own patches.
                        unsafe {
                            patches.output(
                                &tile,
                                to,
                                (products, panel),
                                weights.bias,
                                patch,
                                target,
                            )
                        };
                    }
                },
            );
        }
    }
}

fn correlate<const D: usize>(
    patches: Patches,
    workspace: usize,
    source: &View,
    (filter, is_flipped): (Filter, bool),
    bias: Option<&[f32]>,
) -> Tensor<D> {
    let weights =
        Weights { filter, bias, is_flipped, inputs: patches.inputs, depth: patches.kernel_depth };
    let mut y = Unwritten::new(elements(patches.dims));
    match Stream::new(&patches, workspace) {
        Some(stream) => stream.run(&patches, source, &weights, y.shared()),
        None => Blocking::new(&patches, workspace).run(&patches, source, &weights, y.shared()),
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
        let storage = workspace * 3 / 4 / workers;
        let at_once = storage / 2 / (CELLS * patches.kernel_depth * width) / LANES * LANES;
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
            Tiling::new(patches.grid(), 64, |extent| lens(extent).iter().sum::<usize>() <= storage);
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
                let product = Matmul {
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
            let start = share.start + (from * patches.kernel_depth + depth) * 9;
            let rows = Axis { len: share.outputs.len(), from: 1, to: share.per_output };
            // SAFETY: shares do not overlap.
            unsafe {
                copy::into_shared(patch, target, start, rows, Axis { len: 9, from: width, to: 1 })
            };
        }
    };
    // SAFETY: the last loop writes each weight of the share.
    unsafe { shares.run(&mut scratch, sum) }
}

/// Floats that a pass uses as workspace.
pub(crate) fn scratch(geometry: &Geometry, workspace: usize, pass: Pass) -> usize {
    if pass != Pass::WeightGradient {
        let patches = Patches::of_pass(geometry, pass);
        return Stream::new(&patches, workspace).map_or_else(
            || Blocking::new(&patches, workspace).scratch(),
            |own| own.scratch(&patches),
        );
    }
    let summing = Summing::new(geometry, workspace);
    summing.workers * summing.lens.iter().sum::<usize>() + summing.shares.scratch()
}
