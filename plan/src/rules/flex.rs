//! The CPU backend. It works in place on a tensor that nothing else holds, and copies whatever is
//! not row-major before a convolution or a pool.

use super::conv::{self, Options, Pass, three};
use super::gemm::{Packing, Product};
use super::{New, Rules, base, in_place_or_new};
use crate::memory::Tensor;
use burn_ir::{
    ActivationOperationIr as Activation, BaseOperationIr as Base, FloatOperationIr as Float,
    ModuleOperationIr as Module, NumericOperationIr as Numeric, OperationIr as Op, TensorIr,
};

/// Output positions that a convolution unfolds at a time.
const TILE: usize = 512;
/// The most that a transposed convolution unfolds at a time.
const COLUMNS_BYTES: usize = 8 << 20;
const PARALLEL_ELEMENTS: usize = 1 << 18;

pub struct Flex(Packing);

impl Flex {
    pub fn new(threads: usize) -> Self {
        Self(Packing::new(threads))
    }
}

fn is_row_major(tensor: &Tensor) -> bool {
    tensor.layout.is_contiguous() && tensor.layout.start_offset() == 0
}

/// Flex allocates zeros as bytes, and then copies them to align them.
fn zeroed(tensor: Tensor) -> Tensor {
    drop(tensor.scratch(tensor.len()));
    tensor
}

fn volume(dims: &[usize]) -> usize {
    dims[2..].iter().product()
}

impl Rules for Flex {
    fn compute(&self, op: &Op, inputs: Vec<Tensor>, out: &TensorIr, new: New) -> Vec<Tensor> {
        let from_copies = |inputs: &[Tensor]| {
            let _copies: Vec<Tensor> = inputs.iter().map(Tensor::contiguous).collect();
            new(out)
        };
        let output = match (op, base(op)) {
            (Op::Module(module), _) => return self.module(module, inputs, op, new),
            (Op::Float(_, Float::Matmul(_)), _) => self.matmul(&inputs[0], &inputs[1], &out.shape),
            (_, Some(Base::Cat(_) | Base::Gather(_) | Base::Select(_) | Base::RepeatDim(_))) => {
                from_copies(&inputs)
            }
            (_, Some(Base::SliceAssign(_) | Base::Scatter(_) | Base::SelectAssign(_))) => {
                let _values: Vec<Tensor> = inputs[1..].iter().map(Tensor::contiguous).collect();
                in_place_or_new(&inputs[..1], out, new, Tensor::is_packed)
            }
            (_, Some(Base::Zeros(_) | Base::Empty(_))) => zeroed(new(out)),
            (_, Some(Base::MaskFill(_) | Base::MaskWhere(_))) => {
                in_place_or_new(&inputs, out, new, Tensor::is_packed)
            }
            (_, Some(Base::Cast(_))) if op.inputs().all(|input| input.dtype == out.dtype) => {
                inputs[0].clone()
            }
            (Op::NumericFloat(_, Numeric::SumDim(reduce) | Numeric::MeanDim(reduce)), _) => {
                let is_strided_well =
                    reduce.axis <= 1 && inputs[0].layout.num_dims() - reduce.axis <= 2;
                if is_strided_well || inputs[0].layout.is_contiguous() {
                    new(out)
                } else {
                    from_copies(&inputs)
                }
            }
            (
                Op::NumericFloat(_, Numeric::MaxDim(_) | Numeric::MaxDimWithIndices(_))
                | Op::Activation(Activation::Softmax(_)),
                _,
            ) => from_copies(&inputs),

            // A function of one tensor maps its storage, whatever the layout.
            (Op::Activation(_) | Op::Float(..), _)
                if inputs.len() == 1
                    && inputs[0].is_dense()
                    && !is_row_major(&inputs[0])
                    && inputs[0].dims() == out.shape[..] =>
            {
                new(out).view(|_| inputs[0].layout.clone())
            }
            _ => in_place_or_new(&inputs, out, new, is_row_major),
        };
        [output].into_iter().chain(op.outputs().skip(1).map(new)).collect()
    }
}

