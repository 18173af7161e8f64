//! Burn's own tensor ops, in forms that keep the order in which a tensor is stored.
//!
//! On the CPU, convolutions and norms store their results channels-last, and most of Burn's ops would copy those into rows.
//! Each function here gives the values and gradients of the Burn op that it names.
//!
//! ```
//! use burn::{nn::conv::Conv2dConfig, prelude::*};
//! use burn_lean::layout::{add, branch};
//!
//! let device = Device::flex().autodiff();
//! let (layer, mut x) = (Conv2dConfig::new([4, 4], [1, 1]).init(&device), Tensor::<4>::ones([2, 4, 8, 8], &device));
//! let expected = layer.forward(x.clone()) + x.clone();
//! let y = burn_lean::conv(&layer, branch(&mut x));
//! assert!(add(y, x).all_close(expected, None, Some(1e-5)));
//! ```

use crate::branches;
use crate::raw::{DynTensor, any_rank};
pub use crate::resample::Map;
use crate::row_major::stored_row_major;
use burn::tensor::{DType, Tensor};

fn erased<const D: usize>(x: Tensor<D>) -> DynTensor {
    any_rank(x.into_dispatch())
}

fn typed<const D: usize>(x: DynTensor) -> Tensor<D> {
    Tensor::from_dispatch(x.into_dispatch())
}

/// `x.clone()`, for a tensor that two layers read. It keeps the layout when their gradients are added.
pub fn branch<const D: usize>(x: &mut Tensor<D>) -> Tensor<D> {
    let [own, rest] = branches::fork(erased(x.clone())).map(typed);
    *x = rest;
    own
}

/// `first + second`.
pub fn add<const D: usize>(first: Tensor<D>, second: Tensor<D>) -> Tensor<D> {
    if first.dims() == second.dims() && branches::has_cpu_kernel(&erased(first.clone())) {
        typed(branches::join(erased(first), erased(second)))
    } else {
        sum(vec![first, second])
    }
}

/// The sum of one or more tensors, which are broadcast.
pub fn sum<const D: usize>(terms: Vec<Tensor<D>>) -> Tensor<D> {
    let total =
        |terms: Vec<Tensor<D>>| terms.into_iter().reduce(Tensor::add).expect("a sum needs a term");
    if (3..=5).contains(&D) { by_channel(terms, total) } else { total(terms) }
}

/// Runs `op` with the channels on the last axis, where a channels-last tensor is row-major.
fn by_channel<const D: usize>(
    inputs: Vec<Tensor<D>>,
    op: impl FnOnce(Vec<Tensor<D>>) -> Tensor<D>,
) -> Tensor<D> {
    op(inputs.into_iter().map(|x| x.movedim(1, D - 1)).collect()).movedim(D - 1, 1)
}

/// `Tensor::cat`.
pub fn cat<const D: usize>(parts: Vec<Tensor<D>>, axis: usize) -> Tensor<D> {
    match branches::concat(parts.into_iter().map(erased).collect(), axis) {
        Ok(whole) => typed(whole),
        Err(parts) => {
            let parts = parts.into_iter().map(typed).collect();
            match axis == 1 && (3..=5).contains(&D) {
                true => by_channel(parts, |parts| Tensor::cat(parts, D - 1)),
                false => Tensor::cat(parts, axis),
            }
        }
    }
}

/// `Tensor::split_with_sizes`. The parts' gradients are joined, where Burn pads each with zeros.
///
/// # Panics
///
/// Unless the sizes add up to the axis.
pub fn split<const D: usize, const N: usize>(
    x: Tensor<D>,
    sizes: [usize; N],
    axis: usize,
) -> [Tensor<D>; N] {
    assert_eq!(sizes.iter().sum::<usize>(), x.dims()[axis], "the sizes must add up to the axis");
    let mut parts = branches::split(erased(x), sizes.into(), axis);
    sizes.map(|_| typed(parts.remove(0)))
}

/// `Tensor::reshape`, to sizes that are all given.
///
/// # Panics
///
/// If the shapes differ in their number of elements.
pub fn reshape<const D: usize, const E: usize>(x: Tensor<D>, dims: [usize; E]) -> Tensor<E> {
    assert_eq!(
        dims.iter().product::<usize>(),
        x.shape().num_elements(),
        "{:?} cannot be reshaped to {dims:?}",
        x.dims()
    );
    typed(branches::reshape(erased(x), &dims))
}

/// `Tensor::flatten` of all the axes from the result's last one on.
pub fn flatten<const D: usize, const E: usize>(x: Tensor<D>) -> Tensor<E> {
    let own = x.dims();
    reshape(
        x,
        std::array::from_fn(
            |axis| if axis + 1 < E { own[axis] } else { own[axis..].iter().product() },
        ),
    )
}

/// `Tensor::slice`, with a range for each axis.
pub fn slice<const D: usize>(x: Tensor<D>, ranges: [std::ops::Range<usize>; D]) -> Tensor<D> {
    let is_inside = ranges
        .iter()
        .zip(x.dims())
        .all(|(range, size)| range.start < range.end && range.end <= size);
    let cropped = if is_inside { branches::crop(erased(x), &ranges) } else { Err(erased(x)) };
    cropped.map_or_else(|x| typed::<D>(x).slice(ranges), typed)
}

/// `Tensor::cast`.
pub fn cast<const D: usize>(x: Tensor<D>, dtype: DType) -> Tensor<D> {
    typed(branches::cast(erased(x), dtype))
}

/// `op(x)`, for an op that reduces or permutes. On a GPU, its input, its output and their gradients are stored row-major.
///
/// There, Burn's reductions can be wrong for a tensor of four or more axes that is stored in another order.
/// The backward passes of sums, means and broadcasts are reductions too.
pub fn row_major<const D: usize, const E: usize>(
    x: Tensor<D>,
    op: impl FnOnce(Tensor<D>) -> Tensor<E>,
) -> Tensor<E> {
    if x.shape().len() < 4 || !crate::has_gpu_kernels(&x.device()) {
        return op(x);
    }
    stored_row_major(op(stored_row_major(x)))
}

/// An average pool or a resize to the shape `output`, with one of `maps` for each spatial axis.
/// Where there is no kernel for it, `otherwise` computes the same with Burn's ops.
pub fn resample<const D: usize>(
    x: Tensor<D>,
    maps: &[Map],
    output: [usize; D],
    otherwise: impl FnOnce(Tensor<D>) -> Tensor<D>,
) -> Tensor<D> {
    crate::resample::resample(erased(x), maps, &output).map_or_else(|x| otherwise(typed(x)), typed)
}
