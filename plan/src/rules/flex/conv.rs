//! Flex's convolutions. Each copies whatever is not row-major.

use super::Flex;
use super::basic::{Reduction, in_f32_if, reduced, zeroed};
use super::gemm::Product;
use crate::memory::Tensor;
use crate::rules::conv::{Options, Pass, three};

/// Output positions that a convolution unfolds at a time.
const TILE: usize = 512;
/// The most that a transposed convolution unfolds at a time.
const COLUMNS_BYTES: usize = 8 << 20;
const PARALLEL_ELEMENTS: usize = 1 << 18;

/// A range of positions, which the direct forms keep for each tap along an axis.
const RANGE_BYTES: usize = 16;

fn volume(dims: &[usize]) -> usize {
    dims[2..].iter().product()
}

impl Flex {
    pub(super) fn convolve(
        &self,
        pass: Pass,
        options: Options,
        inputs: &[Tensor],
        dims: &[usize],
        is_bf16: bool,
    ) -> Tensor {
        let transposed = |x, weight| {
            in_f32_if(is_bf16, &[x, weight], |given| {
                self.conv_transposed(&given[0], &given[1], options, dims)
            })
        };
        match pass {
            Pass::Forward => self.conv_of_type([&inputs[0], &inputs[1]], options, dims, is_bf16),
            Pass::Transposed => transposed(&inputs[0], &inputs[1]),
            Pass::OfInput => transposed(&inputs[2], &inputs[1]),
            Pass::OfWeight => {
                self.weight_gradient([&inputs[0], &inputs[2]], options, dims, is_bf16)
            }
            Pass::OfTransposedWeight => {
                self.weight_gradient([&inputs[2], &inputs[0]], options, dims, is_bf16)
            }
            Pass::OfBias => {
                let rows = inputs[2].swapped().reshaped(&[dims[0], inputs[2].len() / dims[0]]);
                reduced(rows, 1, Reduction::Sum).reshaped(dims)
            }
        }
    }

    fn conv_of_type(
        &self,
        operands: [&Tensor; 2],
        options: Options,
        dims: &[usize],
        is_bf16: bool,
    ) -> Tensor {
        in_f32_if(is_bf16, &operands, |given| self.conv(&given[0], &given[1], options, dims))
    }

    fn conv(&self, x: &Tensor, weight: &Tensor, options: Options, dims: &[usize]) -> Tensor {
        let (x, weight) = (x.contiguous(), weight.contiguous());
        let ([batch, inputs], [outputs, per_group]) =
            ([x.dims()[0], x.dims()[1]], [weight.dims()[0], weight.dims()[1]]);
        let (input, kernel, positions) =
            (three(&x.dims()[2..], 1), three(&weight.dims()[2..], 1), volume(dims));
        let Options { stride, dilation, padding, groups } = options;
        let is_padded = padding.map(|padding| padding > 0);
        let (is_unpadded, terms) = (is_padded == [false; 3], per_group * volume(&weight.dims()));
        let is_flat = [kernel[0], input[0], stride[0], dilation[0]] == [1; 4] && !is_padded[0];
        let is_depthwise = per_group == 1 && groups == inputs && outputs == inputs;
        let is_narrow = groups == 1 && inputs <= 4 && outputs <= 16;
        let is_short_line = groups == 1
            && is_unpadded
            && dilation == [1; 3]
            && [kernel[0], kernel[1], input[0], input[1]] == [1; 4];

        let product = |n, k, right_is_row_major| Product {
            m: outputs / groups,
            n,
            k,
            left_is_row_major: true,
            right_is_row_major,
        };
        let is_pointwise = kernel == [1; 3] && stride == [1; 3] && is_unpadded;
        if !is_pointwise && is_flat && (is_depthwise || is_narrow) {
            let _ranges = x.memory().allocate((RANGE_BYTES * (kernel[1] + kernel[2])) as u64);
            return x.like(dims);
        }
        if is_pointwise
            || (x.element_size > 2
                && is_short_line
                && inputs >= 32
                && kernel[2] <= 8
                && positions <= 800)
        {
            let output = x.like(dims);
            self.pack(&output, product(positions, per_group, stride[2] == 1), batch);
            return output;
        }
        // The weights and the input are rearranged once, and each thread unfolds a tile.
        let (_rearranged, output) =
            ([weight.like(&weight.dims()), x.like(&x.dims())], x.like(dims));
        let (tile, tasks) = (positions.min(TILE), batch * positions.div_ceil(TILE));
        let whole_tiles = (batch * (positions / TILE).max(1)).min(self.packing.threads);
        let unfolded = whole_tiles * tile
            + if whole_tiles < tasks.min(self.packing.threads) { positions % TILE } else { 0 };
        let _tiles = x.scratch(unfolded * (terms + outputs / groups));
        self.pack(&output, product(tile, terms, false), tasks);
        output
    }

    fn conv_transposed(
        &self,
        x: &Tensor,
        weight: &Tensor,
        options: Options,
        dims: &[usize],
    ) -> Tensor {
        let (x, weight) = (x.contiguous(), weight.contiguous());
        let (output, rows) = (x.like(dims), weight.len() / weight.dims()[0]);
        let tile = (COLUMNS_BYTES / x.element_size as usize / rows).clamp(1, volume(&x.dims()));
        let tasks = if output.len() >= PARALLEL_ELEMENTS { dims[0] * options.groups } else { 1 };
        let _columns = x.scratch(tasks.min(self.packing.threads) * rows * tile);
        let k = x.dims()[1] / options.groups;
        for n in [tile, volume(&x.dims()) % tile] {
            self.pack(
                &output,
                Product { m: rows, n, k, left_is_row_major: false, right_is_row_major: true },
                tasks,
            );
        }
        output
    }

    /// A convolution of the input with the output's gradient, with batch and channels swapped.
    /// Where the stride leaves input unread, its result is larger than the weight.
    fn weight_gradient(
        &self,
        [x, gradient]: [&Tensor; 2],
        options: Options,
        dims: &[usize],
        is_bf16: bool,
    ) -> Tensor {
        let Options { stride, dilation, padding, groups } = options;
        let whole = (groups > 1).then(|| zeroed(x.like(dims)));
        let [x, gradient] = [x, gradient].map(|tensor| {
            tensor.swapped().view(|layout| layout.narrow(0, 0, layout.shape()[0] / groups))
        });
        let size = |axis: usize| {
            let at = axis + 3 - dims.len();
            let span = (gradient.dims()[axis] - 1) * stride[at] + 1;
            ((x.dims()[axis] + padding[at]).saturating_sub(span) / dilation[at] + 1).max(dims[axis])
        };
        let computed: Vec<usize> =
            [dims[1], dims[0] / groups].into_iter().chain((2..dims.len()).map(size)).collect();
        let options = Options { stride: dilation, dilation: stride, padding, groups: 1 };
        let part = self.conv_of_type([&x, &gradient], options, &computed, is_bf16).swapped();
        let part = (2..dims.len())
            .fold(part, |part, axis| part.view(|layout| layout.narrow(axis, 0, dims[axis])));
        whole.inspect(|_| drop(part.contiguous())).unwrap_or(part)
    }
}
