//! The GPU kernels of a convolution with one filter for each channel. Neighbouring threads take neighbouring channels.

use crate::conv::geometry::Geometry;
use crate::device::gpu::{assert_one_type, columns::Columns, words};
#[cfg(feature = "cubecl")]
use crate::device::gpu::{
    columns::add_up,
    prelude::{CubeTensor, Views, allocate, element_type},
    views::restrided,
    windows::extent,
};
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use crate::shape::elements;

/// Takes the input, the weight and perhaps a bias; or, for the input's gradient, the output's gradient and the weight. It
/// reads its first input once from memory and for the other taps from cache, and writes once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Filter {
    pub geometry: Geometry,
    pub is_backward: bool,
}

impl Filter {
    /// The shapes of what it reads and what it writes.
    fn shapes(&self) -> [[usize; 5]; 2] {
        let (input, output) = (self.geometry.input(), self.geometry.output());
        if self.is_backward { [output, input] } else { [input, output] }
    }
}

impl GpuKernel for Filter {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(inputs);
        Output::new(&self.geometry.dims(self.shapes()[1]), Storage::ChannelsLast).into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (x, weight, [from, to]) = (&inputs[0], &inputs[1], self.shapes());
        let y = allocate(x, &self.geometry.dims(to), x.dtype, Storage::ChannelsLast);
        let views =
            Views::new(Storage::ChannelsLast, to[1], [x, &y].into_iter().chain(inputs.get(2)));
        let (blocks, threads) = views.grid(elements(to));
        kernels::lean_depthwise::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of(weight),
            views.of_all(inputs.get(2)),
            views.of(&y),
            extent(from),
            extent(to),
            to[1] / views.vector_size,
            self.geometry.window(),
            self.is_backward,
            element_type(x),
        );
        vec![y]
    }
}

/// A thread sums this many taps at once, in its registers.
const TAPS_AT_ONCE: usize = 9;

/// One set for each group of taps.
fn columns(geometry: &Geometry) -> Columns {
    let rows = elements(geometry.output()) / geometry.groups;
    Columns::new(geometry.taps().div_ceil(TAPS_AT_ONCE), rows, geometry.groups)
}

pub(super) fn scratch(geometry: &Geometry) -> u64 {
    words(columns(geometry).splits * elements(geometry.weight()))
}

/// Takes the input and the output's gradient. It reads both once for every nine taps.
#[derive(Clone, Copy, Debug)]
pub(super) struct WeightGradient(pub Geometry);

impl GpuKernel for WeightGradient {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(inputs);
        Needs {
            scratch: scratch(&self.0),
            ..Output::new(&self.0.dims(self.0.weight()), Storage::RowMajor).into()
        }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (geometry, x, gradient, columns) = (self.0, &inputs[0], &inputs[1], columns(&self.0));
        let (taps, channels) = (geometry.taps(), geometry.groups);
        let total = allocate(x, &geometry.dims(geometry.weight()), x.dtype, Storage::RowMajor);
        let partial = allocate(
            x,
            &[columns.splits, taps * channels],
            burn::tensor::DType::F32,
            Storage::RowMajor,
        );
        let views = Views::new(Storage::ChannelsLast, channels, &inputs);
        let (blocks, threads, matrices) = columns.grid(&views);
        kernels::lean_depthwise_weight_gradient::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of(gradient),
            views.of(&partial),
            extent(geometry.input()),
            extent(geometry.output()),
            matrices,
            columns.lanes,
            geometry.window(),
            element_type(x),
        );
        add_up(
            &partial,
            &restrided(&total, vec![taps, channels], vec![1, taps]),
            Storage::RowMajor,
        );
        vec![total]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use super::TAPS_AT_ONCE;
    use crate::device::gpu::columns::{Matrices, column_sum, shared_sums};
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::windows::{Extent, Taps, over_tap, under_tap};

    #[cube(launch, address_type = "dynamic")]
    pub fn lean_depthwise<F: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        weight: LinearView<'_, F>,
        bias: Sequence<LinearView<'_, Vector<F, N>>>,
        mut y: LinearViewMut<'_, Vector<F, N>>,
        from: Extent,
        to: Extent,
        vectors: usize,
        #[comptime] taps: Taps,
        #[comptime] is_backward: bool,
        #[define(F)] _dtype: ElemType,
    ) {
        if y.is_in_bounds(ABSOLUTE_POS) {
            let (at, column) = (to.position(ABSOLUTE_POS / vectors), ABSOLUTE_POS % vectors);
            let count = comptime!(taps.count());
            let are_few = comptime!(taps.are_few());
            let mut sum = Vector::<f32, N>::zeroed();
            if comptime!(bias.len() > 0) {
                sum = Vector::cast_from(bias[0].read(column));
            }
            #[unroll(are_few)]
            for tap in 0..count {
                let (is_inside, row) = if is_backward {
                    over_tap(&from, &at, tap, taps)
                } else {
                    under_tap(&from, &at, tap, taps)
                };
                if is_inside {
                    let mut filter = Vector::<f32, N>::zeroed();
                    #[unroll]
                    for lane in 0..N::value() {
                        filter.insert(
                            lane,
                            f32::cast_from(weight.read((column * N::value() + lane) * count + tap)),
                        );
                    }
                    sum += filter * Vector::cast_from(x.read(row * vectors + column));
                }
            }
            y.write(ABSOLUTE_POS, Vector::cast_from(sum));
        }
    }

    /// Writes `[splits, taps, channels]`.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_depthwise_weight_gradient<F: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        gradient: LinearView<'_, Vector<F, N>>,
        mut partial: LinearViewMut<'_, Vector<f32, N>>,
        input: Extent,
        output: Extent,
        matrices: Matrices,
        #[comptime] lanes: usize,
        #[comptime] taps: Taps,
        #[define(F)] _dtype: ElemType,
    ) {
        let (share, vectors) = (matrices.share(), matrices.vectors);
        let count = comptime!(taps.count());
        let at_once = comptime!(count.min(TAPS_AT_ONCE));
        let first_tap =
            if comptime!(count > at_once) { share.set * at_once } else { 0usize.runtime() };
        let mut own = Array::<Vector<f32, N>>::new(at_once);
        #[unroll]
        for tap in 0..at_once {
            own[tap] = Vector::zeroed();
        }
        for row in range_stepped(share.first_row, share.end, share.step) {
            let at = output.position(row);
            let incoming = Vector::<f32, N>::cast_from(gradient.read(row * vectors + share.column));
            #[unroll]
            for tap in 0..at_once {
                let (is_inside, source) = under_tap(&input, &at, first_tap + tap, taps);
                if is_inside {
                    own[tap] +=
                        incoming * Vector::cast_from(x.read(source * vectors + share.column));
                }
            }
        }
        let mut sums = shared_sums::<N>();
        #[unroll]
        for tap in 0..at_once {
            let total = column_sum(&mut sums, own[tap], lanes);
            if share.writes && first_tap + tap < count {
                partial
                    .write((share.split * count + first_tap + tap) * vectors + share.column, total);
            }
        }
    }
}
