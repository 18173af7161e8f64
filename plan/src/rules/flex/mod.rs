//! The CPU backend. It works in place on a row-major tensor that nothing else holds.

mod attention;
mod basic;
mod conv;
mod gemm;

use super::{New, Rules, base};
use crate::memory::Tensor;
use basic::{Reduction, binary, converted, in_f32_if, overwritten, reduced, unary, zeroed};
use burn::tensor::DType;
use burn_ir::{
    ActivationOperationIr as Activation, BaseOperationIr as Base, FloatOperationIr as Float,
    IntOperationIr as Int, InterpolateModeIr, ModuleOperationIr as Module,
    NumericOperationIr as Numeric, OperationIr as Op, PadModeIr, PadOpIr, TensorIr,
};
use gemm::{Packing, Product};

pub struct Flex {
    packing: Packing,
}

impl Flex {
    pub fn new(threads: usize) -> Self {
        Self { packing: Packing::new(threads) }
    }
}

/// Indices are read as 64-bit numbers.
fn indexed(indices: &Tensor) -> [Tensor; 2] {
    let packed = indices.contiguous();
    [converted(&packed, 8), packed]
}

fn rows(tensor: Tensor) -> Tensor {
    let width = tensor.dims().pop().unwrap_or(1);
    if tensor.rank() == 2 { tensor } else { tensor.reshaped(&[tensor.len() / width, width]) }
}

impl Rules for Flex {
    fn compute(
        &self,
        op: &Op,
        mut inputs: Vec<Tensor>,
        out: &TensorIr,
        new: New,
    ) -> Option<Vec<Tensor>> {
        let dims = &out.shape[..];
        let output = match (op, base(op)) {
            (Op::Init(_), _) => new(out),
            (Op::Module(Module::Attention(op)), _) => attention::attend(op, inputs, &self.packing),
            (Op::Module(module), _) => return self.module(module, inputs, op, new),
            (_, Some(base)) => rearranged(base, inputs, out, new)?,
            (Op::NumericFloat(_, numeric) | Op::NumericInt(_, numeric), _) => {
                arithmetic(numeric, inputs, out, new)?
            }
            (Op::Float(_, Float::Matmul(_)), _) => {
                self.matmul(&inputs[0], &inputs[1], dims, out.dtype)
            }
            (Op::Float(_, Float::Random(_)), _) => new(out),
            (Op::Bool(burn_ir::BoolOperationIr::Not(_)), _) => unary(inputs.remove(0)),
            (Op::Bool(_), _) => new(out),
            (Op::Float(_, Float::IntoInt(_)) | Op::Int(Int::IntoFloat(_)), _) => {
                converted(&inputs[0], self.element_size(out.dtype))
            }
            (Op::Float(_, Float::Powf(_) | Float::PowfScalar(_)), _) => binary(inputs, dims),
            (Op::Float(_, float), _) if super::is_function_of_one(float) => unary(inputs.remove(0)),
            (Op::Activation(Activation::Softmax(softmax)), _) => {
                let swap =
                    |x: Tensor| x.view(|layout| layout.transpose(softmax.axis, dims.len() - 1));
                let packed = swap(inputs.remove(0)).contiguous();
                swap(packed.like(&packed.dims()))
            }
            (Op::Activation(Activation::LogSoftmax(softmax)), _) => {
                let highest = reduced(inputs[0].clone(), softmax.axis, Reduction::Extreme);
                let shifted = binary(vec![inputs.remove(0), highest], dims);
                let sum = reduced(unary(shifted.clone()), softmax.axis, Reduction::Sum);
                binary(vec![shifted, sum], dims)
            }
            (Op::Activation(Activation::Softmin(_)), _) => return None,
            (Op::Activation(_), _) if inputs.len() == 1 => unary(inputs.remove(0)),
            (Op::Activation(_), _) => binary(inputs, dims),
            _ => return None,
        };
        Some([output].into_iter().chain(op.outputs().skip(1).map(new)).collect())
    }
}

