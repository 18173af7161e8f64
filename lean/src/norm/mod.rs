//! Layer, RMS and group norm, which keep only their input.

mod groups;
mod long;
mod rows;

use crate::branches::reshape;
use crate::cpu::{flat::floats, halves, view::channels_last};
use crate::raw::{Flow, Raw, any_rank, reshaped, widened};
use crate::{device, formula, graph};
use burn::nn::{GroupNorm, LayerNorm, RmsNorm};
use burn::tensor::Tensor;

/// A normalisation of each sample that keeps only its input. Burn's keep two to four tensors.
///
/// ```
/// use burn::{nn::LayerNormConfig, prelude::*};
///
/// let (device, config) = (Device::flex(), LayerNormConfig::new(3));
/// let (layer, x) = (config.init(&device), Tensor::<2>::from_floats([[1.0, 2.0, 4.0]], &device));
/// let y = burn_lean::Norm::layer(&layer, config.epsilon).forward(x.clone());
/// assert!(y.all_close(layer.forward(x), None, Some(1e-5)));
/// ```
#[derive(Clone, Debug)]
pub struct Norm {
    kind: Kind,
    /// None, the scale, or the scale and the shift.
    weights: Vec<Tensor<1>>,
    epsilon: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Layer,
    Rms,
    Groups(usize),
}

impl Norm {
    /// `epsilon` is that of its configuration, which Burn's module does not give out.
    pub fn layer(norm: &LayerNorm, epsilon: f64) -> Self {
        let weights = [&norm.gamma].into_iter().chain(&norm.beta).map(|weight| weight.val());
        Self { kind: Kind::Layer, weights: weights.collect(), epsilon }
    }

    /// A layer norm with neither scale nor shift.
    pub fn plain_layer(epsilon: f64) -> Self {
        Self { kind: Kind::Layer, weights: Vec::new(), epsilon }
    }

    /// Over the last axis.
    pub fn rms(norm: &RmsNorm) -> Self {
        Self { kind: Kind::Rms, weights: vec![norm.gamma.val()], epsilon: norm.epsilon }
    }

    /// Over groups of channels.
    pub fn group(norm: &GroupNorm) -> Self {
        let weights =
            norm.gamma.iter().chain(&norm.beta).filter(|_| norm.affine).map(|weight| weight.val());
        Self {
            kind: Kind::Groups(norm.num_groups),
            weights: weights.collect(),
            epsilon: norm.epsilon,
        }
    }

    /// Computes what the module's own `forward` does.
    ///
    /// # Panics
    ///
    /// If an axis is empty, a weight has another length than the axis that it is for, or the groups
    /// do not divide the channels.
    pub fn forward<const D: usize>(self, x: Tensor<D>) -> Tensor<D> {
        Tensor::from_dispatch(self.of_any_rank(x.into_dispatch()))
    }

