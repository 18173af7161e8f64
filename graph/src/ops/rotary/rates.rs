fn rotary_rates(x: &Tensor<3>, heads: usize, theta: f64) -> Tensor<1> {
    let half = x.dims()[2] / heads / 2;
    (Tensor::arange(0..half as i64, &x.device()).cast(angle_type(x)) * (-theta.ln() / half as f64)).exp()
}
