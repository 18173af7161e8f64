//! Linear layers, alone and fused with a cross entropy.

mod cpu;
mod head;
mod loss;

pub use loss::cross_entropy;
pub(crate) use loss::scaled;

use crate::activation::Activation;
use crate::cpu::{sums::channel_sums, view::in_rows};
use crate::raw::{Raw, any_rank, placeholder, reshaped};
use crate::{device, graph};
use burn::nn::{Embedding, Linear};
use burn::tensor::{Int, Tensor};

/// `layer.forward(x)`: [`Projection::forward`] of a `Linear`.
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*};
///
/// let device = Device::flex();
/// let (layer, x) = (LinearConfig::new(8, 4).init(&device), Tensor::<3>::ones([2, 3, 8], &device));
/// assert!(burn_lean::linear(&layer, x.clone()).all_close(layer.forward(x), None, Some(1e-5)));
/// ```
pub fn linear<const D: usize>(layer: &Linear, x: Tensor<D>) -> Tensor<D> {
    Projection::new(layer).forward(x)
}

/// A matrix and a bias on the last axis.
///
/// ```
/// use burn::{nn::EmbeddingConfig, prelude::*};
///
/// let device = Device::flex().autodiff();
/// let words = EmbeddingConfig::new(1000, 8).init(&device);
/// let x = burn_lean::embedding(&words, Tensor::zeros([2, 3], &device));
/// let loss = burn_lean::Projection::tied(&words).cross_entropy(x, Tensor::ones([6], &device));
/// assert!(words.weight.grad(&loss.backward()).is_some());
/// ```
#[derive(Clone, Debug)]
pub struct Projection {
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    /// The weight has a row for each output.
    is_transposed: bool,
    is_unread: bool,
}

/// A matrix, and whether it is to be read transposed.
type Operand = (Tensor<2>, bool);

impl Projection {
    /// That of a `Linear`.
    pub fn new(layer: &Linear) -> Self {
        let bias = layer.bias.as_ref().map(|bias| bias.val());
        Self { weight: layer.weight.val(), bias, is_transposed: false, is_unread: false }
    }

    /// Onto the rows of an embedding's table, with no bias.
    pub fn tied(table: &Embedding) -> Self {
        Self { weight: table.weight.val(), bias: None, is_transposed: true, is_unread: false }
    }

    /// Leaves the output's values out, for the last layer of a segment that is being recomputed.
    #[doc(hidden)]
    pub fn unread(self, is_unread: bool) -> Self {
        Self { is_unread, ..self }
    }

    /// Keeps `x`, and only if the matrix trains.
    ///
    /// # Panics
    ///
    /// If the last axis of `x` or the bias does not fit the matrix, an axis is empty, or the tensors
    /// differ in type or device.
    pub fn forward<const D: usize>(self, x: Tensor<D>) -> Tensor<D> {
        Tensor::from_dispatch(self.of_any_rank(x.into_dispatch(), None))
    }

    /// `activation.forward(self.forward(x))`. On the CPU the product applies it to each block while that
    /// is in cache, unless the backward pass needs the values before it.
    ///
    /// ```
    /// use burn::{nn::LinearConfig, prelude::*, tensor::activation::relu};
    ///
    /// let device = Device::flex();
    /// let (layer, x) = (LinearConfig::new(8, 4).init(&device), Tensor::<2>::ones([3, 8], &device));
    /// let y = burn_lean::Projection::new(&layer).forward_activated(x.clone(), burn_lean::Activation::Relu);
    /// assert!(y.all_close(relu(layer.forward(x)), None, Some(1e-5)));
    /// ```
    ///
    /// # Panics
    ///
    /// Where [`Self::forward`] does.
    pub fn forward_activated<const D: usize>(
        self,
        x: Tensor<D>,
        activation: Activation,
    ) -> Tensor<D> {
        let is_tracked = x.is_tracked()
            || self.weight.is_tracked()
            || self.bias.as_ref().is_some_and(Tensor::is_tracked);
        if !device::takes(&x) || is_tracked && !activation.keeps_output() {
            return activation.forward(self.forward(x));
        }
        Tensor::from_dispatch(self.of_any_rank(x.into_dispatch(), Some(activation)))
    }