impl Flex {
    fn module(&self, module: &Module, inputs: Vec<Tensor>, op: &Op, new: New) -> Vec<Tensor> {
        let Some(out) = op.outputs().next() else { return Vec::new() };
        let dims = &out.shape[..];
        if let Some((pass, options)) = conv::classify(module) {
            return vec![match pass {
                Pass::Forward => self.conv(&inputs[0], &inputs[1], options, dims),
                Pass::Transposed => self.conv_transposed(&inputs[0], &inputs[1], options, dims),
                Pass::OfInput => self.conv_transposed(&inputs[2], &inputs[1], options, dims),
                Pass::OfWeight => self.weight_gradient(&inputs[0], &inputs[2], options, dims),
                Pass::OfTransposedWeight => {
                    self.weight_gradient(&inputs[2], &inputs[0], options, dims)
                }
                Pass::OfBias => {
                    let _rows = inputs[2].swapped().reshaped(&[inputs[2].len()]);
                    new(out)
                }
            }];
        }
        let rows = |tensor: &Tensor| {
            let width = tensor.dims().pop().unwrap_or(1);
            if tensor.layout.num_dims() == 2 {
                tensor.clone()
            } else {
                tensor.reshaped(&[tensor.len() / width, width])
            }
        };
        let output = match module {
            Module::Linear(_) => self.matmul(&inputs[0], &inputs[1], dims),
            Module::LinearXBackward(_) => self.matmul(&inputs[1], &inputs[0].swapped(), dims),
            Module::LinearWeightBackward(_) => {
                self.matmul(&rows(&inputs[0]).swapped(), &rows(&inputs[1]), dims)
            }
            Module::LinearBiasBackward(_) => {
                let _rows = rows(&inputs[0]);
                new(out)
            }
            Module::BatchNorm(_) => in_place_or_new(&inputs[..1], out, new, is_row_major),
            Module::MaxPool1d(_)
            | Module::MaxPool2d(_)
            | Module::MaxPool1dWithIndices(_)
            | Module::MaxPool2dWithIndices(_) => {
                // The indices start as 64-bit numbers, even when nobody asks for them.
                let (copy, output) = (inputs[0].contiguous(), new(out));
                let _wide = Tensor { element_size: 8, ..output.clone() }.like(dims);
                drop((copy, inputs));
                return [output].into_iter().chain(op.outputs().skip(1).map(new)).collect();
            }
            _ => {
                let reads_only_shape =
                    matches!(module, Module::InterpolateBackward(_) | Module::EmbeddingBackward(_));
                let read = &inputs[usize::from(reads_only_shape)..];
                let _copies: Vec<Tensor> = read.iter().map(Tensor::contiguous).collect();
                new(out)
            }
        };
        vec![output]
    }

    fn matmul(&self, left: &Tensor, right: &Tensor, dims: &[usize]) -> Tensor {
        let (output, n) = (zeroed(left.like(dims)), dims[dims.len() - 1]);
        let is_row_major = |tensor: &Tensor| tensor.layout.strides().last() == Some(&1);
        let (m, k) = (dims[dims.len().saturating_sub(2)], left.dims().pop().unwrap_or(1));
        let product = Product {
            m,
            n,
            k,
            left_is_row_major: is_row_major(left),
            right_is_row_major: is_row_major(right),
        };
        self.pack(&output, product, output.len() / (m * n).max(1));
        output
    }

    fn pack(&self, like: &Tensor, product: Product, tasks: usize) {
        drop(self.0.borrow(like.memory(), product, tasks.max(1), like.element_size as usize));
    }

