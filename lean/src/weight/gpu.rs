//! The GPU kernel that dequantizes rows of a matrix.

#[cfg(feature = "cubecl")]
use crate::device::gpu::prelude::{CubeTensor, Views, allocate, element_type};
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn::tensor::quantization::{QuantScheme, QuantStore, ScaleDtype};

/// Burn's default storage: the values of a row packed into words of 32 bits.
pub(super) fn supports(scheme: &QuantScheme) -> bool {
    scheme.store == QuantStore::PackedU32(0)
        && scheme.num_levels() < 2
        && matches!(scheme.scale_dtype(), ScaleDtype::F32 | ScaleDtype::F16 | ScaleDtype::BF16)
}

/// Takes a quantized matrix and perhaps a list of rows. Without the list, it gives `count` rows from `first` on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dequantize {
    pub first: usize,
    pub count: usize,
    pub dtype: DType,
}

impl GpuKernel for Dequantize {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let dims = [self.count, inputs[0].shape()[1]];
        Output { dtype: Some(self.dtype), ..Output::new(&dims, Storage::RowMajor) }.into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (matrix, listed) = (&inputs[0], inputs.get(1));
        let (DType::QFloat(scheme), Some((words, scales))) =
            (matrix.dtype, matrix.quantized_handles())
        else {
            unreachable!("this kernel is chosen only for a quantized tensor")
        };
        let dims @ [_, width] = matrix.shape().dims();
        let [block_rows, block_columns] = super::block_extent(&scheme, dims);
        let output = allocate(matrix, &[self.count, width], self.dtype, Storage::RowMajor);
        let views = Views::new(Storage::RowMajor, 1, [&output, &words]);
        let (blocks, threads) = views.grid(self.count * width);
        kernels::lean_dequantize::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.of(&words),
            views.of(&scales),
            views.of_all(listed),
            views.of(&output),
            self.first,
            width,
            block_rows,
            block_columns,
            scheme.size_bits_value(),
            [&output, &scales, listed.unwrap_or(&words)].map(element_type),
        );
        vec![output]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;

    /// A thread has one element. A value has `bits` bits, in two's complement.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_dequantize<F: Float, S: Float, I: Int>(
        words: LinearView<'_, u32>,
        scales: LinearView<'_, S>,
        listed: Sequence<LinearView<'_, I>>,
        mut output: LinearViewMut<'_, F>,
        first: usize,
        width: usize,
        block_rows: usize,
        block_columns: usize,
        #[comptime] bits: usize,
        #[define(F, S, I)] _dtypes: [ElemType; 3],
    ) {
        if output.is_in_bounds(ABSOLUTE_POS) {
            let (line, column) = (ABSOLUTE_POS / width, ABSOLUTE_POS % width);
            let row = if comptime!(listed.len() > 0) {
                usize::cast_from(listed[0].read(line))
            } else {
                first + line
            };
            let per_word = comptime!(32 / bits);
            let word = words.read_checked(row * width.div_ceil(per_word) + column / per_word);
            let code =
                (word >> u32::cast_from(column % per_word * bits)) & comptime!((1u32 << bits) - 1);
            let sign = code & comptime!(1u32 << (bits - 1));
            let value = f32::cast_from(code) - 2.0 * f32::cast_from(sign);
            let block = row / block_rows * width.div_ceil(block_columns) + column / block_columns;
            output.write(
                ABSOLUTE_POS,
                F::cast_from(value * f32::cast_from(scales.read_checked(block))),
            );
        }
    }
}
