//! Reads tokens and labels in place.

use burn::backend::{Flex, flex::FlexTensor};
use burn::tensor::{DType, Int, IntDType, Tensor};

pub(crate) struct Indices(FlexTensor);

impl Indices {
    pub fn of(tensor: Tensor<1, Int>) -> Self {
        let tensor = if tensor.dtype() == DType::I32 { tensor } else { tensor.cast(IntDType::I64) };
        Self(tensor.try_into_primitive::<Flex>().expect("tensors of one op must share a device"))
    }

    pub fn len(&self) -> usize {
        self.0.layout().num_elements()
    }

    pub fn get(&self, at: usize) -> i64 {
        let at = self.0.layout().index(&[at]);
        if self.0.dtype() == DType::I32 {
            self.0.storage::<i32>()[at].into()
        } else {
            self.0.storage::<i64>()[at]
        }
    }

    pub fn all(&self) -> impl Iterator<Item = i64> {
        (0..self.len()).map(|at| self.get(at))
    }
}
