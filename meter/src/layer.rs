//! Names the layers of a model.

use crate::trace::{self, Mark, mark};
use burn::tensor::Tensor;
use sealed::Border;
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

    /// Where in a layer its tensors are.
    pub enum Border<'a> {
        Input,
        /// Each tensor is marked for the backward pass, and its shape and bytes are added to `found`.
        Output {
            call: u64,
            found: &'a mut Vec<(Vec<usize>, u64)>,
        },
    }

    pub trait Sealed {
        fn traced(self, border: &mut Border) -> Self;
    }

    impl<const D: usize> Sealed for Tensor<D> {
        fn traced(self, border: &mut Border) -> Self {
            let Border::Output { call, found } = border else {
                trace::branches::note_input(&self);
                return trace::ordering::after_earlier_layers(self);
            };
            found.push((
                self.shape().to_vec(),
                (self.shape().num_elements() * self.dtype().size()) as u64,
            ));
            let marked = trace::on_backward(self, *call);
            if found.len() == 1 {
                trace::branches::note_first_output(&marked);
            }
            marked
        }
    }

    macro_rules! untracked {
        ($($kind:ty),*) => {$(
            impl<const D: usize> Sealed for Tensor<D, $kind> {
                fn traced(self, border: &mut Border) -> Self {
                    if let Border::Output { found, .. } = border {
                        let bytes = self.shape().num_elements() * self.dtype().size();
                        found.push((self.shape().to_vec(), bytes as u64));
                    }
                    self
                }
            }
        )*};
    }
    untracked!(Int, Bool);

    macro_rules! tuple {
        ($($item:ident $at:tt),*) => {
            impl<$($item: Sealed),*> Sealed for ($($item,)*) {
                fn traced(self, border: &mut Border) -> Self {
                    ($(self.$at.traced(border),)*)
                }
            }
        };
    }
    tuple!(A 0, B 1);
    tuple!(A 0, B 1, C 2);
    tuple!(A 0, B 1, C 2, D 3);

    impl<T: Sealed, const N: usize> Sealed for [T; N] {
        fn traced(self, border: &mut Border) -> Self {
            self.map(|item| item.traced(border))
        }
    }

    impl<T: Sealed> Sealed for Option<T> {
        fn traced(self, border: &mut Border) -> Self {
            self.map(|item| item.traced(border))
        }
    }

    impl<const D: usize> Sealed for LstmState<D> {
        fn traced(self, border: &mut Border) -> Self {
            Self::new(self.cell.traced(border), self.hidden.traced(border))
        }
    }

    impl<T: Sealed> Sealed for Vec<T> {
        fn traced(self, border: &mut Border) -> Self {
            self.into_iter().map(|item| item.traced(border)).collect()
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
    let input = input.traced(&mut Border::Input);
    if trace::branches::starts_a_branch() {
        mark(|| Mark::Branch);
    }
    mark(|| Mark::LayerStart { name: name.to_string() });
    let (call, mut found) = (CALLS.fetch_add(1, Relaxed), Vec::new());
    let output = forward(input).traced(&mut Border::Output { call, found: &mut found });
    let (outputs, bytes): (_, Vec<u64>) = found.into_iter().unzip();
    mark(|| Mark::LayerEnd { call, outputs, bytes: bytes.iter().sum() });
    output
}
