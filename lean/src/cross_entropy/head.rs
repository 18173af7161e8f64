//! A linear layer and its cross entropy, a few rows at a time.

use super::settings::{CrossEntropy, Targets};
use super::{cpu, gradient_and_loss, scaled, share_of_loss, waits_for_scale};
use crate::branches::join;
use crate::device::{self, CpuKernel, Implementation, Kernels, default_workspace, select};
use crate::graph::{self, Source};
use crate::linear::{Operand, Projection, column_sums, matmul, matrix, weight_gradient};
use crate::raw::{DynTensor, Flow, Raw, any_rank, reshaped};
use crate::shape::pieces;
use burn::tensor::{DType, Int, Shape, Tensor};
use std::ops::Range;

/// On a GPU and in half precision, the layer and the loss run as two ops, each of which has its own kernel.
const KERNELS: Kernels =
    Kernels { op: "a linear layer with its cross entropy", cpu: &[DType::F32], gpu: &[] };

/// Copies of the logits that Burn's ops make.
const COPIES: usize = 4;
/// Bytes of logits that keep a GPU busy for far longer than a round's launches take.
const GPU_BLOCK: usize = 32 << 20;
/// Bytes of logits that the CPU's caches hold between a round's three matmuls.
const CPU_BLOCK: usize = 4 << 20;

/// One matmul of those whose sum is the logits: that of the weight, or that of an adapter. It is off the graph.
struct Term {
    x: Tensor<2>,
    /// The shape in which `x` was given.
    shape: Shape,
    weight: Operand,
    /// Whether `x` and the weight need their gradients.
    wanted: [bool; 2],
}

struct Head {
    terms: Vec<Term>,
    bias: Option<Tensor<1>>,
    wants_bias: bool,
    targets: Targets,
    rows_at_once: usize,
}

impl Projection {
    /// [`cross_entropy`](crate::cross_entropy) of `self.forward(x)`. It is short for
    /// `CrossEntropy::new().forward_with_head(self, x, labels)`, and has the shapes and panics of
    /// [`CrossEntropy::forward_with_head`].
    pub fn cross_entropy<const D: usize>(self, x: Tensor<D>, labels: Tensor<1, Int>) -> Tensor<1> {
        CrossEntropy::new().forward_with_head(self, x, labels)
    }
}

impl CrossEntropy {
    /// The loss of `head.forward(x)`, where the head is a `&Linear` or a [`Projection`]. The logits exist a few rows at a
    /// time, and the gradients are computed from them at once. In f16 the backward pass computes the logits again, so
    /// that a scaled loss does not underflow.
    ///
    /// ```
    /// use burn::{nn::LinearConfig, prelude::*};
    ///
    /// let device = Device::flex().autodiff();
    /// let (head, x) = (LinearConfig::new(8, 1000).init(&device), Tensor::<3>::ones([2, 2, 8], &device));
    /// let labels = Tensor::from_ints([7, 0, 999, 0], &device);
    /// let loss = burn_lean::CrossEntropy::new().ignore(0).forward_with_head(&head, x, labels);
    /// assert!(head.weight.grad(&loss.backward()).is_some());
    /// ```
    ///
    /// # Shapes
    ///
    /// - x: `[.., inputs]`
    /// - labels: `[rows]`, where `rows` is the number of vectors in `x`
    /// - output: `[1]`
    ///
    /// # Panics
    ///
    /// In the same cases as [`Projection::forward`] and [`Self::forward`].
    pub fn forward_with_head<const D: usize>(
        &self,
        head: impl Into<Projection>,
        x: Tensor<D>,
        labels: Tensor<1, Int>,
    ) -> Tensor<1> {
        loss(self, head.into(), any_rank(x.into_dispatch()), labels)
    }
}

fn most_rows_at_once(x: &DynTensor, width: usize, classes: usize) -> usize {
    let workspace = default_workspace(&x.device());
    let bytes = match select(&super::KERNELS, x) {
        Implementation::Cpu => workspace.min(CPU_BLOCK),
        Implementation::Gpu => workspace.min(GPU_BLOCK),
        Implementation::Portable(_) => workspace / COPIES,
    };
    // Each round goes through the whole weight and its gradient, so its logits are at least half their size.
    (bytes / size_of::<f32>() / classes).max(width / 2).max(1)
}

fn loss(
    settings: &CrossEntropy,
    mut projection: Projection,
    x: DynTensor,
    labels: Tensor<1, Int>,
) -> Tensor<1> {
    let [rows, width, classes] = projection.sizes(&x.shape());
    let (most, waits, dtype) =
        (most_rows_at_once(&x, width, classes), waits_for_scale(&x), x.dtype());
    if settings.needs_autodiff() || waits && rows <= most {
        let logits = projection.forward(x).into_dispatch();
        return settings.forward(reshaped(logits, &[rows, classes]), labels);
    }

    let adapter = projection.take_adapter(&x);
    let (bias, of_bias) = projection.bias.take().map(graph::split).unzip();
    let mut sources = Vec::new();
    let term = |(x, projection): (DynTensor, Projection)| {
        let ((x, of_x), (weight, of_weight)) = (graph::split(x), graph::split(projection.weight));
        let (shape, wanted) = (x.shape(), [&of_x, &of_weight].map(Source::is_tracked));
        sources.extend([of_x, of_weight]);
        let x = matrix(x, [rows, shape.num_elements() / rows]);
        Term { x, shape, weight: (weight, projection.is_transposed), wanted }
    };
    let head = Head {
        terms: [(x, projection)].into_iter().chain(adapter).map(term).collect(),
        bias,
        wants_bias: of_bias.as_ref().is_some_and(Source::is_tracked),
        targets: settings.targets(labels, [rows, classes], dtype),
        rows_at_once: rows.div_ceil(rows.div_ceil(most)),
    };
    sources.extend(of_bias);
    if waits {
        return graph::attach(sources, head.loss_alone(), move |factor| {
            head.in_rounds(Some(&factor)).1
        });
    }
    let (loss, flow) = match &head.terms[..] {
        [Term { x, weight, .. }]
            if select(&KERNELS, x) == Implementation::Cpu && weight.0.dtype() == dtype =>
        {
            head.on_cpu(classes)
        }
        _ => head.in_rounds(None),
    };
    graph::attach(sources, loss, move |factor| {
        flow.into_iter().map(|gradient| gradient.map(|own| scaled(own, &factor))).collect()
    })
}

