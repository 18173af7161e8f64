//! Layer, RMS and group norm, which save only their input for the backward pass.

mod cpu;
mod gpu;
mod portable;

use crate::branches::reshape;
use crate::cpu::half;
use crate::device::{Call, F32_AND_HALF, Implementation, Kernels, select};
use crate::graph;
use crate::raw::{DynTensor, Raw, any_rank, reshaped};
use crate::weight::dense;
use burn::nn::{GroupNorm, LayerNorm, RmsNorm};
use burn::tensor::Tensor;

const KERNELS: Kernels = Kernels::cpu_and_gpu("a layer, RMS or group norm");

/// A normalisation of each sample that saves only its input for the backward pass. Burn's modules save two
/// to four tensors.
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
    /// Empty, or the scale, or the scale and the shift.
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
    /// `(x − mean(x)) / sqrt(var(x) + epsilon) · gamma + beta` over the last axis. Pass the `epsilon` of the
    /// module's configuration, since the module keeps its own private.
    pub fn layer(norm: &LayerNorm, epsilon: f64) -> Self {
        let weights = [&norm.gamma].into_iter().chain(&norm.beta).map(dense);
        Self { kind: Kind::Layer, weights: weights.collect(), epsilon }
    }

    /// A layer norm with neither scale nor shift.
    pub fn plain_layer(epsilon: f64) -> Self {
        Self { kind: Kind::Layer, weights: Vec::new(), epsilon }
    }

    /// `x / sqrt(mean(x²) + epsilon) · gamma` over the last axis.
    pub fn rms(norm: &RmsNorm) -> Self {
        Self { kind: Kind::Rms, weights: vec![dense(&norm.gamma)], epsilon: norm.epsilon }
    }

    /// A layer norm over each group of a sample's channels, with a scale and a shift for each channel.
    pub fn group(norm: &GroupNorm) -> Self {
        let weights = norm.gamma.iter().chain(&norm.beta).filter(|_| norm.affine).map(dense);
        Self {
            kind: Kind::Groups(norm.num_groups),
            weights: weights.collect(),
            epsilon: norm.epsilon,
        }
    }

    /// Computes what the module's own `forward` does.
    ///
    /// # Shapes
    ///
    /// `[.., width]` for a layer or RMS norm, and `[batch, channels, ..]` for a group norm. The output has
    /// the shape of the input.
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
        // The CPU kernel stores tensors channels-last, which is defined for up to five axes.
        if let (Kind::Groups(_), dims @ [batch, channels, _, _, _, _, ..]) =
            (self.kind, &x.shape()[..])
        {
            let merged = reshape(x, &[*batch, *channels, dims[2..].iter().product()]);
            return reshape(any_rank(self.of_any_rank(merged.into_dispatch())), dims)
                .into_dispatch();
        }
        let (shape, Self { kind, weights, epsilon }) = (x.shape(), self);
        let channels = match kind {
            Kind::Groups(groups) => shape.get(1).filter(|channels| channels.is_multiple_of(groups)),
            _ => shape.last(),
        };
        let fits = |channels: &usize| {
            !shape.contains(&0) && weights.iter().all(|weight| weight.dims() == [*channels])
        };
        assert!(channels.is_some_and(fits), "the input {:?} does not fit the norm", &shape[..]);
        if let Kind::Groups(groups) = kind
            && shape[2..].iter().product::<usize>() < gpu::LEAST_GROUP_POSITIONS
            && select(&KERNELS, &x) == Implementation::Gpu
        {
            return Self { kind, weights, epsilon }.as_layer_norm(groups, x);
        }
        let (x, source) = graph::split(x);
        let (weights, of_weights): (Vec<_>, Vec<_>) = weights.into_iter().map(graph::split).unzip();
        let sources = Vec::from_iter([source].into_iter().chain(of_weights));
        let is_tracked = sources.iter().any(graph::Source::is_tracked);

        let has_other_type = weights.iter().any(|weight| !F32_AND_HALF.contains(&weight.dtype()));
        let implementation =
            select(&KERNELS, Call::from(&x).unless(has_other_type, "the type of the weights"));
        let weights_train = sources[1..].iter().any(graph::Source::is_tracked);

        let norm = Self { kind, weights, epsilon };
        let x = if implementation == Implementation::Cpu { cpu::laid_out(kind, x) } else { x };
        let saved = is_tracked.then(|| x.clone());
        let y = match implementation {
            Implementation::Cpu => cpu::forward(&norm, x),
            Implementation::Gpu => gpu::forward(&norm, x),
            Implementation::Portable(_) => portable::forward(&norm, x),
        };
        let backward = move |gradient| {
            let x = saved.expect("a tracked op saves its input");
            let gradients = match implementation {
                Implementation::Cpu => cpu::backward(&norm, x, gradient),
                Implementation::Gpu => gpu::backward(&norm, x, gradient, weights_train),
                Implementation::Portable(_) => return portable::backward(&norm, x, gradient),
            };
            norm.in_the_weights_types(gradients).map(Some).collect()
        };
        let y = any_rank(y);
        let y =
            if matches!(kind, Kind::Groups(_)) { crate::device::with_plain_strides(y) } else { y };
        graph::attach(sources, y, backward).into_dispatch()
    }

    /// A group norm as a layer norm of each group, followed by Burn's own scale and shift.
    fn as_layer_norm(&self, groups: usize, x: DynTensor) -> Raw {
        let (shape, dtype) = (x.shape(), x.dtype());
        let (batch, channels, len) = (shape[0], shape[1], shape.num_elements());
        let rows = reshaped::<2>(x.into_dispatch(), &[batch * groups, len / batch / groups]);
        let mut y = Self::plain_layer(self.epsilon).forward(rows).reshape([
            batch,
            channels,
            len / batch / channels,
        ]);
        for (weight, apply) in self.weights.iter().zip([Tensor::mul, Tensor::add]) {
            y = apply(y, weight.clone().cast(dtype).reshape([1, channels, 1]));
        }
        reshaped::<1>(y.into_dispatch(), &shape).into_dispatch()
    }

    /// A kernel gives the input's gradient and then the weights', which may be in `f32`.
    fn in_the_weights_types(&self, mut gradients: Vec<Raw>) -> impl Iterator<Item = Raw> {
        let of_weights = gradients.split_off(1).into_iter().zip(&self.weights);
        let cast =
            |(gradient, weight): (Raw, &DynTensor)| half::cast(any_rank(gradient), weight.dtype());
        gradients.into_iter().chain(of_weights.map(cast).map(Tensor::into_dispatch))
    }
}
