//! Convolutions, pools and resizing, which a GPU computes channels-last.

use super::{Gpu, storage};
use crate::card::trace::Event;
use crate::memory::Tensor;
use crate::rules::Rules;
use crate::rules::conv::{self, Pass};
use burn_ir::{ModuleOperationIr as Module, TensorIr};

impl Gpu {
    fn channels_last_like(&self, like: &Tensor, dims: &[usize]) -> Tensor {
        self.like(like, dims, &storage::channels_last(dims.len()))
    }

    /// Itself if it is channels-last, and else a copy that is.
    fn channels_last(&self, tensor: &Tensor) -> Tensor {
        let is_padded_so = storage::is_pitched(tensor, &storage::channels_last(tensor.rank()));
        match tensor.is_channels_last() || self.pads_rows && is_padded_so {
            true => tensor.clone(),
            false => self.channels_last_like(tensor, &tensor.dims()),
        }
    }

    /// A convolution asks only that the channels lie side by side.
    fn by_channel(&self, tensor: &Tensor) -> Tensor {
        match tensor.layout.strides()[1] {
            1 => tensor.clone(),
            _ => self.channels_last(tensor),
        }
    }

    /// One-dimensional pools and transposed convolutions run as two-dimensional ones.
    fn as_plane(&self, tensor: Tensor) -> Tensor {
        match tensor.dims()[..] {
            [batch, channels, length] => self.reshape(&tensor, &[batch, channels, length, 1]),
            _ => tensor,
        }
    }

    /// Like every kernel here, it frees an input that it owns as soon as it has a copy.
    fn conv(&self, x: Tensor, weight: Tensor, dims: &[usize]) -> Tensor {
        let copies = [x, weight].map(|tensor| self.by_channel(&tensor));
        self.channels_last_like(&copies[0], dims)
    }

    fn conv_transposed(&self, x: Tensor, weight: Tensor, dims: &[usize]) -> Tensor {
        match dims.len() {
            3 => {
                let [weight, x] = [weight, x].map(|tensor| self.as_plane(tensor));
                self.reshape(&self.conv_transposed(x, weight, &[dims, &[1]].concat()), dims)
            }
            4 => {
                let copies = [weight, x].map(|tensor| self.by_channel(&tensor));
                self.channels_last_like(&copies[1], dims)
            }
            rank => self.like(&x, dims, &storage::row_major(rank)),
        }
    }

    /// A convolution of the input with the output's gradient, with batch and channels swapped.
    fn weight_gradient(
        &self,
        x: Tensor,
        gradient: Tensor,
        groups: usize,
        dims: &[usize],
    ) -> Tensor {
        let swap = |tensor: Tensor| tensor.view(|layout| layout.transpose(0, 1));
        let swapped_dims = |parts: usize| [&[dims[1], dims[0] / parts], &dims[2..]].concat();
        if groups == 1 {
            return swap(self.conv(swap(x), swap(gradient), &swapped_dims(1)));
        }
        if groups == x.dims()[1] {
            // The batch is folded into the channels of one image.
            let sizes = x.dims();
            let image =
                self.channels_last_like(&x, &[&[1, sizes[0] * sizes[1]], &sizes[2..]].concat());
            drop(x);
            return swap(self.conv(image, swap(gradient), &swapped_dims(1)));
        }
        let whole = self.channels_last_like(&x, dims);
        let [x_part, gradient_part] = [&x, &gradient].map(|tensor| {
            let mut part = tensor.swapped().dims();
            part[0] /= groups;
            self.channels_last_like(tensor, &part)
        });
        drop(self.conv(x_part, gradient_part, &swapped_dims(groups)));
        whole
    }

    /// Autotune also tries a convolution's gradients, and a transposed convolution, as a matmul with
    /// the unfolded input (im2col). These are that matrix and the copies of both activations.
    fn unfolded_candidate(
        &self,
        pass: Pass,
        groups: usize,
        [x, weight]: [&Tensor; 2],
        gradient: Option<&Tensor>,
    ) -> Option<Vec<u64>> {
        // `narrow` has one position for each window, and `wide` the channels that are unfolded.
        let (narrow, wide) = match pass {
            Pass::OfInput | Pass::OfWeight if groups == 1 => (gradient?, x),
            Pass::OfTransposedWeight if groups == 1 => (x, gradient?),
            Pass::Transposed if x.rank() < 5 => (x, x),
            _ => return None,
        };
        let bytes = |tensor: &Tensor, width: usize| {
            let rows = (tensor.len() / tensor.dims()[1]) as u64;
            let padded = storage::padded_width(width, x.element_size, self.pads_rows);
            rows.saturating_mul(padded as u64).saturating_mul(x.element_size)
        };
        let unfolded = bytes(narrow, weight.len() / weight.dims()[0] * groups);
        Some(vec![unfolded, bytes(wide, wide.dims()[1]), bytes(narrow, narrow.dims()[1])])
    }

