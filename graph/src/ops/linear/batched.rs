
/// A linear layer whose weight is broadcast over the batch.
fn batched_linear<const D: usize>(x: Tensor<D>, weight: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<D> {
    bias.into_iter().fold(x.matmul(weight.unsqueeze()), |y, bias| y + bias.unsqueeze())
}
