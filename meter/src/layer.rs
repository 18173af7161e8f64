//! Names the layers of a model.

use crate::trace::{self, Mark, mark};
use burn::tensor::Tensor;
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What goes into or comes out of a [`layer`]: a tensor of floats, integers or booleans, an `LstmState`,
/// or an `Option`, array, vector or tuple of them.
pub trait Tensors: sealed::Sealed {}
impl<T: sealed::Sealed> Tensors for T {}

mod sealed {
    use super::{Tensor, trace};
    use burn::nn::LstmState;
    use burn::tensor::{Bool, Int};

    pub trait Sealed {
        /// Adds each tensor's shape and bytes to `found`, and marks it for the backward pass.
        fn traced(self, call: u64, found: &mut Vec<(Vec<usize>, u64)>) -> Self;
    }

    impl<const D: usize> Sealed for Tensor<D> {
        fn traced(self, call: u64, found: &mut Vec<(Vec<usize>, u64)>) -> Self {
            found.push((
                self.shape().to_vec(),
                (self.shape().num_elements() * self.dtype().size()) as u64,
            ));
            trace::on_backward(self, call)
        }
    }

    macro_rules! untracked {
        ($($kind:ty),*) => {$(
            impl<const D: usize> Sealed for Tensor<D, $kind> {
                fn traced(self, _: u64, found: &mut Vec<(Vec<usize>, u64)>) -> Self {
                    let bytes = self.shape().num_elements() * self.dtype().size();
                    found.push((self.shape().to_vec(), bytes as u64));
                    self
                }
            }
        )*};
    }
    untracked!(Int, Bool);

    macro_rules! tuple {
        ($($item:ident $at:tt),*) => {
            impl<$($item: Sealed),*> Sealed for ($($item,)*) {
                fn traced(self, call: u64, found: &mut Vec<(Vec<usize>, u64)>) -> Self {
                    ($(self.$at.traced(call, found),)*)
                }
            }
        };
    }
    tuple!(A 0, B 1);
    tuple!(A 0, B 1, C 2);
    tuple!(A 0, B 1, C 2, D 3);

    impl<T: Sealed, const N: usize> Sealed for [T; N] {
        fn traced(self, call: u64, found: &mut Vec<(Vec<usize>, u64)>) -> Self {
            self.map(|item| item.traced(call, found))
        }
    }

    impl<T: Sealed> Sealed for Option<T> {
        fn traced(self, call: u64, found: &mut Vec<(Vec<usize>, u64)>) -> Self {
            self.map(|item| item.traced(call, found))
        }
    }

    impl<const D: usize> Sealed for LstmState<D> {
        fn traced(self, call: u64, found: &mut Vec<(Vec<usize>, u64)>) -> Self {
            Self::new(self.cell.traced(call, found), self.hidden.traced(call, found))
        }
    }

    impl<T: Sealed> Sealed for Vec<T> {
        fn traced(self, call: u64, found: &mut Vec<(Vec<usize>, u64)>) -> Self {
            self.into_iter().map(|item| item.traced(call, found)).collect()
        }
    }
}

/// Runs `forward` on `input` as the layer `name`. It costs nothing unless a meter is tracing layers.
///
/// Layers nest. Give each the name of its field in the module, and it is matched with its parameters.
///
/// ```
/// use burn::{prelude::*, tensor::activation::relu};
///
/// let x = Tensor::<1>::from_floats([-1.0, 2.0], &Device::flex());
/// let y = burn_meter::layer("relu", x, relu);
/// assert_eq!(y.sum().into_scalar::<f32>(), 2.0);
/// ```
pub fn layer<I: Tensors, O: Tensors>(
    name: impl Display,
    input: I,
    forward: impl FnOnce(I) -> O,
) -> O {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    if !trace::is_tracing() {
        return forward(input);
    }
    mark(|| Mark::LayerStart { name: name.to_string() });
    let (call, mut found) = (CALLS.fetch_add(1, Relaxed), Vec::new());
    let output = forward(input).traced(call, &mut found);
    let (outputs, bytes): (_, Vec<u64>) = found.into_iter().unzip();
    mark(|| Mark::LayerEnd { call, outputs, bytes: bytes.iter().sum() });
    output
}
