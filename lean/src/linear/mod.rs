//! Linear layers.

mod converted;
mod cpu;
pub(crate) mod gpu;
mod portable;

use crate::activation::Activation;
use crate::branches::join;
use crate::cpu::{sums::channel_sums, view::in_rows};
use crate::device::{CpuKernel, Implementation, Kernels, select};
use crate::graph;
use crate::raw::{DynTensor, Raw, any_rank, placeholder, reshaped};
use crate::weight::{Adapter, Matrix, dense, is_quantized};
use burn::nn::{Embedding, Linear};
use burn::tensor::{DType, Tensor};

const KERNELS: Kernels = Kernels::cpu_and_gpu("a linear layer");

/// `layer.forward(x)`. It is short for `Projection::new(layer).forward(x)`, and has the shapes and panics of
/// [`Projection::forward`].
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

/// A linear layer, `x · weight + bias`, whose weight may be an embedding table.
///
/// Under Burn's `apply_lora` or `apply_qlora`, it multiplies by the adapter's two factors and dequantizes the
/// weight a block at a time, so neither the dense matrix nor its gradient ever exists.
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
    pub(crate) weight: Tensor<2>,
    adapter: Option<Adapter>,
    pub(crate) bias: Option<Tensor<1>>,
    /// Whether the weight has a row for each output.
    pub(crate) is_transposed: bool,
    is_unread: bool,
}

/// A matrix, and whether it is to be read transposed.
pub(crate) type Operand = (Tensor<2>, bool);

impl From<&Linear> for Projection {
    fn from(layer: &Linear) -> Self {
        Self::new(layer)
    }
}

impl Projection {
    /// Uses the weight and the bias of a `Linear`.
    pub fn new(layer: &Linear) -> Self {
        Self::of(Matrix::of(&layer.weight), layer.bias.as_ref().map(dense), false)
    }

    /// Uses an embedding's table as the weight, with one output for each row and no bias.
    pub fn tied(table: &Embedding) -> Self {
        Self::of(Matrix::of(&table.weight), None, true)
    }

    fn of(Matrix { base, adapter }: Matrix, bias: Option<Tensor<1>>, is_transposed: bool) -> Self {
        Self { weight: base, adapter, bias, is_transposed, is_unread: false }
    }

    /// A matrix with no bias.
    pub(crate) fn by(weight: Tensor<2>, is_transposed: bool) -> Self {
        Self::of(Matrix { base: weight, adapter: None }, None, is_transposed)
    }

    /// Makes the layer ready for the input `x`, and takes its adapter out. For an adapter it returns the
    /// low-rank activations, and the layer that turns those into the adapter's share of the output.
    pub(crate) fn take_adapter(&mut self, x: &DynTensor) -> Option<(DynTensor, Self)> {
        if self.adapter.is_some() || is_quantized(&self.weight) {
            self.bias = self.bias.take().map(|bias| bias.cast(x.dtype()));
        } else {
            assert!(self.weight.dtype() == x.dtype(), "tensors of one op must share a type");
        }
        let Adapter { down, up, scale } = self.adapter.take()?;
        let [first, second] = if self.is_transposed { [up, down] } else { [down, up] };
        let narrow = Self::by(first, self.is_transposed).forward(x.clone()) * scale;
        Some((narrow, Self::by(second, self.is_transposed)))
    }

    /// Leaves the output's values out, for the last layer of a segment that is being recomputed.
    #[doc(hidden)]
    pub fn unread(self, is_unread: bool) -> Self {
        Self { is_unread, ..self }
    }

    /// For the layer whose output a [`checkpoint`](crate::checkpoint)'s function returns, and that nothing else in
    /// the function reads. Its matmul is then left out when the function runs again, since the backward pass needs only its input.
    ///
    /// ```
    /// use burn::{nn::LinearConfig, prelude::*};
    /// use burn_lean::{Projection, checkpoint};
    ///
    /// let device = Device::flex().autodiff();
    /// let (layer, x) = (LinearConfig::new(8, 4).init(&device), Tensor::<2>::zeros([3, 8], &device));
    /// let y = checkpoint(&layer, x, |layer, x| Projection::new(layer).ending_checkpoint().forward(x.exp()))?;
    /// let gradient = layer.weight.grad(&y.sum().backward()).unwrap();
    /// assert_eq!(gradient.mean().into_scalar::<f32>(), 3.0);
    /// # Ok::<(), burn_lean::Error>(())
    /// ```
    pub fn ending_checkpoint(self) -> Self {
        self.unread(crate::recompute::is_recomputing())
    }

    /// Computes `x · weight + bias`. It saves `x` for the backward pass only if the weight trains.
    ///
    /// # Shapes
    ///
    /// - x: `[.., inputs]`
    /// - output: `[.., outputs]`
    ///
    /// # Panics
    ///
    /// If the last axis of `x` or the bias does not fit the matrix, an axis is empty, or the tensors
    /// differ in type or device.
    pub fn forward<const D: usize>(self, x: Tensor<D>) -> Tensor<D> {
        Tensor::from_dispatch(self.of_any_rank(x.into_dispatch(), None))
    }

