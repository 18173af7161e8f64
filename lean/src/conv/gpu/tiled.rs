//! A weight's gradient as a matmul of the output's gradient with the input's windows, which are never unfolded.
//!
//! That product is small and its inner axis is long, so the backend's implicit GEMM, which gives each tile of it to one
//! block, leaves most of a GPU idle. This kernel splits the inner axis among blocks. A weight with enough tiles of its own goes to
//! the implicit GEMM, which has the tensor cores.

use crate::conv::geometry::Geometry;
use crate::device::gpu::{BLOCKS_TO_FILL, MAX_VECTOR, assert_one_type, words};
#[cfg(feature = "cubecl")]
use crate::device::gpu::{
    columns::add_up,
    prelude::{CubeDim, CubeTensor, Views, allocate, element_type},
    windows::extent,
};
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use crate::shape::elements;

/// A block is a square of threads, and takes as many positions at a time as it has threads on a side.
const SIDE: usize = 16;

/// Each group's gradient is a matrix with a row for each output channel, and a column for each tap and input channel.
pub(super) struct Tiling {
    /// Rows and columns that one thread sums.
    per_thread: [usize; 2],
    tiles: [usize; 2],
    /// Blocks that share a tile.
    splits: usize,
    weights: usize,
}

impl Tiling {
    pub fn new(geometry: &Geometry) -> Self {
        /// Fewer positions would not pay for a block's partial sums.
        const MIN_POSITIONS: usize = 256;
        /// The operands are at least this many times larger than the partial sums.
        const OPERANDS_PER_SUM: usize = 4;
        let weights = elements(geometry.weight());
        let sizes = [geometry.channels_out / geometry.groups, weights / geometry.channels_out];
        let per_thread = sizes.map(|size| size.div_ceil(SIDE).next_power_of_two().min(MAX_VECTOR));
        let tiles = [0, 1].map(|axis| sizes[axis].div_ceil(SIDE * per_thread[axis]));
        let (input, output) = (elements(geometry.input()), elements(geometry.output()));
        let splits = (BLOCKS_TO_FILL / (geometry.groups * tiles[0] * tiles[1]))
            .min(output / geometry.channels_out / MIN_POSITIONS)
            .min((input + output) / (OPERANDS_PER_SUM * weights));
        Self { per_thread, tiles, splits: splits.max(1), weights }
    }

    pub fn scratch(&self) -> u64 {
        if self.splits > 1 { words(self.splits * self.weights) } else { 0 }
    }
}

/// Takes the input and the output's gradient. It reads the gradient once for each column of tiles, and the input once for each
/// tap and row of tiles; blocks that run together find most of that in cache.
#[derive(Clone, Copy, Debug)]
pub(super) struct WeightGradient(pub Geometry);

impl GpuKernel for WeightGradient {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(inputs);
        let output = Output::new(&self.0.dims(self.0.weight()), Storage::ChannelsLast);
        Needs { scratch: Tiling::new(&self.0).scratch(), ..output.into() }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (geometry, x, gradient, tiling) =
            (self.0, &inputs[0], &inputs[1], Tiling::new(&self.0));
        let found = match geometry.first_axis {
            _ if tiling.splits > 1 => None,
            0 => implicit_gemm::<3>(&geometry, x, gradient),
            1 => implicit_gemm::<2>(&geometry, x, gradient),
            _ => implicit_gemm::<1>(&geometry, x, gradient),
        };
        if let Some(found) = found {
            return vec![found];
        }
        let total = allocate(x, &geometry.dims(geometry.weight()), x.dtype, Storage::ChannelsLast);
        let dims = [tiling.splits, tiling.weights];
        let partial = (tiling.splits > 1)
            .then(|| allocate(x, &dims, burn::tensor::DType::F32, Storage::RowMajor));
        let sums = partial.as_ref().unwrap_or(&total);
        let views = Views::new(Storage::ChannelsLast, 1, [x, gradient, sums]);
        let ([outputs, inputs, ..], [row_tiles, column_tiles]) = (geometry.weight(), tiling.tiles);
        let (groups, positions) = (geometry.groups, elements(geometry.output()) / outputs);
        kernels::lean_weight_gradient::launch(
            &views.client,
            views.blocks(tiling.splits * groups * row_tiles * column_tiles),
            CubeDim::new_2d(SIDE as u32, SIDE as u32),
            views.address_type,
            tiling.per_thread[0],
            tiling.per_thread[1],
            views.of(x),
            views.of(gradient),
            views.of(sums),
            extent(geometry.input()),
            extent(geometry.output()),
            kernels::ProductLaunch::new(
                groups,
                outputs / groups,
                inputs,
                positions,
                row_tiles,
                column_tiles,
                tiling.splits,
            ),
            geometry.window(),
            [x, sums].map(element_type),
        );
        partial.iter().for_each(|partial| add_up(partial, &total, Storage::ChannelsLast));
        vec![total]
    }
}

