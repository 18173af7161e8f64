/// One of an adapter's two matrices. It trains in `f32`, also over a base in half precision.
fn factor(inputs: usize, outputs: usize, device: &Device) -> burn::nn::Linear {
    let dtype = if device.settings().float_dtype == burn::tensor::FloatDType::F64 { burn::tensor::DType::F64 } else { burn::tensor::DType::F32 };
    let bound = (inputs as f64).sqrt().recip();
    let init = move |device: &Device, is_trained| {
        Tensor::random([inputs, outputs], burn::tensor::Distribution::Uniform(-bound, bound), (device, dtype)).set_require_grad(is_trained)
    };
    let weight = burn::module::Param::uninitialized(burn::module::ParamId::new(), init, device.clone(), true, [inputs, outputs].into());
    burn::nn::Linear { weight, bias: None }
}

/// The factor in the type that `x` is in. Its gradient flows back to the original.
fn for_input<const D: usize>(factor: &burn::nn::Linear, x: &Tensor<D>) -> burn::nn::Linear {
    burn::nn::Linear { weight: factor.weight.clone().map(|weight| weight.cast(x.dtype())), bias: None }
}
