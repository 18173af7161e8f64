//! Each op on Burn's own layers and functions.

use crate::net::{Conv, Net, Op, Pool, Shape};
use burn::module::{Initializer, Param, RunningState};
use burn::nn::{
    BatchNorm, BatchNormConfig, DropoutConfig, Embedding, EmbeddingConfig, LayerNorm,
    LayerNormConfig, Linear, LinearConfig,
};
use burn::prelude::*;
use burn::tensor::activation::{gelu, relu, sigmoid, silu};
use burn::tensor::module as functional;
use burn::tensor::ops::{
    AvgPoolOptions, ConvOptions, ConvTransposeOptions, InterpolateMode, InterpolateOptions,
    MaxPoolOptions, PadMode,
};

/// A float tensor whose rank is known only at run time. Use it through [`ranked`].
pub type Any = Tensor<1>;

pub fn cast<const D: usize, const E: usize>(tensor: Tensor<D>) -> Tensor<E> {
    Tensor::from_dispatch(tensor.into_dispatch())
}

/// Evaluates `$body` with the constant `$D` set to a rank.
macro_rules! ranked {
    ($rank:expr, $D:ident => $body:expr) => { $crate::stock::ranked!($rank, $D in [1 2 3 4 5] => $body) };
    ($rank:expr, $D:ident in [$($d:literal)*] => $body:expr) => {
        match $rank {
            $($d => { const $D: usize = $d; $crate::stock::cast::<_, 1>($body) })*
            rank => unreachable!("the shapes were checked, so the rank is not {rank}"),
        }
    };
}
pub(crate) use ranked;

pub fn array<T: Copy, const N: usize>(values: &[T]) -> [T; N] {
    std::array::from_fn(|at| values[at])
}

/// A convolution's weights, initialised as Burn's and PyTorch's layers do.
#[derive(Module, Debug)]
pub struct Filter<const D: usize> {
    pub weight: Param<Tensor<D>>,
    pub bias: Option<Param<Tensor<1>>>,
}

impl<const D: usize> Filter<D> {
    fn new(conv: &Conv, shape: &[usize], device: &Device) -> Self {
        let (init, fan_in) = (
            Initializer::KaimingUniform { gain: 3f64.sqrt().recip(), fan_out_only: false },
            shape[1..].iter().product(),
        );
        let bias = conv.bias.then(|| init.init_with([conv.out], Some(fan_in), None, device));
        Self { weight: init.init_with(array::<_, D>(shape), Some(fan_in), None, device), bias }
    }

    fn values(&self) -> (Any, Option<Tensor<1>>) {
        (cast(self.weight.val()), self.bias.as_ref().map(Param::val))
    }
}

#[derive(Module, Debug)]

pub enum Weights {
    Conv1d(Filter<3>),
    Conv2d(Filter<4>),
    Conv3d(Filter<5>),
    Linear(Linear),
    BatchNorm(BatchNorm),
    LayerNorm(LayerNorm),
    Embedding(Embedding),
}

#[derive(Module, Debug)]
pub struct Network {
    pub layers: Vec<Weights>,
}

impl Network {
    pub fn new(net: &Net, device: &Device) -> Self {
        let weights = |node: &crate::net::Node| {
            let shape = crate::shapes::weight(&node.op, &net.shapes[0][node.inputs[0]])
                .expect("the shapes were checked");
            match (&node.op, shape.len()) {
                (Op::Conv(conv), 3) => Weights::Conv1d(Filter::new(conv, &shape, device)),
                (Op::Conv(conv), 4) => Weights::Conv2d(Filter::new(conv, &shape, device)),
                (Op::Conv(conv), _) => Weights::Conv3d(Filter::new(conv, &shape, device)),
                (&Op::Linear { out, bias }, _) => {
                    Weights::Linear(LinearConfig::new(shape[0], out).with_bias(bias).init(device))
                }
                (&Op::Embedding { count, out }, _) => {
                    Weights::Embedding(EmbeddingConfig::new(count, out).init(device))
                }
                (Op::LayerNorm { .. }, _) => {
                    Weights::LayerNorm(LayerNormConfig::new(shape[0]).init(device))
                }
                (op, _) => {
                    let mut norm = BatchNormConfig::new(shape[0]).init(device);
                    norm.training = norm.training.with_value(*op != Op::BatchNorm { frozen: true });
                    Weights::BatchNorm(norm)
                }
            }
        };
        Self { layers: net.owners().map(weights).collect() }
    }
}