    fn conv(&self, x: &Tensor, weight: &Tensor, options: Options, dims: &[usize]) -> Tensor {
        let (x, weight) = (x.contiguous(), weight.contiguous());
        let ([batch, inputs], [outputs, per_group]) =
            ([x.dims()[0], x.dims()[1]], [weight.dims()[0], weight.dims()[1]]);
        let (input, kernel, positions) =
            (three(&x.dims()[2..], 1), three(&weight.dims()[2..], 1), volume(dims));
        let Options { stride, dilation, is_padded, groups } = options;
        let (is_unpadded, terms) = (is_padded == [false; 3], per_group * volume(&weight.dims()));
        let is_flat = [kernel[0], input[0], stride[0], dilation[0]] == [1; 4] && !is_padded[0];
        let is_depthwise = per_group == 1 && groups == inputs && outputs == inputs;
        let is_narrow = groups == 1 && inputs <= 4 && outputs <= 16;
        let is_short_line = groups == 1
            && is_unpadded
            && dilation == [1; 3]
            && [kernel[0], kernel[1], input[0], input[1]] == [1; 4];

        let product = |n, k, right_is_row_major| Product {
            m: outputs / groups,
            n,
            k,
            left_is_row_major: true,
            right_is_row_major,
        };
        let is_pointwise = kernel == [1; 3] && stride == [1; 3] && is_unpadded;
        if !is_pointwise && is_flat && (is_depthwise || is_narrow) {
            return x.like(dims);
        }
        if is_pointwise || (is_short_line && inputs >= 32 && kernel[2] <= 8 && positions <= 800) {
            let output = x.like(dims);
            self.pack(&output, product(positions, per_group, true), batch);
            return output;
        }
        // The weights and the input are rearranged once, and each thread unfolds a tile.
        let (_rearranged, output) =
            ([weight.like(&weight.dims()), x.like(&x.dims())], x.like(dims));
        let (tile, tasks) = (positions.min(TILE), batch * positions.div_ceil(TILE));
        let whole_tiles = (batch * (positions / TILE).max(1)).min(self.0.threads);
        let unfolded = whole_tiles * tile
            + if whole_tiles < tasks.min(self.0.threads) { positions % TILE } else { 0 };
        let _tiles = x.scratch(unfolded * (terms + outputs / groups));
        self.pack(&output, product(tile, terms, false), tasks);
        output
    }

    fn conv_transposed(
        &self,
        x: &Tensor,
        weight: &Tensor,
        options: Options,
        dims: &[usize],
    ) -> Tensor {
        let (x, weight) = (x.contiguous(), weight.contiguous());
        let (output, rows) = (x.like(dims), weight.len() / weight.dims()[0]);
        let tile = (COLUMNS_BYTES / x.element_size as usize / rows).clamp(1, volume(&x.dims()));
        let tasks = if output.len() >= PARALLEL_ELEMENTS { dims[0] * options.groups } else { 1 };
        let _columns = x.scratch(tasks.min(self.0.threads) * rows * tile);
        let k = x.dims()[1] / options.groups;
        self.pack(
            &output,
            Product { m: rows, n: tile, k, left_is_row_major: false, right_is_row_major: true },
            tasks,
        );
        output
    }

    /// A convolution of the input with the output's gradient, with batch and channels swapped.
    fn weight_gradient(
        &self,
        x: &Tensor,
        gradient: &Tensor,
        options: Options,
        dims: &[usize],
    ) -> Tensor {
        let Options { stride, dilation, is_padded, groups } = options;
        let whole = (groups > 1).then(|| zeroed(x.like(dims)));
        let of_group = |tensor: &Tensor| {
            tensor.swapped().view(|layout| layout.narrow(0, 0, layout.shape()[0] / groups))
        };
        let swapped = [&[dims[1], dims[0] / groups], &dims[2..]].concat();
        let options = Options { stride: dilation, dilation: stride, is_padded, groups: 1 };
        let part = self.conv(&of_group(x), &of_group(gradient), options, &swapped).swapped();
        whole.unwrap_or(part)
    }
}
