//! Rotary positions from Burn's own ops.

use burn::tensor::{DType, FloatDType, Tensor};

/// The type of the angles. Half precision cannot count the positions.
pub(super) fn exact(dtype: DType) -> FloatDType {
    FloatDType::from(if dtype == DType::F64 { dtype } else { DType::F32 })
}

pub(super) fn rotary(x: Tensor<3>, half: usize, decay: f64, rates: Option<Tensor<1>>) -> Tensor<3> {
    let ([batch, tokens, width], dtype, device) = (x.dims(), x.dtype(), x.device());
    let counting = |len: usize| Tensor::arange(0..len as i64, &device).cast(exact(dtype));
    let rates = rates.unwrap_or_else(|| (counting(half) * decay).exp());
    let angles = counting(tokens).reshape([1, tokens, 1, 1]) * rates.reshape([1, 1, 1, half]);
    let (cos, sin) = (angles.clone().cos().cast(dtype), angles.sin().cast(dtype));
    let x = x.reshape([batch, tokens, width / (2 * half), 2 * half]);
    let (a, b) = (x.clone().narrow(3, 0, half), x.narrow(3, half, half));
    let turned = vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos + a * sin];
    Tensor::cat(turned, 3).reshape([batch, tokens, width])
}
