//! The GPU backends, without autotune. Their convolutions and pools work channels-last.

use super::super::memory::Tensor;
use super::conv::{self, Pass};
use super::{New, Rules, base, fusion, in_place_or_new};
use burn::backend::flex::Layout;
use burn::tensor::{DType, Shape, Slice};
use burn_ir::{
    ActivationOperationIr as Activation, BaseOperationIr as Base, FloatOperationIr as Float,
    ModuleOperationIr as Module, OperationIr as Op, TensorIr,
};
use burn_std::tensor::{ReshapeAction, reshape_action};

pub struct Cube {
    pub is_fused: bool,
    /// The size of a boolean.
    pub mask_size: u64,
    /// A slice shares its storage if both its ends are multiples of this many bytes.
    pub alignment: u64,
    /// Whether a kernel's output has its last axis padded.
    pub pads_rows: bool,
}

impl Cube {
    pub fn wgpu(is_fused: bool) -> Self {
        Self { is_fused, mask_size: 4, alignment: 32, pads_rows: false }
    }

    pub fn cuda(is_fused: bool) -> Self {
        Self { is_fused, mask_size: 1, alignment: 512, pads_rows: true }
    }

    /// What a convolution or a pool writes.
    fn channels_last_like(&self, like: &Tensor, dims: &[usize]) -> Tensor {
        let (channels, size) = (dims[1], like.element_size as usize);
        if !self.pads_rows || channels == 1 {
            return like.like_channels_last(dims);
        }
        let pitch = (channels * size).next_power_of_two().clamp(16, self.alignment as usize);
        let padded = [&[dims[0], channels.next_multiple_of(pitch / size)], &dims[2..]].concat();
        like.like_channels_last(&padded).view(|layout| layout.narrow(1, 0, channels))
    }

