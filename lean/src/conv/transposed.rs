//! A transposed convolution is a convolution's input gradient, so it shares those algorithms.

use super::algorithm::Algorithm;
use super::geometry::{Geometry, Pass};
use super::{Conv, check_bias};
use crate::graph;
use crate::raw::shaped;
use burn::tensor::Tensor;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};

impl Conv {
    /// The functional form of a transposed convolution.
    ///
    /// ```
    /// use burn::{prelude::*, tensor::ops::ConvTransposeOptions};
    ///
    /// let [x, weight] = [[1, 8, 5, 5], [8, 4, 2, 2]].map(|dims| Tensor::<4>::ones(dims, &Device::flex()));
    /// let options = ConvTransposeOptions::new([2, 2], [0, 0], [0, 0], [1, 1], 1);
    /// assert_eq!(burn_lean::Conv::new().apply_transposed(x, weight, None, options).dims(), [1, 4, 10, 10]);
    /// ```
    ///
    /// # Shapes
    ///
    /// - x: `[batch, channels_in, ..N axes]`
    /// - weight: `[channels_in, channels_out / groups, ..N axes]`
    ///
    /// # Panics
    ///
    /// If the shapes do not fit each other or the bias, an axis is empty, a stride or dilation is 0,
    /// or the tensors differ in type or device.
    pub fn apply_transposed<const D: usize, const N: usize>(
        &self,
        x: Tensor<D>,
        weight: Tensor<D>,
        bias: Option<Tensor<1>>,
        options: ConvTransposeOptions<N>,
    ) -> Tensor<D> {
        let (input, kernel, mut output) = (x.dims(), weight.dims(), x.dims());
        let ConvTransposeOptions { stride, padding, padding_out, dilation, groups } = options;
        output[1] = kernel[1].saturating_mul(groups);
        check_bias(bias.as_ref(), output[1]);
        for axis in 0..N {
            let span = |len: usize, step: usize| len.checked_sub(1)?.checked_mul(step);
            let len = || {
                let reach = span(input[2 + axis], stride[axis])?
                    .checked_add(span(kernel[2 + axis], dilation[axis])?)?;
                reach
                    .checked_add(padding_out[axis])?
                    .checked_add(1)?
                    .checked_sub(padding[axis].checked_mul(2)?)
            };
            // An empty axis is refused below.
            output[2 + axis] = len().filter(|len| *len < isize::MAX as usize / 2).unwrap_or(0);
        }
        let mut geometry =
            Geometry::new(&output, &kernel, &ConvOptions::new(stride, padding, dilation, groups));
        assert_eq!(input[1], kernel[0], "the input {input:?} does not fit the weight {kernel:?}");
        (0..N).for_each(|axis| geometry.axes[3 - N + axis].output = input[2 + axis]);

        let ((x, of_x), (weight, of_weight)) = (graph::split(x), graph::split(weight));
        let (bias, of_bias) = bias.map(graph::split).unzip();
        let plan = self.plan(geometry, &x.device(), x.dtype());
        let x = if plan.algorithms[Pass::WeightGradient as usize] == Algorithm::Depthwise {
            plan.prepare(x)
        } else {
            x
        };
        let mut y =
            if self.is_unread { shaped(output, &x) } else { plan.input_gradient(&weight, &x) };
        plan.has_held(&x);
        if let Some(bias) = bias.filter(|_| !self.is_unread) {
            y = plan.add_bias(y, bias);
        }
        if !self.is_unread {
            y = crate::device::with_plain_strides(y);
        }

        let wants_bias = of_bias.as_ref().is_some_and(graph::Source::is_tracked);
        let (x, weight) =
            (of_weight.is_tracked().then_some(x), of_x.is_tracked().then_some(weight));
        graph::attach([of_x, of_weight].into_iter().chain(of_bias).collect(), y, move |gradient| {
            let gradient = plan.prepare(gradient);
            let of_bias = wants_bias.then(|| plan.bias_gradient(&gradient).into_dispatch());
            let of_weight = x.map(|x| plan.weight_gradient(&gradient, &x).into_dispatch());
            let of_x = weight.map(|weight| plan.forward(&gradient, &weight, None).into_dispatch());
            plan.has_held(&gradient);
            vec![of_x, of_weight, of_bias]
        })
    }
}
