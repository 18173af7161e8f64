//! Tensors whose rank is known only at run time.

use crate::types::Element;
use burn::backend::Dispatch;
use burn::backend::ops::{BoolTensorOps, FloatTensorOps, IntTensorOps};
use burn::prelude::*;
use burn::tensor::ops::PadMode;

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

    pub fn device(&self) -> Device {
        match self {
            Self::Float(floats) => floats.device(),
            Self::Int(ints) => ints.device(),
            Self::Bool(flags) => flags.device(),
        }
    }

    /// Of any kind, as floats.
    pub fn converted(self) -> Floats {
        match self {
            Self::Float(floats) => floats,
            Self::Int(ints) => ints.float(),
            Self::Bool(flags) => flags.float(),
        }
    }

    /// Of any kind, as whether each value is 0, with leading axes of size 1 up to `D`.
    pub fn zeros<const D: usize>(self) -> Tensor<D, Bool> {
        flags_with_rank(match self {
            Self::Float(floats) => floats.equal_elem(0.0),
            Self::Int(ints) => ints.equal_elem(0),
            Self::Bool(flags) => flags.bool_not(),
        })
    }

    /// The opposite of [`Self::zeros`].
    pub fn non_zeros<const D: usize>(self) -> Tensor<D, Bool> {
        match self {
            Self::Bool(flags) => flags_with_rank(flags),
            other => other.zeros().bool_not(),
        }
    }

    /// Integers or floats, as indices of `dims` that are sure to be below `count`.
    pub fn indices<const D: usize>(self, dims: [usize; D], count: usize) -> Tensor<D, Int> {
        let ints = match self {
            Self::Int(ints) => ints,
            other => other.converted().round().int(),
        };
        Tensor::<D, Int>::from_dispatch(Dispatch::int_reshape(ints.into_dispatch(), dims.into()))
            .clamp(0, count as i64 - 1)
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

pub(crate) fn reshaped<const D: usize>(x: Tensor<D>, dims: &[usize]) -> Floats {
    Tensor::from_dispatch(Dispatch::float_reshape(x.into_dispatch(), dims.to_vec().into()))
}

fn with_rank<const D: usize>(dims: &[usize]) -> [usize; D] {
    std::array::from_fn(|axis| (axis + dims.len()).checked_sub(D).map_or(1, |own| dims[own]))
}

fn flags_with_rank<const D: usize>(flags: Tensor<1, Bool>) -> Tensor<D, Bool> {
    let dims = with_rank::<D>(&flags.shape());
    Tensor::from_dispatch(Dispatch::bool_reshape(flags.into_dispatch(), dims.into()))
}

/// With leading axes of size 1, as broadcasting takes it.
pub(crate) fn widened<const D: usize>(x: Floats) -> Tensor<D> {
    let shape = x.shape();
    cast(if shape.len() == D { x } else { reshaped(x, &with_rank::<D>(&shape)) })
}

/// `Tensor::pad`. Under autodiff Burn fills a constant border's whole result on the host, which a
/// prediction cannot afford at a card's sizes. It records the same allocation without the values.
pub(crate) fn padded<const D: usize>(
    x: Tensor<D>,
    padding: [(usize, usize); D],
    mode: PadMode,
) -> Tensor<D> {
    if !matches!(mode, PadMode::Constant(_)) || !burn_repro_recorder::is_capture(&x.device()) {
        return x.pad(padding, mode);
    }
    let dims = x.dims();
    let whole: [usize; D] =
        std::array::from_fn(|axis| padding[axis].0 + dims[axis] + padding[axis].1);
    let middle: [_; D] = std::array::from_fn(|axis| padding[axis].0..padding[axis].0 + dims[axis]);
    Tensor::ones(whole, (&x.device(), x.dtype())).slice_assign(middle, x)
}