fn add<const D: usize>(total: &mut Option<DynTensor>, part: Tensor<D>) {
    *total = total.take().into_iter().chain([any_rank(part.into_dispatch())]).reduce(join);
}

fn in_shape(gradient: Raw, shape: &Shape) -> Raw {
    reshaped::<1>(gradient, shape).into_dispatch()
}

impl Head {
    /// The loss and the gradients of a head with one term.
    fn on_cpu(mut self, classes: usize) -> (Tensor<1>, Flow) {
        let Term { x, shape, weight, wanted } = self.terms.remove(0);
        let Self { bias, wants_bias, targets, rows_at_once, .. } = self;
        let wanted = [wanted[0], wanted[1], wants_bias];
        let (is_transposed, has_bias, form) = (weight.1, bias.is_some(), targets.form);
        let kernel = cpu::Head { is_transposed, has_bias, form, classes, rows_at_once, wanted };
        let floats = [x, weight.0]
            .map(Tensor::into_dispatch)
            .into_iter()
            .chain(bias.map(Tensor::into_dispatch));
        let mut found = kernel.launch(floats.chain(targets.into_inputs())).into_iter();
        let loss = any_rank(found.next().expect("the loss comes first"));
        let mut flow = wanted.map(|is_wanted| is_wanted.then(|| found.next())?);
        flow[0] = flow[0].take().map(|of_x| in_shape(of_x, &shape));
        (loss, flow.into())
    }

    fn rounds(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let x = &self.terms[0].x;
        device::rounds(&x.device(), pieces(x.dims()[0], self.rows_at_once))
    }

    /// These rows of each term's input, and their logits.
    fn logits(&self, rows: &Range<usize>) -> (Vec<Tensor<2>>, Tensor<2>) {
        let (mut inputs, mut bias, mut logits) = (Vec::new(), self.bias.clone(), None);
        for Term { x, weight, .. } in &self.terms {
            let x = inputs.push_mut(x.clone().slice_dim(0, rows.clone()));
            add(&mut logits, matmul((x.clone(), false), weight.clone(), bias.take()));
        }
        (inputs, Tensor::from_dispatch(logits.expect("there is a term").into_dispatch()))
    }

    fn loss_alone(&self) -> Tensor<1> {
        let shares = self
            .rounds()
            .map(|rows| share_of_loss(self.logits(&rows).1, self.targets.of_rows(rows)));
        shares.reduce(Tensor::add).expect("there is a row").cast(self.terms[0].x.dtype())
    }

    /// The loss, and the wanted gradients times `factor`.
    fn in_rounds(self, factor: Option<&Tensor<1>>) -> (Tensor<1>, Flow) {
        let empty_like = |x: &Tensor<2>| {
            device::once_allocated(Tensor::<2>::empty(x.dims(), (&x.device(), x.dtype())))
        };
        let mut of_terms = Vec::from_iter(
            self.terms.iter().map(|term| (term.wanted[0].then(|| empty_like(&term.x)), None)),
        );
        let (mut total, mut of_bias) = (None, None);
        for rows in self.rounds() {
            let (inputs, logits) = self.logits(&rows);
            let (gradient, loss) =
                gradient_and_loss(logits, self.targets.of_rows(rows.clone()), factor);
            add(&mut total, loss);
            if self.wants_bias {
                add(&mut of_bias, column_sums(&gradient));
            }
            let handles = std::iter::repeat_n(gradient, inputs.len());
            for (((term, x), gradient), (of_x, of_weight)) in
                self.terms.iter().zip(inputs).zip(handles).zip(&mut of_terms)
            {
                let (weight, is_transposed) = &term.weight;
                *of_x = of_x.take().map(|whole| {
                    let part =
                        matmul((gradient.clone(), false), (weight.clone(), !is_transposed), None);
                    whole.slice_assign([rows.clone(), 0..x.dims()[1]], part)
                });
                if term.wanted[1] {
                    add(of_weight, weight_gradient(x, gradient, *is_transposed));
                }
            }
        }
        let flow = self.terms.iter().zip(of_terms).flat_map(|(term, (of_x, of_weight))| {
            [
                of_x.map(|of_x| in_shape(of_x.into_dispatch(), &term.shape)),
                of_weight.map(Tensor::into_dispatch),
            ]
        });
        let loss = total.expect("there is a row").cast(self.terms[0].x.dtype());
        (loss, flow.chain([of_bias.map(Tensor::into_dispatch)]).collect())
    }
}
