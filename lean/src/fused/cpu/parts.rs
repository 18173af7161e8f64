//! The fused op with a pool in half precision: the `f32` kernels, on a few samples or channels at a time.

use super::{batch_statistics, through_pool};
use crate::cpu::half::{Planes, Ranges, assembled, put, wide_part};
use crate::device::{self, Storage};
use crate::fused::stage::{Norm, Stage, Statistics};
use crate::fused::window::Window;
use crate::raw::{Flow, Raw};
use crate::shape::{of_rank, volume};
use burn::tensor::Tensor;

/// With the batch's statistics as fixed ones, which a part cannot find.
fn fixed(stage: &Stage, batch: &Statistics) -> Stage {
    let with = |norm: Norm| Norm { fixed: norm.fixed.or_else(|| batch.clone()), ..norm };
    Stage { norm: stage.norm.clone().map(with), ..*stage }
}

fn wide<const D: usize>(x: &Tensor<D>, ranges: &Ranges) -> Tensor<D> {
    wide_part(x, ranges, Storage::ChannelsLast)
}

pub(super) fn forward<const D: usize>(stage: &Stage, x: Tensor<D>) -> (Tensor<D>, Statistics) {
    let batch = stage.uses_batch().then(|| batch_statistics(&x));
    let (input, stage) = (x.dims(), fixed(stage, &batch));
    let output: [usize; D] = of_rank(stage.window.output(volume(&input)));
    let parts = device::rounds(&x.device(), Planes::new(&input, &output, 0).of([&input, &output]));
    let pooled = parts.map(|[own, of_output]| {
        (of_output, super::forward(&stage.of_channels(&own[1]), wide(&x, &own), None).0)
    });
    let y = assembled(&x, (&output, Storage::ChannelsLast), pooled);
    device::release(x.into_dispatch());
    (y, batch)
}

pub(super) fn backward<const D: usize>(
    stage: &Stage,
    x: Tensor<D>,
    batch: Statistics,
    gradient: Tensor<D>,
) -> Flow {
    let (input, output) = (x.dims(), gradient.dims());
    let parts = device::rounds(&x.device(), Planes::new(&input, &output, 0).of([&input, &output]));
    let tensor = |raw: Raw| Tensor::<D>::from_dispatch(raw);
    if stage.norm.is_none() {
        // Each part of the input is overwritten by its own gradient.
        let of_x = parts.fold(x, |x, [own, of_output]| {
            let found = super::backward(stage, wide(&x, &own), None, wide(&gradient, &of_output));
            put(x, &own, tensor(found.into_iter().flatten().next().expect("the input has one")))
        });
        device::release(gradient.into_dispatch());
        return vec![Some(of_x.into_dispatch())];
    }
    let whole = fixed(stage, &batch);
    let before_pool = parts.map(|[own, of_output]| {
        let (x, gradient) = (wide(&x, &own), wide(&gradient, &of_output).into_dispatch());
        let found = through_pool(&whole.of_channels(&own[1]), x, &None, gradient);
        (own, tensor(found))
    });
    let before_pool = assembled(&x, (&input, Storage::ChannelsLast), before_pool);
    device::release(gradient.into_dispatch());
    let norm = Stage { norm: stage.norm.clone(), window: Window::NONE, activation: None };
    super::backward(&norm, x, batch, before_pool)
}
