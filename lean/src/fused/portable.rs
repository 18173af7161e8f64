//! The fused op on any backend: Burn's own ops, on a few channels at a time.

use super::stage::{Norm, Stage, Statistics};
use crate::device::{self, default_workspace};
use crate::graph;
use crate::raw::Flow;
use crate::shape::{of_rank, volume};
use burn::tensor::module::{batch_norm, batch_norm_train};
use burn::tensor::{Device, Tensor};
use std::ops::Range;

/// Temporaries of the input's size that Burn's ops make in the backward pass.
pub(super) const COPIES: usize = 6;

/// Channels are independent, so taking a few at a time bounds the temporaries.
pub(super) fn group_size(input: [usize; 5], device: &Device) -> usize {
    let [batch, channels, depth, height, width] = input;
    let per_channel = batch * depth * height * width * size_of::<f32>() * COPIES;
    (default_workspace(device) / per_channel.max(1)).clamp(channels.div_ceil(16), channels).max(1)
}

fn groups<const D: usize>(x: &Tensor<D>) -> impl Iterator<Item = Range<usize>> + use<D> {
    let (channels, size) = (x.dims()[1], group_size(volume(&x.dims()), &x.device()));
    (0..channels).step_by(size).map(move |first| first..channels.min(first + size))
}

/// Writes `part` into `channels` of a tensor of shape `dims`, which the first call allocates.
fn place<const D: usize>(
    whole: Option<Tensor<D>>,
    dims: [usize; D],
    channels: &Range<usize>,
    part: Tensor<D>,
) -> Tensor<D> {
    if part.dims() == dims {
        return part;
    }
    let whole = whole.unwrap_or_else(|| {
        device::once_allocated(Tensor::empty(dims, (&part.device(), part.dtype())))
    });
    whole.slice_assign([0..dims[0], channels.clone()], part)
}

impl Stage {
    fn stock<const D: usize>(self, x: Tensor<D>) -> (Tensor<D>, Statistics) {
        let (x, statistics) = match self.norm {
            None => (x, None),
            Some(Norm { gamma, beta, epsilon, fixed: Some([mean, variance]) }) => {
                (batch_norm(x, gamma, beta, mean, variance, epsilon), None)
            }
            Some(Norm { gamma, beta, epsilon, fixed: None }) => {
                let result = batch_norm_train(x, gamma, beta, epsilon);
                (result.output, Some([result.mean, result.variance]))
            }
        };
        let x = self.window.max(x);
        (
            self.activation.into_iter().fold(x, |x, activation| activation.with_burns_ops(x)),
            statistics,
        )
    }

    pub(super) fn forward<const D: usize>(&self, x: Tensor<D>) -> (Tensor<D>, Statistics) {
        if self.norm.is_none() {
            return self.clone().stock(x);
        }
        let dims = of_rank(self.window.output(volume(&x.dims())));
        let (mut y, mut statistics) = (None, Vec::new());
        for channels in groups(&x) {
            let (part, of_part) =
                self.of_channels(&channels).stock(x.clone().slice_dim(1, channels.clone()));
            y = Some(place(y, dims, &channels, part));
            statistics.extend(of_part);
        }
        let y = y.unwrap_or_else(|| x.clone());
        device::release(x.into_dispatch());
        (y, join(statistics))
    }

    pub(super) fn backward<const D: usize>(&self, x: Tensor<D>, gradient: Tensor<D>) -> Flow {
        let (dims, all_groups) = (x.dims(), Vec::from_iter(groups(&x)));
        let handles = std::iter::repeat_n(gradient, all_groups.len());
        // Each group of the input is overwritten by its own gradient.
        let (mut whole, mut of_norm) = (x, Vec::new());
        for (channels, gradient) in all_groups.into_iter().zip(handles) {
            let input =
                device::autodiff(whole.clone().slice_dim(1, channels.clone())).require_grad();
            let mut stage = self.of_channels(&channels);
            let weights = stage.norm.as_mut().map(|norm| {
                [&mut norm.gamma, &mut norm.beta].map(|weight| {
                    *weight = device::autodiff(weight.clone()).require_grad();
                    weight.clone()
                })
            });
            let output = stage.stock(input.clone()).0.into_dispatch();
            let seed = gradient.slice_dim(1, channels.clone()).into_dispatch();
            let Some(mut found) = graph::backward_from(vec![(output, seed)]) else { continue };
            let take =
                |w: Tensor<1>| found.take(&w).unwrap_or_else(|| device::inner(w).zeros_like());
            of_norm.extend(weights.map(|weights| weights.map(take)));
            if let Some(part) = found.take(&input) {
                device::release(input.into_dispatch());
                whole = place(Some(whole), dims, &channels, part);
            }
        }
        let of_norm = join(of_norm).into_iter().flatten().map(Tensor::into_dispatch);
        std::iter::once(whole.into_dispatch()).chain(of_norm).map(Some).collect()
    }
}

/// Joins the groups' pairs of per-channel values.
fn join(mut pairs: Vec<[Tensor<1>; 2]>) -> Option<[Tensor<1>; 2]> {
    match pairs.len() {
        0 | 1 => pairs.pop(),
        _ => Some(
            [0, 1].map(|at| Tensor::cat(pairs.iter().map(|pair| pair[at].clone()).collect(), 0)),
        ),
    }
}
