//! A linear layer and its cross entropy, a few rows at a time.

use super::{checked, cpu, gradient_and_loss, scaled, share_of_loss, waits_for_scale};
use crate::branches::join;
use crate::device::{self, CpuKernel, Implementation, Kernels, default_workspace, select};
use crate::graph::{self, Source};
use crate::linear::{Operand, Projection, column_sums, matmul, matrix, weight_gradient};
use crate::raw::{DynTensor, Raw, any_rank, reshaped};
use crate::shape::pieces;
use burn::tensor::{DType, Int, Tensor};

/// On a GPU and in half precision, the layer and the loss run as two ops, each of which has its own kernel.
const KERNELS: Kernels =
    Kernels { op: "a linear layer with its cross entropy", cpu: &[DType::F32], gpu: &[] };

/// Copies of the logits that Burn's ops make.
const COPIES: usize = 4;
/// Bytes of logits that keep a GPU busy for far longer than a round's launches take.
const GPU_BLOCK: usize = 32 << 20;

/// The operands, off the graph.
struct Head {
    x: Tensor<2>,
    weight: Operand,
    bias: Option<Tensor<1>>,
    labels: Tensor<1, Int>,
    rows_at_once: usize,
    /// Whether the input, the weight and the bias need their gradients.
    wanted: [bool; 3],
}

impl Projection {
    /// [`cross_entropy`](crate::cross_entropy) of `self.forward(x)`. The logits exist a few rows at a time, and
    /// the gradients are computed from them at once. In f16 the backward pass computes the logits again, so
    /// that a scaled loss does not underflow.
    ///
    /// # Shapes
    ///
    /// - x: `[.., inputs]`
    /// - labels: `[rows]`, where `rows` is the number of vectors in `x`
    /// - output: `[1]`
    ///
    /// # Panics
    ///
    /// In the same cases as [`Self::forward`], and if there are not as many labels as rows. On the CPU, also
    /// if a label is not a class.
    pub fn cross_entropy<const D: usize>(self, x: Tensor<D>, labels: Tensor<1, Int>) -> Tensor<1> {
        loss(self, x.into_dispatch(), labels)
    }
}

fn loss(projection: Projection, x: Raw, labels: Tensor<1, Int>) -> Tensor<1> {
    let x = any_rank(x);
    let shape = x.shape();
    let [rows, width, classes] = projection.sizes(&shape);

    // Each round goes through the whole weight and its gradient, so its logits are at least half their size.
    let (implementation, waits) = (select(&KERNELS, &x), waits_for_scale(&x));
    let workspace = default_workspace(&x.device());
    let bytes = match select(&super::KERNELS, &x) {
        _ if implementation == Implementation::Cpu => workspace,
        Implementation::Gpu => workspace.min(GPU_BLOCK),
        _ => workspace / COPIES,
    };
    let most = (bytes / size_of::<f32>() / classes).max(width / 2).max(1);
    if waits && rows <= most {
        let logits = projection.of_any_rank(x.into_dispatch(), None);
        return super::cross_entropy(reshaped(logits, &[rows, classes]), labels);
    }

    let (x, of_x) = graph::split(x);
    let (weight, of_weight) = graph::split(projection.weight);
    let (bias, of_bias) = projection.bias.map(graph::split).unzip();
    let sources = Vec::from_iter([of_x, of_weight].into_iter().chain(of_bias));
    let wanted = [0, 1, 2].map(|at| sources.get(at).is_some_and(Source::is_tracked));
    let head = Head {
        x: matrix(x, [rows, width]),
        weight: (weight, projection.is_transposed),
        bias,
        labels: checked(labels, rows),
        rows_at_once: rows.div_ceil(rows.div_ceil(most)),
        wanted,
    };
    if waits {
        return graph::attach(sources, loss_alone(&head), move |factor| {
            flow(in_rounds(head, Some(&factor)).into_iter().skip(1), wanted, &shape)
        });
    }
    let mut found = match implementation {
        Implementation::Cpu => on_cpu(head, classes),
        _ => in_rounds(head, None),
    }
    .into_iter();
    let loss = any_rank(found.next().expect("the loss comes first"));
    graph::attach(sources, loss, move |factor| {
        flow(found.map(|gradient| scaled(gradient, &factor)), wanted, &shape)
    })
}

/// The loss, and the wanted gradients.
fn on_cpu(
    Head { x, weight, bias, labels, rows_at_once, wanted }: Head,
    classes: usize,
) -> Vec<Raw> {
    let kernel = cpu::Head { is_transposed: weight.1, classes, rows_at_once, wanted };
    let matrices = [x, weight.0].map(Tensor::into_dispatch).into_iter();
    kernel.launch(matrices.chain(bias.map(Tensor::into_dispatch)).chain([labels.into_dispatch()]))
}

/// Puts the wanted gradients in their places, and gives the input's its `shape`.
fn flow(
    mut found: impl Iterator<Item = Raw>,
    wanted: [bool; 3],
    shape: &[usize],
) -> Vec<Option<Raw>> {
    let mut flow = wanted.map(|is_wanted| is_wanted.then(|| found.next())?);
    flow[0] = flow[0].take().map(|of_x| reshaped::<1>(of_x, shape).into_dispatch());
    flow.into()
}

fn add<const D: usize>(total: &mut Option<DynTensor>, part: Tensor<D>) {
    *total = total.take().into_iter().chain([any_rank(part.into_dispatch())]).reduce(join);
}

fn loss_alone(Head { x, weight, bias, labels, rows_at_once, .. }: &Head) -> Tensor<1> {
    let [count, _] = x.dims();
    let shares = device::rounds(&x.device(), pieces(count, *rows_at_once)).map(|rows| {
        let own = x.clone().slice_dim(0, rows.clone());
        let logits = matmul((own, false), weight.clone(), bias.clone());
        share_of_loss(logits, labels.clone().slice(rows), count)
    });
    shares.reduce(Tensor::add).expect("there is a row").cast(x.dtype())
}

/// The loss, and the wanted gradients times `factor`.
fn in_rounds(
    Head { x, weight, bias, labels, rows_at_once, wanted }: Head,
    factor: Option<&Tensor<1>>,
) -> Vec<Raw> {
    let ([count, width], device) = (x.dims(), x.device());
    let mut of_x = wanted[0]
        .then(|| device::once_allocated(Tensor::<2>::empty([count, width], (&device, x.dtype()))));
    let (mut total, mut of_weight, mut of_bias) = (None, None, None);
    for rows in device::rounds(&device, pieces(count, rows_at_once)) {
        let own = x.clone().slice_dim(0, rows.clone());
        let logits = matmul((own.clone(), false), weight.clone(), bias.clone());
        let (gradient, loss) =
            gradient_and_loss(logits, labels.clone().slice(rows.clone()), count, factor);
        add(&mut total, loss);
        of_x = of_x.map(|whole| {
            let part = matmul((gradient.clone(), false), (weight.0.clone(), !weight.1), None);
            whole.slice_assign([rows, 0..width], part)
        });
        if wanted[2] {
            add(&mut of_bias, column_sums(&gradient));
        }
        if wanted[1] {
            add(&mut of_weight, weight_gradient(own, gradient, weight.1));
        }
    }
    let loss = total.map(|total| total.cast(x.dtype()).into_dispatch());
    let sums = [of_weight, of_bias].map(|found| found.map(Tensor::into_dispatch));
    [loss, of_x.map(Tensor::into_dispatch)].into_iter().chain(sums).flatten().collect()
}