/// `None` where the backend would copy an operand or pad the result, or has no tensor cores for the type.
#[cfg(feature = "cubecl")]
fn implicit_gemm<const N: usize>(
    geometry: &Geometry,
    x: &CubeTensor,
    gradient: &CubeTensor,
) -> Option<CubeTensor> {
    use burn::tensor::ops::ConvOptions;
    use burn_cubecl::kernel::conv::{ConvStrategy, conv_weight_backward};
    let row = geometry.channels_in * x.dtype.size();
    let axes: [_; N] = std::array::from_fn(|at| geometry.axes[at + 3 - N]);
    let is_able = geometry.groups == 1
        && axes.iter().all(|axis| axis.symmetric_padding().is_some())
        && crate::device::gpu::padded_row(row) == row
        && [x, gradient].iter().all(|operand| operand.meta.strides()[1] == 1);
    let [stride, padding, dilation] = [
        axes.map(|axis| axis.stride),
        axes.map(|axis| axis.padding as usize),
        axes.map(|axis| axis.dilation),
    ];
    let (shape, options) =
        (geometry.dims(geometry.weight()).into(), ConvOptions::new(stride, padding, dilation, 1));
    is_able.then(|| {
        conv_weight_backward(
            x.clone(),
            gradient.clone(),
            shape,
            options,
            ConvStrategy::ImplicitGemm,
        )
        .ok()
    })?
}

#[cfg(feature = "cubecl")]
mod kernels {
    use super::SIDE;
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::windows::{Extent, Taps, under_tap};

    #[derive(CubeLaunch, CubeType)]
    pub struct Product {
        groups: usize,
        /// Channels of one group.
        outputs: usize,
        inputs: usize,
        /// Of the output, over all samples.
        positions: usize,
        row_tiles: usize,
        column_tiles: usize,
        splits: usize,
    }

    /// Writes `[splits, output channels, taps, input channels]`. A thread sums `R` rows and `C` columns. In each round it loads
    /// that many values of both operands at one position into shared memory.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_weight_gradient<F: Float, S: Float, R: Size, C: Size>(
        x: LinearView<'_, F>,
        gradient: LinearView<'_, F>,
        mut sums: LinearViewMut<'_, S>,
        input: Extent,
        output: Extent,
        product: Product,
        #[comptime] taps: Taps,
        #[define(F, S)] _dtypes: [ElemType; 2],
    ) {
        let (across, down) = (UNIT_POS_X as usize, UNIT_POS_Y as usize);
        let tiles = product.row_tiles * product.column_tiles;
        let (group, split) = (CUBE_POS / tiles % product.groups, CUBE_POS / tiles / product.groups);
        let first_row = CUBE_POS % tiles / product.column_tiles * SIDE * R::value();
        let first_column = (CUBE_POS % product.column_tiles * SIDE + across) * C::value();
        let columns = product.inputs * comptime!(taps.count());

        let mut gradients = Shared::<[Vector<f32, R>]>::new_slice(comptime!(SIDE * SIDE));
        let mut windows = Shared::<[Vector<f32, C>]>::new_slice(comptime!(SIDE * SIDE));
        let mut own = Array::<Vector<f32, C>>::new(R::value());
        #[unroll]
        for row in 0..R::value() {
            own[row] = Vector::zeroed();
        }
        for first in range_stepped(split * SIDE, product.positions, product.splits * SIDE) {
            let position = first + down;
            let mut incoming = Vector::<f32, R>::zeroed();
            let mut window = Vector::<f32, C>::zeroed();
            if position < product.positions {
                #[unroll]
                for lane in 0..R::value() {
                    let row = first_row + across * R::value() + lane;
                    if row < product.outputs {
                        let at = (position * product.groups + group) * product.outputs + row;
                        incoming.insert(lane, f32::cast_from(gradient.read(at)));
                    }
                }
                let place = output.position(position);
                #[unroll]
                for lane in 0..C::value() {
                    let column = first_column + lane;
                    let (is_inside, source) =
                        under_tap(&input, &place, column / product.inputs, taps);
                    if is_inside && column < columns {
                        let at = (source * product.groups + group) * product.inputs
                            + column % product.inputs;
                        window.insert(lane, f32::cast_from(x.read(at)));
                    }
                }
            }
            gradients[UNIT_POS as usize] = incoming;
            windows[UNIT_POS as usize] = window;
            sync_cube();
            #[unroll]
            for inner in 0..SIDE {
                let (left, right) =
                    (gradients[inner * SIDE + down], windows[inner * SIDE + across]);
                #[unroll]
                for row in 0..R::value() {
                    own[row] += right * Vector::new(left.extract(row));
                }
            }
            sync_cube();
        }

        #[unroll]
        for own_row in 0..R::value() {
            let row = first_row + down * R::value() + own_row;
            let start =
                ((split * product.groups + group) * product.outputs + row) * columns + first_column;
            #[unroll]
            for lane in 0..C::value() {
                if split < product.splits && row < product.outputs && first_column + lane < columns
                {
                    sums.write(start + lane, S::cast_from(own[own_row].extract(lane)));
                }
            }
        }
    }
}
