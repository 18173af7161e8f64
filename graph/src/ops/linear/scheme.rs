/// Burn's symmetric quantization, with a scale for each block of 64 or 32 values in a row. `None` if neither divides the row.
fn scheme(bits: usize, outputs: usize) -> Option<burn::tensor::quantization::QuantScheme> {
    let block = [64, 32].into_iter().find(|block| outputs.is_multiple_of(usize::from(*block)))?;
    let value = if bits == 4 { burn::tensor::quantization::QuantValue::Q4S } else { burn::tensor::quantization::QuantValue::Q8S };
    Some(burn::tensor::quantization::QuantScheme::default().with_value(value).per_block([block], burn::tensor::quantization::ScaleDtype::F32))
}