    fn channels_last(&self, tensor: &Tensor) -> Tensor {
        let is_padded = self.pads_rows && tensor.layout.strides()[1] == 1;
        match tensor.is_channels_last() || is_padded {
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

    fn conv(&self, x: &Tensor, weight: &Tensor, dims: &[usize]) -> Tensor {
        let _copies = [self.by_channel(x), self.by_channel(weight)];
        self.channels_last_like(x, dims)
    }

    fn conv_transposed(&self, x: &Tensor, weight: &Tensor, dims: &[usize]) -> Tensor {
        match dims.len() {
            3 => {
                let [x, weight] = [x, weight].map(|tensor| self.as_plane(tensor));
                let plane = self.conv_transposed(&x, &weight, &[dims, &[1]].concat());
                drop((x, weight));
                self.reshape(&plane, dims)
            }
            4 => {
                let _copies = [self.channels_last(weight), self.by_channel(x)];
                self.channels_last_like(x, dims)
            }
            _ => x.like(dims),
        }
    }

    /// A convolution of the input with the output's gradient, with batch and channels swapped.
    fn weight_gradient(
        &self,
        x: &Tensor,
        gradient: &Tensor,
        groups: usize,
        dims: &[usize],
    ) -> Tensor {
        let is_depthwise = groups == x.dims()[1];
        let parts = if is_depthwise { 1 } else { groups };
        let whole = (parts > 1).then(|| self.channels_last_like(x, dims));
        let of_group = |tensor: &Tensor| {
            tensor.swapped().view(|layout| layout.narrow(0, 0, layout.shape()[0] / parts))
        };
        let swapped = [&[dims[1], dims[0] / parts], &dims[2..]].concat();
        let part = self.conv(&of_group(x), &of_group(gradient), &swapped).swapped();
        whole.unwrap_or(part)
    }

    /// One-dimensional pools and transposed convolutions run as two-dimensional ones.
    fn as_plane(&self, tensor: &Tensor) -> Tensor {
        match tensor.dims()[..] {
            [batch, channels, length] => self.reshape(tensor, &[batch, channels, length, 1]),
            _ => tensor.clone(),
        }
    }

    fn pool(&self, inputs: Vec<Tensor>, op: &Op, dims: &[usize]) -> Vec<Tensor> {
        let plane = [dims, &[1][..4 - dims.len().min(4)]].concat();
        let copies: Vec<Tensor> =
            inputs.into_iter().map(|input| self.channels_last(&self.as_plane(&input))).collect();
        let outputs: Vec<Tensor> =
            op.outputs().map(|_| self.channels_last_like(&copies[0], &plane)).collect();
        drop(copies);
        outputs.iter().map(|output| self.reshape(output, dims)).collect()
    }

    fn module(&self, module: &Module, inputs: Vec<Tensor>, op: &Op, new: New) -> Vec<Tensor> {
        let Some(out) = op.outputs().next() else { return Vec::new() };
        let dims = &out.shape[..];
        let rows = |tensor: &Tensor| {
            let width = tensor.dims().pop().unwrap_or(1);
            self.reshape(tensor, &[tensor.len() / width, width])
        };
        let beside = |_held: &[Tensor]| new(out);
        vec![match (conv::classify(module), module) {
            (Some((Pass::Forward, _)), _) => self.conv(&inputs[0], &inputs[1], dims),
            (Some((Pass::Transposed, _)), _) => self.conv_transposed(&inputs[0], &inputs[1], dims),
            (Some((Pass::OfInput, _)), _) => self.conv_transposed(&inputs[2], &inputs[1], dims),
            (Some((Pass::OfWeight, options)), _) => {
                self.weight_gradient(&inputs[0], &inputs[2], options.groups, dims)
            }
            (Some((Pass::OfTransposedWeight, options)), _) => {
                self.weight_gradient(&inputs[2], &inputs[0], options.groups, dims)
            }
            (Some((Pass::OfBias, _)), _) => {
                beside(&[self.reshape(&inputs[2].swapped(), &[dims[0], inputs[2].len() / dims[0]])])
            }
            (_, Module::BatchNorm(_)) => element_wise(&inputs[..1], out, new),
            (_, Module::LayerNorm(_)) => {
                let centred = element_wise(&inputs[..1], out, new);
                drop((inputs, (!self.is_fused).then(|| new(out))));
                centred
            }
            (_, Module::Linear(_) | Module::LinearBiasBackward(_)) => beside(&[rows(&inputs[0])]),
            (_, Module::LinearXBackward(_)) => beside(&[rows(&inputs[1])]),
            (_, Module::LinearWeightBackward(_)) => beside(&[rows(&inputs[0]), rows(&inputs[1])]),
            (_, Module::Embedding(_) | Module::EmbeddingBackward(_)) => new(out),
            (_, Module::InterpolateBackward(_)) => self.channels_last_like(&inputs[0], dims),
            _ => return self.pool(inputs, op, dims),
        }]
    }

    /// Burn composes these from simpler ops, whose results only fusion keeps out of memory.
    fn activation(
        &self,
        activation: &Activation,
        inputs: Vec<Tensor>,
        out: &TensorIr,
        new: New,
    ) -> Tensor {
        let temporaries = match activation {
            Activation::Relu(_) | Activation::ReluBackward(_) => {
                let mask =
                    Tensor { element_size: self.mask_size, ..inputs[0].clone() }.like(&out.shape);
                let filled = inputs.into_iter().next_back();
                let output = in_place_or_new(filled.as_slice(), out, new, Tensor::is_dense);
                drop(mask);
                return output;
            }
            Activation::Gelu(_) | Activation::SigmoidBackward(_) | Activation::LogSoftmax(_) => 1,
            Activation::GeluBackward(_) | Activation::LogSigmoid(_) => 3,
            Activation::LogSigmoidBackward(_) => 4,
            _ => 0,
        };
        let output = element_wise(&inputs[..1], out, new);
        let is_own = output.is_unique() && !matches!(activation, Activation::LogSoftmax(_));
        let is_folded = is_own && temporaries == 1;
        drop(output.scratch(output.len() * if is_folded { 0 } else { temporaries }));
        output
    }
}

/// In place if it can be, and else stored in the order that the inputs of the output's shape agree on.
pub(super) fn element_wise(inputs: &[Tensor], out: &TensorIr, new: New) -> Tensor {
    let in_their_order = |out: &TensorIr| {
        let mut alike =
            inputs.iter().filter(|input| input.dims() == out.shape[..] && input.is_dense());
        let order = alike.next().filter(|first| alike.all(|other| other.layout == first.layout));
        new(out).view(|own| order.map_or(own, |input| &input.layout).clone())
    };
    in_place_or_new(inputs, out, &in_their_order, |input| !input.layout.strides().contains(&0))
}

impl Rules for Cube {
    fn element_size(&self, dtype: DType) -> u64 {
        if dtype.is_bool() { self.mask_size } else { super::element_size(dtype) }
    }

    fn reshape(&self, tensor: &Tensor, dims: &[usize]) -> Tensor {
        let (layout, shape) = (&tensor.layout, Shape::from(dims.to_vec()));
        let strides: Vec<usize> =
            layout.strides().iter().map(|stride| stride.unsigned_abs()).collect();
        match reshape_action(layout.shape(), &strides.into(), &shape) {
            ReshapeAction::NoChange => tensor.clone(),
            ReshapeAction::Recompute => tensor.like(dims),
            ReshapeAction::UpdateStrides { strides } => tensor.clone().view(|_| {
                let strides = strides.iter().map(|stride| *stride as isize).collect();
                Layout::new(shape, strides, layout.start_offset())
            }),
        }
    }

    fn slice(&self, tensor: Tensor, slices: &[Slice], dims: &[usize]) -> Tensor {
        let (mut before, mut after) = (0, 0);
        for (slice, (size, stride)) in
            slices.iter().zip(tensor.dims().into_iter().zip(tensor.layout.strides()))
        {
            let range = slice.to_range(size);
            before += range.start * stride.unsigned_abs();
            after += (size - range.end) * stride.unsigned_abs();
        }
        let is_aligned = |elements: usize| {
            (elements as u64 * tensor.element_size).is_multiple_of(self.alignment)
        };
        if slices.iter().all(|slice| slice.step == 1) && is_aligned(before) && is_aligned(after) {
            tensor.view(|layout| layout.slice(slices).0)
        } else {
            tensor.like(dims)
        }
    }

    fn fused_len(&self, ops: &mut dyn Iterator<Item = &Op>) -> usize {
        if self.is_fused { fusion::fused_len(ops) } else { 0 }
    }

    /// A product is fused with what follows, and has its own result allocated all the same.
    fn has_epilogue(&self, op: &Op) -> bool {
        self.is_fused && matches!(op, Op::Float(_, Float::Matmul(_)))
    }

    fn compute(&self, op: &Op, inputs: Vec<Tensor>, out: &TensorIr, new: New) -> Vec<Tensor> {
        let output = match (op, base(op)) {
            (Op::Module(module), _) => return self.module(module, inputs, op, new),
            (Op::Activation(activation), _) => self.activation(activation, inputs, out, new),
            (Op::Float(_, Float::Matmul(_)), _)
            | (_, Some(Base::Cat(_) | Base::Gather(_) | Base::Select(_))) => new(out),
            (_, Some(Base::Cast(_))) if op.inputs().all(|input| input.dtype == out.dtype) => {
                inputs[0].clone()
            }
            (
                _,
                Some(
                    Base::SliceAssign(_)
                    | Base::Scatter(_)
                    | Base::SelectAssign(_)
                    | Base::MaskFill(_),
                ),
            ) => in_place_or_new(&inputs[..1], out, new, Tensor::is_dense),
            _ if out.dtype.is_bool() => new(out),
            _ => element_wise(&inputs, out, new),
        };
        [output].into_iter().chain(op.outputs().skip(1).map(new)).collect()
    }
}
