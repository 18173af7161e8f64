//! A capture records some ops whole that a GPU composes from simpler ones. This spells them out,
//! with each tensor shared and consumed where Burn's own definition does so. Which arithmetic a
//! step does makes no difference to its memory, so one op stands for each kind.

use crate::rules::merges_batches;
use burn::tensor::{BoolStore, DType, Shape};
use burn_ir::{
    ActivationOperationIr as Activation, BaseOperationIr as Base, BinaryOpIr,
    FloatOperationIr as Float, IrVisitorMut, MaskFillOpIr, MatmulOpIr, ModuleOperationIr as Module,
    NumericOperationIr as Numeric, OperationIr as Op, ReduceDimOpIr, ScalarIr, ScalarOpIr,
    SelectOpIr, ShapeOpIr, SwapDimsOpIr, TensorId, TensorIr, TensorStatus, UnaryOpIr,
};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

const ZERO: ScalarIr = ScalarIr::Float(0.0);

pub fn lower(op: &Op, next_id: &mut u64) -> Option<Vec<Op>> {
    let writer = Writer { ops: RefCell::default(), next_id: (*next_id).into() };
    let inputs = op.inputs().map(|input| Value { ir: Rc::new(input.clone()), writer: &writer });
    let from = compose(op, &mut inputs.collect::<Vec<_>>().into_iter())?.ir.id;
    let mut ops = writer.ops.take();
    ops.last_mut()?.visit_mut(&mut Rename { from, to: op.outputs().next()?.id });
    *next_id = writer.next_id.get();
    Some(ops)
}

fn compose<'w>(op: &Op, inputs: &mut dyn Iterator<Item = Value<'w>>) -> Option<Value<'w>> {
    let x = inputs.next()?;
    Some(match op {
        Op::Activation(activation) => activate(activation, x, inputs.next())?,
        Op::NumericFloat(_, Numeric::ClampMin(_) | Numeric::ClampMax(_)) => {
            x.clone().mask().fill(x)
        }
        Op::Module(Module::Linear(_)) => x.linear(inputs.next()?, inputs.next()),
        Op::Module(Module::LinearXBackward(_)) => inputs.next()?.linear(x.transposed(), None),
        Op::Module(Module::LinearWeightBackward(_)) => {
            x.rows().transposed().times(inputs.next()?.rows())
        }
        Op::Module(Module::LinearBiasBackward(bias)) => x.rows().reduce(0).reshape(&bias.out.shape),
        Op::Module(Module::BatchNorm(_)) => {
            let [gamma, beta, mean, variance] =
                [inputs.next()?, inputs.next()?, inputs.next()?, inputs.next()?]
                    .map(|of| of.along(1, x.rank()));
            let deviation = variance.maps(2);
            x.with(mean).with(deviation).with(gamma).with(beta)
        }
        Op::Module(Module::LayerNorm(_)) => {
            let (rank, last) = (x.rank(), x.rank() - 1);
            let mean = x.clone().reduce(last);
            let centred = x.with(mean);
            let deviation = centred.clone().with(centred.clone()).reduce(last).maps(2);
            inputs.fold(centred.with(deviation), |x, weight| x.with(weight.along(last, rank)))
        }
        Op::Module(Module::Embedding(embedding)) => {
            let ids = inputs.next()?;
            let count = ids.ir.shape.num_elements();
            x.select(ids.reshape(&[count])).reshape(&embedding.out.shape)
        }
        _ => return None,
    })
}

