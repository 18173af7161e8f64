//! The CPU kernel of a linear layer.

use crate::activation::{Activation, apply};
use crate::cpu::flat::{Flat, floats};
use crate::cpu::matmul::Onto;
use crate::cpu::matrix::Matrix;
use crate::cpu::tasks::Shared;
use crate::cpu::{blocks, widening};
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use burn::backend::TensorMetadata;
use burn::tensor::DType;

/// Takes two matrices and perhaps a bias, and gives `activation(left · right + bias)`.
pub(super) struct Matmul {
    /// Whether each matrix is to be read transposed.
    pub transposed: [bool; 2],
    pub activation: Option<Activation>,
}

impl Matmul {
    /// The rows of the output, the length of each sum, and the columns of the output.
    fn sizes(&self, inputs: &[Raw]) -> [usize; 3] {
        assert!(
            inputs.iter().all(|input| input.dtype() == inputs[0].dtype()),
            "tensors of one op must share a type"
        );
        let size = |matrix: usize, axis: usize| {
            inputs[matrix].shape()[axis ^ usize::from(self.transposed[matrix])]
        };
        [size(0, 0), size(0, 1), size(1, 1)]
    }
}

impl CpuKernel for Matmul {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let sizes @ [rows, _, columns] = self.sizes(inputs);
        let widened_bias = inputs.get(2).map_or(0, |_| (columns * size_of::<f32>()) as u64);
        Needs {
            access: vec![Access::RowMajor; 2],
            scratch: match inputs[0].dtype() {
                DType::F32 => blocks::scratch(sizes),
                _ => widening::scratch(sizes) + widened_bias,
            },
            ..Output::new(&[rows, columns], Storage::RowMajor).into()
        }
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let ([rows, _, columns], dtype) = (self.sizes(&inputs), inputs[0].dtype());
        let bias = inputs.split_off(2).pop();
        let stored = [0, 1].map(|at| inputs[at].shape().dims::<2>());
        let matrices = exactly::<_, 2>(inputs).map(Flat::row_major);
        let finish =
            self.activation.map(|activation| move |values: &mut [f32]| apply(activation, values));
        let (finish, dims) = (finish.as_ref().map(|own| own as _), [rows, columns]);
        if dtype != DType::F32 {
            let operands = [0, 1].map(|at| widening::Operand {
                values: matrices[at].all(),
                stored: stored[at],
                is_transposed: self.transposed[at],
            });
            let y = widening::matmul(operands, bias.map(floats).as_deref(), finish, dtype);
            // SAFETY: the matmul writes its whole output.
            return vec![unsafe { y.into_raw(&dims, Storage::RowMajor) }];
        }
        let [left, right] = [0, 1].map(|at| {
            Matrix::dense(matrices[at].values(), stored[at]).transposed_if(self.transposed[at])
        });
        let bias = bias.map(Flat::row_major);
        let y = blocks::matmul(left, right, bias.as_ref().map(Flat::values), finish);
        vec![y.into_raw(&dims, Storage::RowMajor)]
    }
}

/// Takes sums and two matrices in `f32`, and adds the matrices' product to the sums.
pub(super) struct MatmulOnto;

impl CpuKernel for MatmulOnto {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let [[rows, terms], [_, columns]] = [1, 2].map(|at| inputs[at].shape().dims());
        let needs = Needs::rewriting(0, &[rows, columns], &[Access::RowMajor; 3]);
        Needs { scratch: blocks::scratch([rows, terms, columns]), ..needs }
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let dims = [1, 2].map(|at| inputs[at].shape().dims());
        let [mut sums, left, right] = exactly(inputs).map(Flat::row_major);
        let [left, right] = [(&left, dims[0]), (&right, dims[1])]
            .map(|(matrix, dims)| Matrix::dense(matrix.values(), dims));
        let values = sums.values_mut();
        // SAFETY: the sums are initialised, and the matmul writes only numbers over them.
        unsafe {
            let len = values.len();
            blocks::multiply(left, right, Onto::Output, None, Shared::new(values).part(0, len));
        }
        vec![sums.into_raw()]
    }
}
