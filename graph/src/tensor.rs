//! Tensors whose rank is known only at run time.

use crate::types::Element;
use burn::prelude::*;

/// Floats of any rank. Use them through [`ranked`](crate::ranked).
pub type Floats = Tensor<1>;

#[derive(Clone, Debug)]
pub enum Any {
    Float(Floats),
    Int(Tensor<1, Int>),
    Bool(Tensor<1, Bool>),
}

impl Any {
    pub fn floats(self) -> Floats {
        let Self::Float(floats) = self else { unreachable!("the types were checked") };
        floats
    }

    pub fn ints<const D: usize>(self) -> Tensor<D, Int> {
        let Self::Int(ints) = self else { unreachable!("the types were checked") };
        Tensor::from_dispatch(ints.into_dispatch())
    }
}

impl<const D: usize> From<Tensor<D>> for Any {
    fn from(floats: Tensor<D>) -> Self {
        Self::Float(cast(floats))
    }
}

impl<const D: usize> From<Tensor<D, Int>> for Any {
    fn from(ints: Tensor<D, Int>) -> Self {
        Self::Int(Tensor::from_dispatch(ints.into_dispatch()))
    }
}

/// Tensors sorted by kind, as `layer` and `checkpoint` take them.
pub(crate) type Sorted = (Vec<Floats>, Vec<Tensor<1, Int>>, Vec<Tensor<1, Bool>>);

pub(crate) fn sort(tensors: impl IntoIterator<Item = Any>) -> Sorted {
    let mut sorted = Sorted::default();
    for tensor in tensors {
        match tensor {
            Any::Float(floats) => sorted.0.push(floats),
            Any::Int(ints) => sorted.1.push(ints),
            Any::Bool(flags) => sorted.2.push(flags),
        }
    }
    sorted
}

/// The inverse of [`sort`], given each tensor's kind.
pub(crate) fn unsort(
    (floats, ints, flags): Sorted,
    kinds: impl Iterator<Item = Element>,
) -> Vec<Any> {
    let (mut floats, mut ints, mut flags) =
        (floats.into_iter(), ints.into_iter(), flags.into_iter());
    let next = |kind| match kind {
        Element::Float => floats.next().map(Any::Float),
        Element::Int => ints.next().map(Any::Int),
        Element::Bool => flags.next().map(Any::Bool),
    };
    kinds.map(next).collect::<Option<_>>().expect("an op gives the types that it states")
}

pub fn cast<const D: usize, const E: usize>(tensor: Tensor<D>) -> Tensor<E> {
    Tensor::from_dispatch(tensor.into_dispatch())
}

/// Evaluates `$body`, a float tensor, with the constant `$D` set to a rank.
#[macro_export]
macro_rules! ranked {
    ($rank:expr, $D:ident => $body:expr) => { $crate::ranked!($rank, $D in [1 2 3 4 5 6] => $body) };
    ($rank:expr, $D:ident in [$($d:literal)*] => $body:expr) => {
        match $rank {
            $($d => { const $D: usize = $d; $crate::cast::<_, 1>($body) })*
            rank => unreachable!("the shapes were checked, so the rank is not {rank}"),
        }
    };
}

pub fn array<T: Copy, const N: usize>(values: &[T]) -> [T; N] {
    std::array::from_fn(|at| values[at])
}

pub(crate) fn reshaped(x: Floats, rank: usize, dims: &[usize]) -> Floats {
    ranked!(rank, D => ranked!(dims.len(), E => cast::<1, D>(x).reshape(array::<_, E>(dims))))
}