fn activate<'w>(
    activation: &Activation,
    x: Value<'w>,
    second: Option<Value<'w>>,
) -> Option<Value<'w>> {
    let shifted = |x: Value<'w>, axis| {
        let highest = x.clone().reduce(axis);
        x.with(highest)
    };
    Some(match activation {
        Activation::Relu(_) => x.clone().mask().fill(x),
        Activation::ReluBackward(_) => x.mask().fill(second?),
        Activation::Gelu(_) => {
            let gate = x.clone().maps(3);
            x.with(gate).maps(1)
        }
        Activation::GeluBackward(_) => {
            let cube = x.clone().maps(1);
            let [first, second_term, third, fourth] =
                [cube.clone(), x.clone(), cube, x].map(|x| x.maps(1));
            let (inner, outer) = (first.with(second_term), third.with(fourth));
            let tanh = inner.maps(1);
            let slope = tanh.clone().with(tanh.clone()).maps(2);
            tanh.maps(1).with(outer.with(slope).maps(1)).with(second?)
        }
        Activation::Sigmoid(_) | Activation::HardSigmoid(_) => {
            let dtype = x.ir.dtype;
            x.cast(DType::F32).maps(6).cast(dtype)
        }
        Activation::SigmoidBackward(_) => x.clone().with(x.maps(2)).with(second?),
        Activation::LeakyRelu(_) | Activation::PRelu(_) => {
            let (mask, scaled) = (x.clone().mask(), x.clone().maps(1));
            mask.fill(x).with(scaled)
        }
        Activation::LogSigmoid(_) => {
            let negated = x.maps(1);
            let highest = negated.clone().mask().fill(negated.clone());
            let lowest = highest.clone().maps(1);
            let sum = lowest.clone().maps(1).with(negated.with(highest.clone()).maps(1));
            lowest.with(sum.maps(1))
        }
        Activation::LogSigmoidBackward(_) => {
            let negated = x.maps(1);
            let mask = negated.clone().mask();
            let highest = mask.clone().fill(negated.clone());
            let sum = highest.clone().maps(2).with(negated.with(highest).maps(1));
            let ones = sum.ones_like();
            let (step, sign) = (mask.clone().fill(ones.clone()), mask.fill(ones.clone()));
            second?.with(step.with(sign.with(ones.with(sum.maps(1)))))
        }
        Activation::Softmax(softmax) | Activation::Softmin(softmax) => {
            let powers = shifted(x, softmax.axis).maps(1);
            let sum = powers.clone().reduce(softmax.axis);
            powers.with(sum)
        }
        Activation::LogSoftmax(softmax) => {
            let shifted = shifted(x, softmax.axis);
            let log_sum = shifted.clone().maps(1).reduce(softmax.axis).maps(1);
            shifted.with(log_sum)
        }
    })
}

struct Writer {
    ops: RefCell<Vec<Op>>,
    next_id: Cell<u64>,
}

struct Rename {
    from: TensorId,
    to: TensorId,
}

impl IrVisitorMut for Rename {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        if tensor.id == self.from {
            tensor.id = self.to;
        }
    }
}

#[derive(Clone)]
struct Value<'w> {
    ir: Rc<TensorIr>,
    writer: &'w Writer,
}

impl<'w> Value<'w> {
    fn rank(&self) -> usize {
        self.ir.shape.len()
    }

    /// The op that takes the last copy consumes the tensor, unless the caller has one too.
    fn into_ir(self) -> TensorIr {
        let is_last = Rc::strong_count(&self.ir) == 1 && self.ir.status != TensorStatus::ReadOnly;
        let status = if is_last { TensorStatus::ReadWrite } else { TensorStatus::ReadOnly };
        TensorIr { status, ..(*self.ir).clone() }
    }

    /// Writes the op that `op` makes of this value and a new output.
    fn then(self, dims: &[usize], dtype: DType, op: impl FnOnce(TensorIr, TensorIr) -> Op) -> Self {
        let (writer, id) =
            (self.writer, self.writer.next_id.replace(self.writer.next_id.get() + 1));
        let out = TensorIr::uninit(TensorId::new(id), Shape::from(dims.to_vec()), dtype);
        writer.ops.borrow_mut().push(op(self.into_ir(), out.clone()));
        Self { ir: Rc::new(out), writer }
    }

    fn like(&self) -> (Vec<usize>, DType) {
        (self.ir.shape.to_vec(), self.ir.dtype)
    }

    /// So many functions of each element alone, one after the other.
    fn maps(self, count: usize) -> Self {
        let (dims, dtype) = self.like();
        let op = |input, out| Op::Float(dtype, Float::Exp(UnaryOpIr { input, out }));
        (0..count).fold(self, |value, _| value.then(&dims, dtype, op))
    }