    fn of_any_rank(self, x: Raw) -> Raw {
        let x = any_rank(x);
        // Channels-last is for up to five axes.
        if let (Kind::Groups(_), dims @ [batch, channels, _, _, _, _, ..]) =
            (self.kind, &x.shape()[..])
        {
            let merged = reshape(x, &[*batch, *channels, dims[2..].iter().product()]);
            return reshape(any_rank(self.of_any_rank(merged.into_dispatch())), dims)
                .into_dispatch();
        }
        let (x, source) = graph::split(x);
        let (shape, Self { kind, weights, epsilon }) = (x.shape(), self);
        let channels = match kind {
            Kind::Groups(groups) => shape.get(1).filter(|channels| channels.is_multiple_of(groups)),
            _ => shape.last(),
        };
        let fits = |channels: &usize| {
            !shape.contains(&0) && weights.iter().all(|weight| weight.dims() == [*channels])
        };
        let channels = channels.copied().filter(fits);
        let channels =
            channels.unwrap_or_else(|| panic!("the input {:?} does not fit the norm", &shape[..]));
        let (weights, of_weights): (Vec<_>, Vec<_>) = weights.into_iter().map(graph::split).unzip();
        let sources = Vec::from_iter([source].into_iter().chain(of_weights));
        let is_tracked = sources.iter().any(graph::Source::is_tracked);

        let (len, is_grouped) = (shape.num_elements(), matches!(kind, Kind::Groups(_)));
        let rows = if is_grouped { shape[0] } else { len / channels };
        let is_tuned = device::takes(&x);
        let matrix = move |x: Tensor<1>| reshaped::<2>(x.into_dispatch(), &[rows, len / rows]);
        let by_channel = match kind {
            Kind::Groups(groups) if is_tuned && groups::supports(&shape) => Some(groups),
            _ => None,
        };
        let is_long = is_tuned && long::supports(kind, &shape);
        let x = if by_channel.is_some() { channels_last(x) } else { x };
        let (kept, norm) = (is_tracked.then(|| x.clone()), Self { kind, weights, epsilon });
        let y = match by_channel {
            Some(groups) => groups::forward(&norm, groups, x),
            None if is_long => long::forward(&norm, x),
            None if is_tuned => rows::forward(&norm, x),
            _ => reshaped::<1>(
                norm.stock(matrix(x), &norm.weights, channels).into_dispatch(),
                &shape,
            )
            .into_dispatch(),
        };
        let backward = move |gradient| {
            let x = kept.expect("what is tracked keeps its input");
            match by_channel {
                Some(groups) => norm.typed(groups::backward(&norm, groups, x, gradient)),
                None if is_long => norm.typed(long::backward(&norm, x, gradient)),
                None if is_tuned => norm.typed(rows::backward(&norm, x, gradient)),
                _ => {
                    let stock = |x, weights: &[Tensor<1>]| norm.stock(x, weights, channels);
                    let mut flow =
                        formula::gradients(matrix(x), &norm.weights, matrix(gradient), stock);
                    flow[0] =
                        flow[0].take().map(|of_x| reshaped::<1>(of_x, &shape).into_dispatch());
                    flow
                }
            }
        };
        graph::attach(sources, any_rank(y), backward).into_dispatch()
    }

    /// A CPU kernel may give the weights' gradients in `f32`, after the input's.
    fn typed(&self, mut gradients: Vec<Raw>) -> Flow {
        let of_weights = gradients.split_off(1).into_iter().zip(&self.weights);
        let of_weights =
            of_weights.map(|(own, weight)| halves::cast(any_rank(own), weight.dtype()));
        gradients.into_iter().chain(of_weights.map(Tensor::into_dispatch)).map(Some).collect()
    }

    /// With Burn's own ops, on a sample or a position in each row.
    fn stock(&self, x: Tensor<2>, weights: &[Tensor<1>], channels: usize) -> Tensor<2> {
        let (dims @ [rows, width], dtype) = (x.dims(), x.dtype());
        let groups = if let Kind::Groups(groups) = self.kind { groups } else { 1 };
        let mut x = widened(x).reshape([rows * groups, width / groups]);
        if self.kind != Kind::Rms {
            x = x.clone() - x.mean_dim(1);
        }
        let deviation = (x.clone().square().mean_dim(1) + self.epsilon).sqrt();
        let mut y = (x / deviation).cast(dtype).reshape([rows, channels, width / channels]);
        for (weight, apply) in weights.iter().zip([Tensor::mul, Tensor::add]) {
            y = apply(y, weight.clone().reshape([1, channels, 1]));
        }
        y.reshape(dims)
    }

    /// The scale and the shift, on the CPU.
    fn values(&self, channels: usize) -> [Vec<f32>; 2] {
        [(0, 1.0), (1, 0.0)].map(|(at, neutral)| match self.weights.get(at) {
            Some(weight) => floats(weight.clone()),
            None => vec![neutral; channels],
        })
    }
}