    /// The mean cross entropy of `self.forward(x)` over its last axis, with a label for each of its
    /// rows. The logits exist a few rows at a time, and the gradients are computed from them at once.
    /// In f16 the backward pass computes the logits again, so that a scaled loss does not underflow.
    ///
    /// # Panics
    ///
    /// Where [`Self::forward`] does, and if there are not as many labels as rows. On the CPU, also
    /// if a label is not a class.
    pub fn cross_entropy<const D: usize>(self, x: Tensor<D>, labels: Tensor<1, Int>) -> Tensor<1> {
        head::loss(self, x.into_dispatch(), labels)
    }

    /// Rows, inputs and outputs.
    fn sizes(&self, x: &[usize]) -> [usize; 3] {
        let stored = self.weight.dims();
        let [inputs, outputs] = [0, 1].map(|axis| stored[axis ^ usize::from(self.is_transposed)]);
        let bias = self.bias.as_ref().map_or([outputs], Tensor::dims);
        assert!(
            x.last() == Some(&inputs) && bias == [outputs] && !x.contains(&0) && outputs > 0,
            "the input {x:?} and the bias {bias:?} do not fit a matrix from {inputs} to {outputs} values"
        );
        [x.iter().product::<usize>() / inputs, inputs, outputs]
    }

    /// Only the CPU kernel takes an `activation`.
    fn of_any_rank(self, x: Raw, activation: Option<Activation>) -> Raw {
        let (x, of_x) = graph::split(any_rank(x));
        let (shape, is_transposed) = (x.shape(), self.is_transposed);
        let [rows, inputs, outputs] = self.sizes(&shape);
        let (weight, of_weight) = graph::split(self.weight);
        let (bias, of_bias) = self.bias.map(graph::split).unzip();
        let x = matrix(x, [rows, inputs]);
        let dims = [&shape[..shape.len() - 1], &[outputs]].concat();
        let y = match self.is_unread {
            true => placeholder(&dims, &x),
            false => {
                let (left, right) = ((x.clone(), false), (weight.clone(), is_transposed));
                let y = match activation {
                    Some(_) => cpu::product(left, right, bias, activation),
                    None => product(left, right, bias),
                };
                reshaped::<1>(y.into_dispatch(), &dims).into_dispatch()
            }
        };

        let wants_bias = of_bias.as_ref().is_some_and(graph::Source::is_tracked);
        let (x, weight) =
            (of_weight.is_tracked().then_some(x), of_x.is_tracked().then_some(weight));
        let sources = [of_x, of_weight].into_iter().chain(of_bias).collect();
        let gate = activation.map(|activation| (activation, any_rank(y.clone())));
        let backward = move |mut gradient: Tensor<1>| {
            if let Some((activation, y)) = gate {
                gradient = any_rank(activation.backward(y, gradient));
            }
            let gradient = matrix(gradient, [rows, outputs]);
            let of_bias = wants_bias.then(|| column_sums(&gradient).into_dispatch());
            // The weight goes first: that frees the input before its gradient is allocated.
            let of_weight =
                x.map(|x| weight_gradient(x, gradient.clone(), is_transposed).into_dispatch());
            let of_x =
                weight.map(|weight| product((gradient, false), (weight, !is_transposed), None));
            vec![
                of_x.map(|of_x| reshaped::<1>(of_x.into_dispatch(), &shape).into_dispatch()),
                of_weight,
                of_bias,
            ]
        };
        graph::attach(sources, any_rank(y), backward).into_dispatch()
    }
}

/// For the CPU kernels it is laid out once, for all that read it.
fn matrix(x: Tensor<1>, dims: [usize; 2]) -> Tensor<2> {
    let is_laid_out = device::takes(&x) || x.shape()[..] != dims;
    reshaped(if is_laid_out { in_rows(x) } else { x }.into_dispatch(), &dims)
}

fn product(left: Operand, right: Operand, bias: Option<Tensor<1>>) -> Tensor<2> {
    if device::takes(&left.0) {
        return cpu::product(left, right, bias, None);
    }
    let [left, right] = [left, right]
        .map(|(matrix, is_transposed)| if is_transposed { matrix.transpose() } else { matrix });
    burn::tensor::module::linear(left, right, bias)
}

fn weight_gradient(x: Tensor<2>, gradient: Tensor<2>, is_transposed: bool) -> Tensor<2> {
    let (left, right) = if is_transposed { (gradient, x) } else { (x, gradient) };
    product((left, true), (right, false), None)
}

fn column_sums(matrix: &Tensor<2>) -> Tensor<1> {
    if device::takes(matrix) {
        channel_sums(matrix)
    } else {
        matrix.clone().sum_dim(0).reshape([-1])
    }
}
