//! A linear layer from Burn's own ops.

use super::Operand;
use burn::tensor::Tensor;

pub(super) fn oriented((matrix, is_transposed): Operand) -> Tensor<2> {
    if is_transposed { matrix.transpose() } else { matrix }
}

pub(super) fn matmul(left: Operand, right: Operand, bias: Option<Tensor<1>>) -> Tensor<2> {
    burn::tensor::module::linear(oriented(left), oriented(right), bias)
}

pub(super) fn column_sums(matrix: &Tensor<2>) -> Tensor<1> {
    matrix.clone().sum_dim(0).reshape([-1])
}