    fn pool(&self, inputs: Vec<Tensor>, outputs: &[&TensorIr]) -> Vec<Tensor> {
        let dims = &outputs[0].shape[..];
        let plane = [dims, &[1][..4 - dims.len().min(4)]].concat();
        let planes: Vec<Tensor> = inputs.into_iter().map(|input| self.as_plane(input)).collect();
        let copies: Vec<Tensor> =
            planes.into_iter().map(|plane| self.channels_last(&plane)).collect();
        let order = storage::channels_last(plane.len());
        let pooled = outputs.iter().map(|out| {
            storage::allocate(
                copies[0].memory(),
                &plane,
                self.element_size(out.dtype),
                &order,
                self.pads_rows,
            )
        });
        let pooled: Vec<Tensor> = pooled.collect();
        drop(copies);
        pooled.into_iter().map(|output| self.reshape(&output, dims)).collect()
    }

    /// A reduction, over a view where the layout allows one.
    fn global_average(&self, x: Tensor, dims: &[usize]) -> Tensor {
        let sizes = x.dims();
        let (batch, channels, area) = (sizes[0], sizes[1], sizes[2..].iter().product());
        let rows = match x.layout.strides()[1] == 1 {
            true => {
                let order = storage::channels_last(sizes.len());
                self.reshape(&x.view(|layout| layout.permute(&order)), &[batch, area, channels])
            }
            false => self.reshape(&x, &[batch, channels, area]),
        };
        rows.like(dims)
    }

    pub(super) fn module(
        &self,
        module: &Module,
        inputs: Vec<Tensor>,
        outputs: &[&TensorIr],
    ) -> Option<Vec<Tensor>> {
        let dims = &outputs[0].shape[..];
        if let Some((pass, options)) = conv::classify(module) {
            let mut inputs = inputs.into_iter();
            let [Some(x), Some(weight), third] = std::array::from_fn(|_| inputs.next()) else {
                unreachable!("a convolution has an input and a weight")
            };
            let scratch =
                self.unfolded_candidate(pass, options.groups, [&x, &weight], third.as_ref());
            let output = match (pass, third) {
                (Pass::Transposed, _bias) => self.conv_transposed(x, weight, dims),
                (Pass::OfInput, Some(gradient)) => {
                    drop(x);
                    self.conv_transposed(gradient, weight, dims)
                }
                (Pass::OfWeight, Some(gradient)) => {
                    self.weight_gradient(x, gradient, options.groups, dims)
                }
                (Pass::OfTransposedWeight, Some(gradient)) => {
                    self.weight_gradient(gradient, x, options.groups, dims)
                }
                (Pass::OfBias, Some(gradient)) => self
                    .reshape(&gradient.swapped(), &[dims[0], gradient.len() / dims[0]])
                    .like(dims),
                (_, _bias) => self.conv(x, weight, dims),
            };
            scratch
                .into_iter()
                .for_each(|buffers| output.memory().record(|| Event::Candidate { buffers }));
            return Some(vec![output]);
        }
        let only = |mut inputs: Vec<Tensor>| inputs.remove(0);
        Some(vec![match module {
            Module::AdaptiveAvgPool1d(_) | Module::AdaptiveAvgPool2d(_)
                if dims[2..].iter().all(|size| *size == 1) =>
            {
                self.global_average(only(inputs), dims)
            }
            Module::Interpolate(_) => {
                let x = only(inputs);
                let packed =
                    if x.is_channels_last() { x.clone() } else { x.like_channels_last(&x.dims()) };
                drop(x);
                self.channels_last_like(&packed, dims)
            }
            Module::InterpolateBackward(_) => self.channels_last_like(&inputs[0], dims),
            Module::MaxPool1d(_)
            | Module::MaxPool1dWithIndices(_)
            | Module::MaxPool1dWithIndicesBackward(_)
            | Module::AvgPool1d(_)
            | Module::AvgPool1dBackward(_)
            | Module::AdaptiveAvgPool1d(_)
            | Module::AdaptiveAvgPool1dBackward(_)
            | Module::MaxPool2d(_)
            | Module::MaxPool2dWithIndices(_)
            | Module::MaxPool2dWithIndicesBackward(_)
            | Module::AvgPool2d(_)
            | Module::AvgPool2dBackward(_)
            | Module::AdaptiveAvgPool2d(_)
            | Module::AdaptiveAvgPool2dBackward(_) => return Some(self.pool(inputs, outputs)),
            _ => return None,
        }])
    }
}
