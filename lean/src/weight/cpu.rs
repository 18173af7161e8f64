//! Dequantizes rows of a matrix on the CPU. Flex stores one byte for each value, whatever the scheme.

use super::{Rows, block_extent};
use crate::cpu::buffer::Buffer;
use crate::cpu::indices::Indices;
use crate::cpu::tasks;
use crate::device::Storage;
use crate::raw::Raw;
use burn::backend::{BackendTensor, DispatchKindConversion, Flex};
use burn::tensor::quantization::QuantScheme;
use burn::tensor::{DType, Tensor};

/// Flex keeps the second scale of a two-level scheme private.
pub(super) fn supports(scheme: &QuantScheme) -> bool {
    scheme.num_levels() < 2
}

/// The result is in `f32`.
pub(super) fn dequantize(matrix: Tensor<2>, rows: Rows) -> Raw {
    let (dims @ [count, width], dtype) = (matrix.dims(), matrix.dtype());
    let stored =
        <Raw as DispatchKindConversion<Flex>>::try_into_backend(matrix.inner().into_dispatch());
    let (DType::QFloat(scheme), Ok(BackendTensor::Quantized(stored))) = (dtype, stored) else {
        unreachable!("this kernel is chosen only for a quantized tensor of flex")
    };
    let rows: Vec<usize> = match rows {
        Rows::Between(range) => range.collect(),
        Rows::Listed(tokens) => {
            let row = |token: i64| {
                let row = usize::try_from(token).ok().filter(|row| *row < count);
                row.unwrap_or_else(|| panic!("the token {token} is not one of {count} rows"))
            };
            Indices::of(tokens.into_dispatch()).all().map(row).collect()
        }
    };
    let [block_rows, block_columns] = block_extent(&scheme, dims);
    let (values, scales) = (stored.tensor().to_contiguous(), stored.scales());
    let values = &values.storage::<i8>()[values.layout().start_offset()..];
    let mut output = Buffer::scratch(rows.len() * width);
    tasks::each(output.len(), output.chunks_mut(width).zip(&rows), |(output, row)| {
        let scales = &scales[row / block_rows * width.div_ceil(block_columns)..];
        let blocks =
            output.chunks_mut(block_columns).zip(values[row * width..].chunks(block_columns));
        for ((output, values), scale) in blocks.zip(scales) {
            output
                .iter_mut()
                .zip(values)
                .for_each(|(slot, value)| *slot = scale * f32::from(*value));
        }
    });
    output.into_raw(&[rows.len(), width], Storage::RowMajor)
}
