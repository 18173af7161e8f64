//! Reads tokens and labels in place.

use crate::raw::Raw;
use crate::shape::pieces;
use burn::backend::{Flex, flex::FlexTensor};
use burn::tensor::{DType, Int, IntDType, Tensor};

pub(crate) struct Indices(FlexTensor);

impl Indices {
    pub fn of(vector: Raw) -> Self {
        let tensor = Tensor::<1, Int>::from_dispatch(vector);
        let tensor = if tensor.dtype() == DType::I32 { tensor } else { tensor.cast(IntDType::I64) };
        Self(tensor.try_into_primitive::<Flex>().expect("tensors of one op must share a device"))
    }

    pub fn len(&self) -> usize {
        self.0.layout().num_elements()
    }

    fn place(&self, at: usize) -> usize {
        let layout = self.0.layout();
        layout.start_offset().wrapping_add_signed(at as isize * layout.strides()[0])
    }

    pub fn get(&self, at: usize) -> i64 {
        let mut one = [0];
        self.read(at, &mut one, |index| index);
        one[0]
    }

    /// Fills `target` with what `convert` makes of those from `start` on.
    #[inline]
    pub fn read<T>(&self, start: usize, target: &mut [T], mut convert: impl FnMut(i64) -> T) {
        let places = (start..).map(|at| self.place(at)).zip(target);
        if self.0.dtype() == DType::I32 {
            let all = self.0.storage::<i32>();
            places.for_each(|(at, slot)| *slot = convert(all[at].into()));
        } else {
            let all = self.0.storage::<i64>();
            places.for_each(|(at, slot)| *slot = convert(all[at]));
        }
    }

    pub fn all(&self) -> impl Iterator<Item = i64> {
        const RUN: usize = 64;
        pieces(self.len(), RUN).flat_map(|run| {
            let mut all = [0; RUN];
            self.read(run.start, &mut all[..run.len()], |index| index);
            all.into_iter().take(run.len())
        })
    }
}
