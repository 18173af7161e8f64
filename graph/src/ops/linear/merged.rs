
/// A linear layer on one matrix of all the input's vectors.
fn merged_linear<const D: usize>(x: Tensor<D>, weight: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<D> {
    let mut dims = x.dims();
    dims[D - 1] = weight.dims()[1];
    burn::tensor::module::linear(x.flatten::<2>(0, D - 2), weight, bias).reshape(dims)
}
