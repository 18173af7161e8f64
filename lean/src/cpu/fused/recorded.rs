//! The same ops as a capture device sees them: what each reads, and which tensor it may overwrite.

use super::uses_batch;
use crate::dry::Kernel;
use crate::fused::{Stage, Statistics};
use crate::graph::Flow;
use crate::pool::{Window, of_rank, volume};
use burn::tensor::Tensor;

pub(super) fn reduction<const D: usize, const E: usize>(
    x: Tensor<D>,
    dims: [usize; E],
) -> Tensor<E> {
    Kernel::default().record(vec![x.into_dispatch()], dims)
}

pub(super) fn forward<const D: usize>(stage: &Stage, x: Tensor<D>) -> (Tensor<D>, Statistics) {
    let statistics =
        uses_batch(stage).then(|| [(); 2].map(|()| reduction(x.clone(), [x.dims()[1]])));
    let kernel = Kernel {
        is_channels_last: true,
        reusable: u64::from(stage.window == Window::NONE),
        ..Default::default()
    };
    let dims = of_rank(stage.window.output(volume(&x.dims())));
    (kernel.record(vec![x.into_dispatch()], dims), statistics)
}

pub(super) fn backward<const D: usize>(stage: &Stage, x: Tensor<D>, gradient: Tensor<D>) -> Flow {
    let dims = x.dims();
    let of_norm: Vec<_> = (0..2 * stage.norm.iter().len())
        .map(|_| reduction(x.clone(), [dims[1]]).into_dispatch())
        .collect();
    let kernel = Kernel {
        is_channels_last: true,
        reusable: 1 + u64::from(stage.window == Window::NONE),
        ..Default::default()
    };
    let of_input = kernel.record(vec![x.into_dispatch(), gradient.into_dispatch()], dims);
    std::iter::once(of_input.into_dispatch()).chain(of_norm).map(Some).collect()
}