fn rearranged(op: &Base, mut inputs: Vec<Tensor>, out: &TensorIr, new: New) -> Option<Tensor> {
    let dims = &out.shape[..];
    Some(match op {
        Base::Ones(_) | Base::Equal(_) | Base::EqualElem(_) => new(out),
        Base::Zeros(_) | Base::Empty(_) => zeroed(new(out)),
        Base::Cast(cast) if cast.input.dtype == out.dtype => inputs.remove(0),
        Base::Cast(_) => converted(&inputs[0], super::element_size(out.dtype)),
        Base::Cat(_) if inputs.len() == 1 => inputs.remove(0),
        Base::Cat(cat) => {
            let joined = new(out);
            if cat.dim > 0 || inputs.iter().any(|part| !part.layout.is_contiguous()) {
                drop(Vec::from_iter(inputs.into_iter().map(|part| part.contiguous())));
            }
            joined
        }
        Base::Flip(flip) => inputs.remove(0).view(|layout| layout.flip(&flip.axes)),
        Base::RepeatDim(_) => inputs[0].contiguous().like(dims),
        Base::Gather(_) | Base::Select(_) => {
            let _read = (inputs[0].contiguous(), indexed(&inputs[1]));
            new(out)
        }
        Base::Scatter(_) | Base::SelectAssign(_) => {
            let _read = (indexed(&inputs[1]), inputs[2].contiguous());
            overwritten(&[&inputs[0]], dims)
        }
        Base::SliceAssign(_) => {
            let is_one_value = inputs[1].layout.strides().iter().all(|stride| *stride == 0);
            let _values = (!is_one_value).then(|| inputs[1].contiguous());
            overwritten(&[&inputs[0]], dims)
        }
        Base::MaskFill(_) => overwritten(&[&inputs[0]], dims),
        Base::MaskWhere(_) => overwritten(&[&inputs[0], &inputs[2]], dims),
        _ => return None,
    })
}

fn arithmetic(op: &Numeric, mut inputs: Vec<Tensor>, out: &TensorIr, new: New) -> Option<Tensor> {
    use Numeric::*;
    Some(match op {
        Add(_) | AddScalar(_) | Sub(_) | SubScalar(_) | Mul(_) | MulScalar(_) | Div(_)
        | DivScalar(_) | Rem(_) | RemScalar(_) | Powi(_) | PowiScalar(_) => {
            binary(inputs, &out.shape)
        }
        Neg(_) | Abs(_) | Sign(_) | Clamp(_) | ClampMin(_) | ClampMax(_) => unary(inputs.remove(0)),
        Lower(_) | LowerElem(_) | LowerEqual(_) | LowerEqualElem(_) | Greater(_)
        | GreaterElem(_) | GreaterEqual(_) | GreaterEqualElem(_) | Full(_) | IntRandom(_)
        | Sum(_) | Max(_) | Min(_) => new(out),
        Mean(_) => {
            let packed = (inputs[0].element_size == 2).then(|| inputs[0].contiguous());
            let _wide = packed.as_ref().map(|packed| converted(packed, 4));
            new(out)
        }
        SumDim(op) => reduced(inputs.remove(0), op.axis, Reduction::Sum),
        MeanDim(op) => reduced(inputs.remove(0), op.axis, Reduction::Mean),
        MaxDim(op) | MinDim(op) => reduced(inputs.remove(0), op.axis, Reduction::Extreme),
        MaxDimWithIndices(op) | MinDimWithIndices(op) => {
            reduced(inputs.remove(0), op.dim, Reduction::ExtremeWithIndices)
        }
        CumSum(op) => {
            let (read, sums) = (inputs.remove(0).contiguous(), new(out));
            let _running = Tensor::new(read.memory(), &out.shape[op.axis + 1..], 4);
            sums
        }
        Pad(PadOpIr { mode: PadModeIr::Constant(_), .. }) => {
            let padded = new(out);
            drop(inputs[0].contiguous());
            padded
        }
        // The other modes pad one axis after the other.
        Pad(op) => {
            let axes = (0..op.padding.len()).filter(|axis| op.padding[*axis] != (0, 0));
            axes.fold(inputs.remove(0), |x, axis| {
                let mut dims = x.dims();
                dims[axis] = out.shape[axis];
                let padded = zeroed(x.like(&dims));
                drop(x.contiguous());
                padded
            })
        }
        SumDims(op) => {
            op.axes.iter().fold(inputs.remove(0), |x, axis| reduced(x, *axis, Reduction::Sum))
        }
        _ => return None,
    })
}