impl Weights {
    pub fn filter(&self) -> Option<(Any, Option<Tensor<1>>)> {
        match self {
            Self::Conv1d(filter) => Some(filter.values()),
            Self::Conv2d(filter) => Some(filter.values()),
            Self::Conv3d(filter) => Some(filter.values()),
            _ => None,
        }
    }
}

impl Conv {
    pub fn options<const N: usize>(&self) -> ConvOptions<N> {
        ConvOptions::new_with_padding(
            array(&self.stride),
            array(&self.padding),
            array(&self.dilation),
            self.groups,
        )
    }

    pub fn transposed_options<const N: usize>(
        &self,
        output_padding: &[usize],
    ) -> ConvTransposeOptions<N> {
        let padding = array::<_, N>(&self.padding).map(|(before, _)| before);
        ConvTransposeOptions::new(
            array(&self.stride),
            padding,
            array(output_padding),
            array(&self.dilation),
            self.groups,
        )
    }
}

/// What a node is given.
pub struct Call<'a> {
    pub op: &'a Op,
    pub weights: Option<&'a Weights>,
    pub input: &'a Shape,
    pub output: &'a Shape,
    pub tokens: Option<&'a Tensor<2, Int>>,
}

pub fn apply(call: &Call, mut inputs: Vec<Any>) -> Any {
    let (rank, shape) = (call.input.len(), call.input);
    let reshaped = |x: Any, rank: usize| ranked!(rank, D => ranked!(call.output.len(), E => cast::<1, D>(x).reshape(array::<_, E>(call.output))));
    match (call.op, call.weights, call.tokens) {
        (Op::Add, ..) => {
            return ranked!(rank, D => inputs.into_iter().map(cast::<1, D>).reduce(Tensor::add).expect("two or more"));
        }
        (Op::Concat { axis }, ..) => {
            return ranked!(rank, D => Tensor::<D>::cat(inputs.into_iter().map(cast).collect(), *axis));
        }
        (_, Some(Weights::Embedding(table)), Some(tokens)) => {
            return reshaped(cast(table.forward(tokens.clone())), 3);
        }
        _ => {}
    }
    let x = inputs.remove(0);
    match (call.op, call.weights) {
        (Op::Conv(conv), Some(weights)) => convolve(conv, weights, x),
        (_, Some(Weights::Linear(linear))) => ranked!(rank, D => linear.forward::<D>(cast(x))),
        (_, Some(Weights::BatchNorm(norm))) if burn_lean::capture::is_capture(&x.device()) => {
            // A capture device cannot take updated statistics back, and a shared norm runs again.
            let [running_mean, running_var] = [&norm.running_mean, &norm.running_var]
                .map(|state| RunningState::new(state.value()));
            let norm = BatchNorm { running_mean, running_var, ..norm.clone() };
            ranked!(rank, D in [2 3 4 5] => norm.forward::<D>(cast(x)))
        }
        (_, Some(Weights::BatchNorm(norm))) => {
            ranked!(rank, D in [2 3 4 5] => norm.forward::<D>(cast(x)))
        }
        (Op::LayerNorm { .. }, Some(Weights::LayerNorm(norm))) => {
            let rows =
                ranked!(rank, D => cast::<1, D>(x).reshape([-1, norm.gamma.dims()[0] as i64]));
            reshaped(cast(norm.forward::<2>(cast(rows))), 2)
        }
        (Op::MaxPool(pool) | Op::AvgPool(pool), _) => {
            pooled(pool, matches!(call.op, Op::MaxPool(_)), call, x)
        }
        (Op::GlobalAvgPool, _) => {
            reshaped(ranked!(rank, D => cast::<1, D>(x).mean_dims(&Vec::from_iter(2..rank))), rank)
        }
        (Op::Upsample { is_linear, .. }, _) => by_planes(call, x, |x, _, size| {
            let mode =
                if *is_linear { InterpolateMode::Bilinear } else { InterpolateMode::Nearest };
            functional::interpolate(
                x,
                InterpolateOptions::new(mode).with_align_corners(false).with_output_size(size),
            )
        }),
        (Op::Relu, _) => ranked!(rank, D => relu::<D>(cast(x))),
        (Op::Sigmoid, _) => ranked!(rank, D => sigmoid::<D>(cast(x))),
        (Op::Silu, _) => ranked!(rank, D => silu::<D>(cast(x))),
        (Op::Gelu, _) => ranked!(rank, D => gelu::<D>(cast(x))),
        (Op::Dropout { p }, _) => {
            ranked!(rank, D => DropoutConfig::new(*p).init().forward::<D>(cast(x)))
        }
        (Op::Permute { axes }, _) => {
            ranked!(rank, D => cast::<1, D>(x).permute(array::<_, D>(axes)))
        }
        (Op::Crop { .. }, _) => {
            let centre = |axis: usize| {
                (shape[axis] - call.output[axis]) / 2..(shape[axis] + call.output[axis]) / 2
            };
            ranked!(rank, D => cast::<1, D>(x).slice(std::array::from_fn::<_, D, _>(centre)))
        }
        _ => reshaped(x, rank),
    }
}

