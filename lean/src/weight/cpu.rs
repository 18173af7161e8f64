//! Dequantizes rows of a matrix on the CPU. Flex stores one byte for each value, whatever the scheme.

use super::block_extent;
use crate::cpu::buffer::Buffer;
use crate::cpu::indices::Indices;
use crate::cpu::tasks;
use crate::device::{CpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use burn::backend::{BackendTensor, DispatchKindConversion, Flex, TensorMetadata};
use burn::tensor::quantization::QuantScheme;
use burn::tensor::{DType, Tensor};
use std::ops::Range;

/// Flex keeps the second scale of a two-level scheme private.
pub(super) fn supports(scheme: &QuantScheme) -> bool {
    scheme.num_levels() < 2
}

/// Takes a quantized matrix and perhaps a list of rows. Without the list, it gives `count` rows from `first` on. They are in `f32`.
pub(super) struct Dequantize {
    pub first: usize,
    pub count: usize,
}

impl CpuKernel for Dequantize {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let dims = [self.count, inputs[0].shape()[1]];
        Output { dtype: Some(DType::F32), ..Output::new(&dims, Storage::RowMajor) }.into()
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let matrix = Tensor::from_dispatch(inputs.remove(0));
        vec![dequantize(matrix, self.first..self.first + self.count, inputs.pop())]
    }
}

fn dequantize(matrix: Tensor<2>, range: Range<usize>, listed: Option<Raw>) -> Raw {
    let (dims @ [count, width], dtype) = (matrix.dims(), matrix.dtype());
    let stored =
        <Raw as DispatchKindConversion<Flex>>::try_into_backend(matrix.inner().into_dispatch());
    let (DType::QFloat(scheme), Ok(BackendTensor::Quantized(stored))) = (dtype, stored) else {
        unreachable!("this kernel is chosen only for a quantized tensor of flex")
    };
    let rows: Vec<usize> = match listed {
        None => range.collect(),
        Some(tokens) => {
            let row = |token: i64| {
                let row = usize::try_from(token).ok().filter(|row| *row < count);
                row.unwrap_or_else(|| panic!("the token {token} is not one of {count} rows"))
            };
            Indices::of(tokens).all().map(row).collect()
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