impl Flex {
    fn module(
        &self,
        module: &Module,
        inputs: Vec<Tensor>,
        op: &Op,
        new: New,
    ) -> Option<Vec<Tensor>> {
        let out = op.outputs().next()?;
        let (dims, is_bf16) = (&out.shape[..], out.dtype == DType::BF16);
        if let Some((pass, options)) = super::conv::classify(module) {
            return Some(vec![self.convolve(pass, options, &inputs, dims, is_bf16)]);
        }
        // Pools take their inputs as volumes, which copies those that are not row-major.
        let as_volume = |tensor: &Tensor| tensor.reshaped(&tensor.dims());
        let resized = |inputs: &[&Tensor], table: u64| {
            in_f32_if(is_bf16, inputs, |given| {
                let read = given[given.len() - 1].contiguous();
                let _table = read.memory().allocate(table);
                read.like(dims)
            })
        };
        let nearest_table = |mode: &InterpolateModeIr, size: [usize; 2]| {
            if *mode == InterpolateModeIr::Nearest { 8 * (size[0] + size[1]) as u64 } else { 0 }
        };
        let mut inputs = inputs.into_iter();
        let x = inputs.next()?;
        Some(vec![match module {
            Module::Linear(_) => self.linear(x, inputs.next()?, dims, out.dtype),
            Module::LinearXBackward(_) => self.linear(inputs.next()?, x.swapped(), dims, out.dtype),
            Module::LinearWeightBackward(_) => {
                self.matmul(&rows(x).swapped(), &rows(inputs.next()?), dims, out.dtype)
            }
            Module::LinearBiasBackward(_) => reduced(rows(x), 0, Reduction::Sum).reshaped(dims),
            Module::BatchNorm(_) => {
                let _deviation = x.like(&dims[1..2]);
                binary(vec![x], dims)
            }
            Module::LayerNorm(_) => {
                let packed: Vec<Tensor> = [x.contiguous()].into_iter().chain(inputs).collect();
                in_f32_if(x.element_size == 2, &Vec::from_iter(&packed), |given| {
                    given[0].like(dims)
                })
            }
            Module::Embedding(_) => {
                let _read = (x.contiguous(), indexed(&inputs.next()?));
                new(out)
            }
            Module::EmbeddingBackward(_) => {
                let gradient = as_volume(&inputs.next()?);
                let table = zeroed(new(out));
                drop((gradient.contiguous(), indexed(&inputs.next()?)));
                table
            }
            Module::MaxPool2d(_) | Module::MaxPool2dWithIndices(_) => {
                // The indices start as 64-bit numbers, even when nobody asks for them.
                let mut wide = None;
                let output = in_f32_if(is_bf16, &[&as_volume(&x)], |given| {
                    let read = given[0].contiguous();
                    wide = Some(Tensor::new(read.memory(), dims, 8));
                    read.like(dims)
                });
                drop(x);
                return Some([output].into_iter().chain(op.outputs().skip(1).map(new)).collect());
            }
            Module::MaxPool2dWithIndicesBackward(_)
            | Module::AvgPool2dBackward(_)
            | Module::AdaptiveAvgPool2dBackward(_) => {
                // A max-pool's indices come between the two.
                let gradient = inputs.next_back()?;
                in_f32_if(is_bf16, &[&x, &gradient], |given| {
                    let volumes = Vec::from_iter(given.iter().map(as_volume));
                    volumes[1].contiguous().like(dims)
                })
            }
            Module::AvgPool2d(_) | Module::AdaptiveAvgPool2d(_) => resized(&[&as_volume(&x)], 0),
            Module::Interpolate(op) => {
                resized(&[&x], nearest_table(&op.options.mode, op.output_size))
            }
            Module::InterpolateBackward(op) => {
                resized(&[&x, &inputs.next()?], nearest_table(&op.options.mode, op.output_size))
            }
            // Burn runs these as their 2D forms, on a plane of one column.
            Module::MaxPool1d(_) | Module::MaxPool1dWithIndices(_) => {
                let (read, output) = (x.contiguous(), new(out));
                let _wide = Tensor::new(read.memory(), dims, 8);
                drop((read, x));
                return Some([output].into_iter().chain(op.outputs().skip(1).map(new)).collect());
            }
            Module::MaxPool1dWithIndicesBackward(_)
            | Module::AvgPool1d(_)
            | Module::AvgPool1dBackward(_)
            | Module::AdaptiveAvgPool1d(_)
            | Module::AdaptiveAvgPool1dBackward(_) => {
                let _planes =
                    Vec::from_iter([x].into_iter().chain(inputs).map(|input| as_volume(&input)));
                new(out)
            }
            _ => return None,
        }])
    }

    /// A batch of small matrices is merged into one.
    fn linear(&self, x: Tensor, weight: Tensor, dims: &[usize], dtype: DType) -> Tensor {
        if !super::merges_batches(&x.dims(), &weight.dims()) {
            let matrix = if x.rank() > 2 {
                weight.reshaped(&[vec![1; x.rank() - 2], weight.dims()].concat())
            } else {
                weight
            };
            return self.matmul(&x, &matrix, dims, dtype);
        }
        let x = rows(x);
        self.matmul(&x, &weight, &[x.dims()[0], dims[dims.len() - 1]], dtype).reshaped(dims)
    }

    fn matmul(&self, left: &Tensor, right: &Tensor, dims: &[usize], dtype: DType) -> Tensor {
        let is_bf16 = dtype == DType::BF16;
        let [left, right] = [left, right]
            .map(|operand| if is_bf16 { operand.contiguous() } else { operand.clone() });
        in_f32_if(is_bf16, &[&left, &right], |given| self.product(&given[0], &given[1], dims))
    }

    fn product(&self, left: &Tensor, right: &Tensor, dims: &[usize]) -> Tensor {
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
        self.pack(&output, product, product.tasks(output.len() / (m * n).max(1)));
        output
    }

    fn pack(&self, like: &Tensor, product: Product, tasks: usize) {
        drop(self.packing.borrow(like.memory(), product, tasks.max(1), like.element_size as usize));
    }
}
