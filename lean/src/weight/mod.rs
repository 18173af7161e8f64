//! Reads a module's weights in any of the forms that Burn gives them: plain, quantized, or under a LoRA adapter.

mod cpu;
mod gpu;

use crate::cpu::half;
use crate::device::{
    self, Call, CpuKernel, GpuKernel, Implementation, Kernels, default_workspace, select,
};
use crate::shape::pieces;
use burn::module::Param;
use burn::tensor::quantization::{QuantMode, QuantScheme, QuantValue};
use burn::tensor::{DType, Int, Tensor};
use std::ops::Range;

const KERNELS: Kernels = Kernels::cpu_and_gpu("dequantizing a part of a matrix");

pub(crate) fn is_quantized<const D: usize>(tensor: &Tensor<D>) -> bool {
    matches!(tensor.dtype(), DType::QFloat(_))
}

/// The whole weight in floats. It is for vectors and filters, and a matrix is read as a [`Matrix`].
pub(crate) fn dense<const D: usize>(weight: &Param<Tensor<D>>) -> Tensor<D> {
    weight.val().dequantize()
}

/// The matrix `base + scale · down · up`, with the product not multiplied out.
#[derive(Clone, Debug)]
pub(crate) struct Matrix {
    /// It may be quantized, and under an adapter it may have another type than the adapter.
    pub base: Tensor<2>,
    pub adapter: Option<Adapter>,
}

#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    pub down: Tensor<2>,
    pub up: Tensor<2>,
    pub scale: f64,
}

impl Matrix {
    pub fn of(weight: &Param<Tensor<2>>) -> Self {
        let Some(lora) = weight.adapter() else {
            return Self { base: weight.val(), adapter: None };
        };
        let adapter = Adapter { down: dense(&lora.a), up: dense(&lora.b), scale: lora.scale };
        let base = weight.base();
        // Only a frozen matrix can be converted block by block.
        let base = if base.is_tracked() { base.cast(adapter.down.dtype()) } else { base };
        Self { base, adapter: Some(adapter) }
    }
}

/// Some rows of a matrix.
#[expect(clippy::large_enum_variant, reason = "it is only passed on")]
pub(crate) enum Rows {
    Between(Range<usize>),
    Listed(Tensor<1, Int>),
}

impl Rows {
    fn len(&self) -> usize {
        match self {
            Self::Between(range) => range.len(),
            Self::Listed(rows) => rows.dims()[0],
        }
    }
}

/// A frozen matrix that is read in another type than it is stored in, a few rows at a time.
///
/// Burn slices a quantized tensor by dequantizing all of it, so the kernels here read its storage.
pub(crate) struct Converted {
    stored: Tensor<2>,
    dtype: DType,
    implementation: Implementation,
}

impl Converted {
    /// `stored` is off the graph.
    pub fn new(stored: Tensor<2>, dtype: DType) -> Self {
        let call = Call::on(&stored.device(), dtype);
        let DType::QFloat(scheme) = stored.dtype() else {
            return Self { implementation: select(&KERNELS, call), stored, dtype };
        };
        let is_supported = has_integer_values(&scheme)
            && match select(&KERNELS, Call::on(&stored.device(), dtype)) {
                Implementation::Gpu => gpu::supports(&scheme),
                _ => cpu::supports(&scheme),
            };
        let implementation =
            select(&KERNELS, call.unless(!is_supported, "this quantization scheme"));
        let stored = match implementation {
            Implementation::Portable(_) => stored.dequantize(),
            _ => stored,
        };
        Self { stored, dtype, implementation }
    }

    /// The rows in blocks that are each a small share of the matrix, for a matmul with so many `results`.
    pub fn blocks(&self, results: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        const LEAST_BLOCKS: usize = 8;
        /// A smaller block saves too little to pay for its matmul's overhead.
        const LEAST_ELEMENTS: usize = 1 << 14;
        let [count, width] = self.stored.dims();
        let most = default_workspace(&self.stored.device()) / self.dtype.size();
        // On a GPU, adding up the blocks' products takes a temporary as large as the results anyway.
        let least = if self.implementation == Implementation::Gpu {
            results.max(LEAST_ELEMENTS)
        } else {
            LEAST_ELEMENTS
        };
        let elements = (count * width / LEAST_BLOCKS).max(least).min(most);
        device::rounds(&self.stored.device(), pieces(count, elements / width))
    }

    pub fn rows(&self, rows: Rows) -> Tensor<2> {
        let stored = self.stored.clone();
        match (self.implementation, rows) {
            (_, Rows::Between(range)) if !is_quantized(&stored) => {
                half::cast(stored.slice_dim(0, range), self.dtype)
            }
            (_, Rows::Listed(rows)) if !is_quantized(&stored) => {
                half::cast(stored.select(0, rows), self.dtype)
            }
            (implementation, rows) => {
                let (count, dtype) = (rows.len(), self.dtype);
                let (first, listed) = match rows {
                    Rows::Between(range) => (range.start, None),
                    Rows::Listed(rows) => (0, Some(rows.into_dispatch())),
                };
                let inputs = [stored.into_dispatch()].into_iter().chain(listed);
                match implementation {
                    Implementation::Gpu => Tensor::from_dispatch(
                        gpu::Dequantize { first, count, dtype }.launch_one(inputs),
                    ),
                    _ => half::cast(
                        Tensor::from_dispatch(cpu::Dequantize { first, count }.launch_one(inputs)),
                        dtype,
                    ),
                }
            }
        }
    }
}

fn has_integer_values(scheme: &QuantScheme) -> bool {
    use QuantValue::{Q2F, Q2S, Q4F, Q4S, Q8F, Q8S};
    scheme.mode == QuantMode::Symmetric && matches!(scheme.value, Q8F | Q8S | Q4F | Q4S | Q2F | Q2S)
}

/// The rows and the columns that share a scale.
fn block_extent(scheme: &QuantScheme, dims: [usize; 2]) -> [usize; 2] {
    let blocks = scheme.block_size().map_or(vec![1; 2], |block| block.num_blocks(&dims));
    [0, 1].map(|axis| dims[axis].div_ceil(blocks[axis]))
}
