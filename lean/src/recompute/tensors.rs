//! Several tensors of any kinds, as one value.

use crate::raw::Raw;
use burn::nn::LstmState;
use burn::tensor::{Bool, Device, Int, Tensor};
use std::ops::Range;

/// What goes into or comes out of a [`checkpoint`](crate::checkpoint) or of
/// [`chunked`](crate::chunked): a tensor of floats,
/// integers or booleans, an `LstmState`, or an `Option`, array, vector or tuple of them.
///
/// ```
/// fn accepts(_: impl burn_lean::Tensors) {}
///
/// let x = burn::Tensor::<2>::ones([2, 2], &burn::tensor::Device::flex());
/// accepts(([x.clone(), x.clone()], x.sum()));
/// ```
pub trait Tensors: Sealed + Clone + Send + 'static {}
impl<T: Sealed + Clone + Send + 'static> Tensors for T {}

/// Public in a private module, so that no other crate can implement [`Tensors`].
pub trait Sealed: Sized {
    /// Changes each tensor of floats. No gradient flows through the others.
    fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self;

    /// Adds each tensor's first axis and device.
    fn describe(&self, found: &mut Vec<(usize, Device)>);

    fn rows(&self, rows: &Range<usize>) -> Self;

    /// Writes this into `rows` of tensors of `batch` rows, which the first call allocates.
    /// `None` if it does not fit there.
    fn place(self, whole: Option<Self>, batch: usize, rows: &Range<usize>) -> Option<Self>;
}

macro_rules! tensor {
    ($tensor:ty, |$this:ident, $change:pat_param| $mapped:expr) => {
        impl<const D: usize> Sealed for $tensor {
            fn map_raw(self, $change: &mut dyn FnMut(Raw) -> Raw) -> Self {
                let $this = self;
                $mapped
            }

            fn describe(&self, found: &mut Vec<(usize, Device)>) {
                found.push((self.shape()[0], self.device()));
            }

            fn rows(&self, rows: &Range<usize>) -> Self {
                self.clone().slice(rows.clone())
            }

            fn place(self, whole: Option<Self>, batch: usize, rows: &Range<usize>) -> Option<Self> {
                let mut dims = self.dims();
                let has_its_rows = std::mem::replace(&mut dims[0], batch) == rows.len();
                Some(match whole {
                    _ if !has_its_rows => return None,
                    None if rows.len() == batch => self,
                    None => crate::device::once_allocated(Self::empty(
                        dims,
                        (&self.device(), self.dtype()),
                    ))
                    .slice_assign(rows.clone(), self),
                    Some(whole) if whole.dims() == dims => whole.slice_assign(rows.clone(), self),
                    Some(_) => return None,
                })
            }
        }
    };
}
tensor!(Tensor<D>, |floats, change| Tensor::from_dispatch(change(floats.into_dispatch())));
tensor!(Tensor<D, Int>, |integers, _| integers);
tensor!(Tensor<D, Bool>, |flags, _| flags);

impl<T: Sealed> Sealed for Vec<T> {
    fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self {
        self.into_iter().map(|item| item.map_raw(change)).collect()
    }

    fn describe(&self, found: &mut Vec<(usize, Device)>) {
        self.iter().for_each(|item| item.describe(found));
    }

    fn rows(&self, rows: &Range<usize>) -> Self {
        self.iter().map(|item| item.rows(rows)).collect()
    }

    fn place(self, whole: Option<Self>, batch: usize, rows: &Range<usize>) -> Option<Self> {
        if whole.as_ref().is_some_and(|whole| whole.len() != self.len()) {
            return None;
        }
        let mut wholes = whole.into_iter().flatten();
        self.into_iter().map(|item| item.place(wholes.next(), batch, rows)).collect()
    }
}

impl<T: Sealed, const N: usize> Sealed for [T; N] {
    fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self {
        self.map(|item| item.map_raw(change))
    }

    fn describe(&self, found: &mut Vec<(usize, Device)>) {
        self.iter().for_each(|item| item.describe(found));
    }

    fn rows(&self, rows: &Range<usize>) -> Self {
        self.each_ref().map(|item| item.rows(rows))
    }

    fn place(self, whole: Option<Self>, batch: usize, rows: &Range<usize>) -> Option<Self> {
        Vec::from(self).place(whole.map(Vec::from), batch, rows)?.try_into().ok()
    }
}

impl<T: Sealed> Sealed for Option<T> {
    fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self {
        self.map(|item| item.map_raw(change))
    }

    fn describe(&self, found: &mut Vec<(usize, Device)>) {
        self.iter().for_each(|item| item.describe(found));
    }

    fn rows(&self, rows: &Range<usize>) -> Self {
        self.as_ref().map(|item| item.rows(rows))
    }

    fn place(self, whole: Option<Self>, batch: usize, rows: &Range<usize>) -> Option<Self> {
        Some(Vec::from_iter(self).place(whole.map(Vec::from_iter), batch, rows)?.pop())
    }
}

impl<const D: usize> Sealed for LstmState<D> {
    fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self {
        Self::new(self.cell.map_raw(change), self.hidden.map_raw(change))
    }

    fn describe(&self, found: &mut Vec<(usize, Device)>) {
        [&self.cell, &self.hidden].into_iter().for_each(|own| own.describe(found));
    }

    fn rows(&self, rows: &Range<usize>) -> Self {
        Self::new(self.cell.rows(rows), self.hidden.rows(rows))
    }

    fn place(self, whole: Option<Self>, batch: usize, rows: &Range<usize>) -> Option<Self> {
        let [cell, hidden] = [self.cell, self.hidden].place(
            whole.map(|whole| [whole.cell, whole.hidden]),
            batch,
            rows,
        )?;
        Some(Self::new(cell, hidden))
    }
}

macro_rules! tuple {
    ($($item:ident $at:tt),*) => {
        impl<$($item: Sealed),*> Sealed for ($($item,)*) {
            fn map_raw(self, change: &mut dyn FnMut(Raw) -> Raw) -> Self {
                ($(self.$at.map_raw(change),)*)
            }

            fn describe(&self, found: &mut Vec<(usize, Device)>) {
                $(self.$at.describe(found);)*
            }

            fn rows(&self, rows: &Range<usize>) -> Self {
                ($(self.$at.rows(rows),)*)
            }

            fn place(self, whole: Option<Self>, batch: usize, rows: &Range<usize>) -> Option<Self> {
                let wholes = whole.map_or(($(None::<$item>,)*), |whole| ($(Some(whole.$at),)*));
                Some(($(self.$at.place(wholes.$at, batch, rows)?,)*))
            }
        }
    };
}
tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
tuple!(A 0, B 1, C 2, D 3);
