/// Half precision cannot count the positions.
fn angle_type(x: &Tensor<3>) -> burn::tensor::FloatDType {
    if x.dtype().size() > 4 { burn::tensor::FloatDType::F64 } else { burn::tensor::FloatDType::F32 }
}

/// Turns each head by its position, pairing its two halves.
fn turned(x: Tensor<3>, rates: Tensor<1>) -> Tensor<3> {
    let ([batch, tokens, width], [half], dtype) = (x.dims(), rates.dims(), x.dtype());
    let positions = Tensor::arange(0..tokens as i64, &x.device()).cast(angle_type(&x));
    let angles = positions.reshape([1, tokens, 1, 1]) * rates.reshape([1, 1, 1, half]);
    let (cos, sin) = (angles.clone().cos().cast(dtype), angles.sin().cast(dtype));
    let x = x.reshape([batch, tokens, width / (2 * half), 2 * half]);
    let (a, b) = (x.clone().narrow(3, 0, half), x.narrow(3, half, half));
    let halves = vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos + a * sin];
    Tensor::cat(halves, 3).reshape([batch, tokens, width])
}