    /// `activation.forward(self.forward(x))`. On the CPU the matmul applies the activation to each block
    /// while the block is in cache, unless the backward pass needs the activation's input.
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
    /// In the same cases as [`Self::forward`].
    pub fn forward_activated<const D: usize>(
        self,
        x: Tensor<D>,
        activation: Activation,
    ) -> Tensor<D> {
        let is_tracked = x.is_tracked()
            || self.weight.is_tracked()
            || self.bias.as_ref().is_some_and(Tensor::is_tracked);
        let is_one_matmul = self.adapter.is_none() && !is_quantized(&self.weight);
        if select(&KERNELS, &x) != Implementation::Cpu
            || !is_one_matmul
            || is_tracked && !activation.keeps_output()
        {
            return activation.forward(self.forward(x));
        }
        Tensor::from_dispatch(self.of_any_rank(x.into_dispatch(), Some(activation)))
    }

    /// Rows, inputs and outputs.
    pub(crate) fn sizes(&self, x: &[usize]) -> [usize; 3] {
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
    fn of_any_rank(mut self, x: Raw, activation: Option<Activation>) -> Raw {
        let x = any_rank(x);
        let Some((narrow, widening)) = self.take_adapter(&x) else {
            return self.without_adapter(x, activation);
        };
        let y = any_rank(self.unread(false).without_adapter(x, None));
        join(y, widening.forward(narrow)).into_dispatch()
    }

    fn without_adapter(self, x: DynTensor, activation: Option<Activation>) -> Raw {
        let (x, of_x) = graph::split(x);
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
                    Some(_) => matmul_on_cpu(left, right, bias, activation),
                    None => matmul(left, right, bias),
                };
                reshaped::<1>(y.into_dispatch(), &dims).into_dispatch()
            }
        };

        let wants_bias = of_bias.as_ref().is_some_and(graph::Source::is_tracked);
        let (x, weight) =
            (of_weight.is_tracked().then_some(x), of_x.is_tracked().then_some(weight));
        let sources = [of_x, of_weight].into_iter().chain(of_bias).collect();
        let gate = activation.map(|activation| (activation, any_rank(y.clone())));
        let backward = move |mut gradient: DynTensor| {
            if let Some((activation, y)) = gate {
                gradient = any_rank(activation.backward(y, gradient));
            }
            let gradient = matrix(gradient, [rows, outputs]);
            let of_bias = wants_bias.then(|| column_sums(&gradient).into_dispatch());
            // The weight goes first: that frees the input before its gradient is allocated.
            let of_weight =
                x.map(|x| weight_gradient(x, gradient.clone(), is_transposed).into_dispatch());
            let of_x =
                weight.map(|weight| matmul((gradient, false), (weight, !is_transposed), None));
            vec![
                of_x.map(|of_x| reshaped::<1>(of_x.into_dispatch(), &shape).into_dispatch()),
                of_weight,
                of_bias,
            ]
        };
        graph::attach(sources, any_rank(y), backward).into_dispatch()
    }
}

/// Reshapes `x` into a matrix. For the CPU kernels it is stored row-major here, so that each need not copy it.
pub(crate) fn matrix(x: DynTensor, dims: [usize; 2]) -> Tensor<2> {
    reshaped(in_rows(x).into_dispatch(), &dims)
}

/// The right operand may be a frozen weight that is quantized or has another type.
pub(crate) fn matmul(left: Operand, right: Operand, bias: Option<Tensor<1>>) -> Tensor<2> {
    match left.0.dtype() == right.0.dtype() {
        true => matmul_of_one_type(left, right, bias),
        false => converted::matmul(portable::oriented(left), right, bias),
    }
}

/// `sums + left · right`, in place on the CPU.
pub(crate) fn matmul_onto(sums: Tensor<2>, left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
    if select(&KERNELS, &sums) != Implementation::Cpu || sums.dtype() != DType::F32 {
        return sums + matmul_of_one_type((left, false), (right, false), None);
    }
    Tensor::from_dispatch(
        cpu::MatmulOnto.launch_one([sums, left, right].map(Tensor::into_dispatch)),
    )
}

fn matmul_of_one_type(left: Operand, right: Operand, bias: Option<Tensor<1>>) -> Tensor<2> {
    match select(&KERNELS, &left.0) {
        Implementation::Cpu => matmul_on_cpu(left, right, bias, None),
        Implementation::Gpu if gpu::would_be_padded(&right.0, usize::from(!right.1)) => {
            gpu::unpadded(portable::oriented(left), portable::oriented(right), bias)
        }
        _ => portable::matmul(left, right, bias),
    }
}

fn matmul_on_cpu(
    left: Operand,
    right: Operand,
    bias: Option<Tensor<1>>,
    activation: Option<Activation>,
) -> Tensor<2> {
    let kernel = cpu::Matmul { transposed: [left.1, right.1], activation };
    let matrices = [left.0, right.0].map(Tensor::into_dispatch);
    Tensor::from_dispatch(
        kernel.launch_one(matrices.into_iter().chain(bias.map(Tensor::into_dispatch))),
    )
}

pub(crate) fn weight_gradient(x: Tensor<2>, gradient: Tensor<2>, is_transposed: bool) -> Tensor<2> {
    let (left, right) = if is_transposed { (gradient, x) } else { (x, gradient) };
    matmul((left, true), (right, false), None)
}

pub(crate) fn column_sums(matrix: &Tensor<2>) -> Tensor<1> {
    match select(&KERNELS, matrix) {
        Implementation::Cpu => channel_sums(matrix),
        _ => portable::column_sums(matrix),
    }
}