fn convolve(conv: &Conv, weights: &Weights, mut x: Any) -> Any {
    let (weight, bias) = weights.filter().expect("a convolution has a filter");
    let (axes, mut conv) = (conv.kernel.len(), conv.clone());
    if conv.padding.iter().any(|(before, after)| before != after) {
        let padding =
            [vec![(0, 0); 2], std::mem::replace(&mut conv.padding, vec![(0, 0); axes])].concat();
        x = ranked!(axes + 2, D => cast::<1, D>(x).pad(array::<_, D>(&padding), PadMode::Constant(0.0)));
    }
    match (axes, &conv.output_padding) {
        (1, None) => cast(functional::conv1d(cast(x), cast(weight), bias, conv.options::<1>())),
        (2, None) => cast(functional::conv2d(cast(x), cast(weight), bias, conv.options::<2>())),
        (_, None) => cast(functional::conv3d(cast(x), cast(weight), bias, conv.options::<3>())),
        (1, Some(extra)) => cast(functional::conv_transpose1d(
            cast(x),
            cast(weight),
            bias,
            conv.transposed_options(extra),
        )),
        (2, Some(extra)) => cast(functional::conv_transpose2d(
            cast(x),
            cast(weight),
            bias,
            conv.transposed_options(extra),
        )),
        (_, Some(extra)) => cast(functional::conv_transpose3d(
            cast(x),
            cast(weight),
            bias,
            conv.transposed_options(extra),
        )),
    }
}

fn pooled(pool: &Pool, is_max: bool, call: &Call, x: Any) -> Any {
    by_planes(call, x, |x, axes, _| {
        let along =
            |values: &[usize], flat: usize| axes.map(|axis| axis.map_or(flat, |axis| values[axis]));
        let (kernel, stride, padding) =
            (along(&pool.kernel, 1), along(&pool.stride, 1), along(&pool.padding, 0));
        match is_max {
            _ if [kernel, stride] == [[1, 1]; 2] => x,
            true => functional::max_pool2d(
                x,
                MaxPoolOptions::new(kernel).with_stride(stride).with_padding(padding),
            ),
            false => functional::avg_pool2d(
                x,
                AvgPoolOptions::new(kernel)
                    .with_stride(stride)
                    .with_padding(padding)
                    .with_count_include_pad(true),
            ),
        }
    })
}

/// Runs a separable op in one to three dimensions through Burn's 2D form: within the planes, then
/// across them. `op` is given the spatial axes that its two stand for, and its output's size.
fn by_planes(
    call: &Call,
    x: Any,
    op: impl Fn(Tensor<4>, [Option<usize>; 2], [usize; 2]) -> Tensor<4>,
) -> Any {
    match (&call.input[..], &call.output[2..]) {
        (&[batch, channels, len], &[out]) => cast(
            op(cast::<1, 3>(x).reshape([batch, channels, 1, len]), [None, Some(0)], [1, out])
                .reshape([batch, channels, out]),
        ),
        (&[batch, channels, depth, height, width], &[d, h, w]) => {
            let planes = op(
                cast::<1, 5>(x).reshape([batch, channels * depth, height, width]),
                [Some(1), Some(2)],
                [h, w],
            );
            cast(
                op(planes.reshape([batch, channels, depth, h * w]), [Some(0), None], [d, h * w])
                    .reshape([batch, channels, d, h, w]),
            )
        }
        (_, size) => cast(op(cast(x), [Some(0), Some(1)], array(size))),
    }
}
