//! Quantized matrices on any device. A capture device has none, so there they are the outputs of recorded kernels.

use crate::needs::{Output, Storage};
use crate::recorder::{gpu_buffer_limit, is_capture, record_kernel};
use burn::tensor::quantization::QuantScheme;
use burn::tensor::{DType, Device, Tensor};

/// What a quantized tensor takes, with its scales in `f32`. Flex stores a byte for each value, and a GPU packs them.
pub fn quantized_bytes(dims: &[usize], scheme: &QuantScheme, device: &Device) -> u64 {
    let is_packed = match is_capture(device) {
        true => gpu_buffer_limit(device).is_some(),
        false => device.clone().inner() != Device::flex(),
    };
    let bits = if is_packed { scheme.size_bits_value() } else { 8 };
    let scales = scheme.block_size().map_or(1, |block| block.num_blocks(dims).iter().product());
    (dims.iter().product::<usize>() * bits / 8 + scales * size_of::<f32>()) as u64
}

fn recorded(matrix: Tensor<2>, output: Output) -> Tensor<2> {
    let device = matrix.device();
    Tensor::from_dispatch(
        record_kernel(&device, vec![matrix.into_dispatch()], output.into()).remove(0),
    )
}

/// `Tensor::quantize_dynamic`, on any device.
pub fn quantize(matrix: Tensor<2>, scheme: &QuantScheme) -> Tensor<2> {
    let (device, dims) = (matrix.device(), matrix.dims());
    if !is_capture(&device) {
        return matrix.quantize_dynamic(scheme);
    }
    let (dtype, packed_bytes) =
        (Some(DType::QFloat(*scheme)), Some(quantized_bytes(&dims, scheme, &device)));
    recorded(matrix, Output { dtype, packed_bytes, ..Output::new(&dims, Storage::RowMajor) })
}

/// `Tensor::dequantize`, on any device.
pub fn dequantize(matrix: Tensor<2>) -> Tensor<2> {
    let (device, dims) = (matrix.device(), matrix.dims());
    if !is_capture(&device) || !matches!(matrix.dtype(), DType::QFloat(_)) {
        return matrix.dequantize();
    }
    let dtype = Some(device.settings().float_dtype.into());
    recorded(matrix, Output { dtype, ..Output::new(&dims, Storage::RowMajor) })
}