    /// A function of two elements.
    fn with(self, other: Self) -> Self {
        let (own, dtype) = self.like();
        let dims: Vec<usize> =
            own.iter().zip(other.ir.shape.iter()).map(|(a, b)| *a.max(b)).collect();
        self.then(&dims, dtype, |lhs, out| {
            Op::NumericFloat(dtype, Numeric::Add(BinaryOpIr { lhs, rhs: other.into_ir(), out }))
        })
    }

    fn cast(self, to: DType) -> Self {
        let (dims, dtype) = self.like();
        if dtype == to {
            return self;
        }
        self.then(&dims, to, |input, out| {
            Op::BaseFloat(Base::Cast(burn_ir::CastOpIr { input, out }))
        })
    }

    fn mask(self) -> Self {
        let (dims, dtype) = self.like();
        self.then(&dims, DType::Bool(BoolStore::Native), |lhs, out| {
            Op::NumericFloat(dtype, Numeric::LowerElem(ScalarOpIr { lhs, rhs: ZERO, out }))
        })
    }

    /// Fills `tensor` where this mask is set.
    fn fill(self, tensor: Self) -> Self {
        let (dims, dtype) = tensor.like();
        tensor.then(&dims, dtype, |tensor, out| {
            Op::BaseFloat(Base::MaskFill(MaskFillOpIr {
                tensor,
                mask: self.into_ir(),
                value: ZERO,
                out,
            }))
        })
    }

    fn ones_like(&self) -> Self {
        let (dims, dtype) = self.like();
        self.clone()
            .then(&dims, dtype, |_, out| Op::BaseFloat(Base::Ones(burn_ir::CreationOpIr { out })))
    }

    fn reduce(self, axis: usize) -> Self {
        let (mut dims, dtype) = self.like();
        dims[axis] = 1;
        self.then(&dims, dtype, |input, out| {
            Op::NumericFloat(
                dtype,
                Numeric::SumDim(ReduceDimOpIr { input, out, axis, accumulator_len: 1 }),
            )
        })
    }

    fn reshape(self, dims: &[usize]) -> Self {
        let (own, dtype) = self.like();
        if own == dims {
            return self;
        }
        self.then(dims, dtype, |input, out| Op::BaseFloat(Base::Reshape(ShapeOpIr { input, out })))
    }

    /// A vector, laid along one of `rank` axes.
    fn along(self, axis: usize, rank: usize) -> Self {
        let mut dims = vec![1; rank];
        dims[axis] = self.ir.shape.num_elements();
        self.reshape(&dims)
    }

    fn rows(self) -> Self {
        let (count, width) = (self.ir.shape.num_elements(), self.ir.shape[self.rank() - 1]);
        self.reshape(&[count / width, width])
    }

    fn transposed(self) -> Self {
        let (dims, dtype) = self.like();
        self.then(&[dims[1], dims[0]], dtype, |input, out| {
            Op::BaseFloat(Base::SwapDims(SwapDimsOpIr { input, out, dim1: 0, dim2: 1 }))
        })
    }

    fn times(self, other: Self) -> Self {
        let ((mut dims, dtype), last) = (self.like(), self.rank() - 1);
        dims[last] = other.ir.shape[last];
        self.then(&dims, dtype, |lhs, out| {
            Op::Float(dtype, Float::Matmul(MatmulOpIr { lhs, rhs: other.into_ir(), out }))
        })
    }

    fn select(self, rows: Self) -> Self {
        let (dims, dtype) = self.like();
        self.then(&[rows.ir.shape[0], dims[1]], dtype, |tensor, out| {
            Op::BaseFloat(Base::Select(SelectOpIr { tensor, dim: 0, indices: rows.into_ir(), out }))
        })
    }

    fn linear(self, weight: Self, bias: Option<Self>) -> Self {
        let (mut dims, last) = (self.like().0, self.rank() - 1);
        dims[last] = weight.ir.shape[1];
        let x = if merges_batches(&self.ir.shape, &weight.ir.shape) { self.rows() } else { self };
        let rank = x.rank();
        let matrix = [vec![1; rank - 2], weight.like().0].concat();
        let bias = bias.map(|bias| bias.along(rank - 1, rank));
        let product = x.times(weight.reshape(&matrix));
        bias.into_iter().fold(product, Self::with).reshape(&dims)
    }
}
