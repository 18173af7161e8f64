//! A linear layer from Burn's own ops.

use super::Operand;
use burn::tensor::Tensor;

pub(super) fn matmul(left: Operand, right: Operand, bias: Option<Tensor<1>>) -> Tensor<2> {
    let [left, right] = [left, right]
        .map(|(matrix, is_transposed)| if is_transposed { matrix.transpose() } else { matrix });
    burn::tensor::module::linear(left, right, bias)
}

pub(super) fn column_sums(matrix: &Tensor<2>) -> Tensor<1> {
    matrix.clone().sum_dim(0).reshape([-1])
}
