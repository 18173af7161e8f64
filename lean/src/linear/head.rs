//! A linear layer and its cross entropy, a few rows at a time.

use super::cpu::{self, Head};
use super::{Projection, column_sums, loss, matrix, product, weight_gradient};
use crate::branches::join;
use crate::device::{self, default_workspace};
use crate::graph::{self, Source};
use crate::raw::{Raw, any_rank, reshaped};
use crate::shape::pieces;
use burn::tensor::{Int, Tensor};

/// Copies of the logits that Burn's ops make.
const COPIES: usize = 4;

pub(super) fn loss(projection: Projection, x: Raw, labels: Tensor<1, Int>) -> Tensor<1> {
    let x = any_rank(x);
    let shape = x.shape();
    let [rows, width, classes] = projection.sizes(&shape);

    // Each round goes through the whole weight and its gradient, so it takes logits of half their size.
    let (is_tuned, waits) = (device::takes_f32(&x), loss::waits_for_scale(&x));
    let fitting = default_workspace(&x.device()) / size_of::<f32>() / classes;
    let most = (fitting / if is_tuned { 1 } else { COPIES }).max(width / 2).max(1);
    if waits && rows <= most {
        let logits = projection.of_any_rank(x.into_dispatch(), None);
        return loss::cross_entropy(reshaped(logits, &[rows, classes]), labels);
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
        labels: loss::checked(labels, rows),
        classes,
        rows_at_once: rows.div_ceil(rows.div_ceil(most)),
        wanted,
    };
    if waits {
        return graph::attach(sources, loss_alone(&head), move |factor| {
            flow(portable(head, Some(&factor)).into_iter().skip(1), wanted, &shape)
        });
    }
    let mut found = if is_tuned { cpu::head(head) } else { portable(head, None) }.into_iter();
    let loss = any_rank(found.next().expect("the loss comes first"));
    graph::attach(sources, loss, move |factor| {
        flow(found.map(|gradient| loss::scaled(gradient, &factor)), wanted, &shape)
    })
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

fn add<const D: usize>(total: &mut Option<Tensor<1>>, part: Tensor<D>) {
    *total = total.take().into_iter().chain([any_rank(part.into_dispatch())]).reduce(join);
}

fn loss_alone(Head { x, weight, bias, labels, rows_at_once, .. }: &Head) -> Tensor<1> {
    let [count, _] = x.dims();
    let shares = device::rounds(&x.device(), pieces(count, *rows_at_once)).map(|rows| {
        let own = x.clone().slice_dim(0, rows.clone());
        let logits = product((own, false), weight.clone(), bias.clone());
        loss::share_of_loss(logits, labels.clone().slice(rows), count)
    });
    shares.reduce(Tensor::add).expect("there is a row").cast(x.dtype())
}

/// The loss, and the wanted gradients times `factor`.
fn portable(
    Head { x, weight, bias, labels, rows_at_once, wanted, .. }: Head,
    factor: Option<&Tensor<1>>,
) -> Vec<Raw> {
    let ([count, width], device) = (x.dims(), x.device());
    let mut of_x = wanted[0]
        .then(|| device::once_allocated(Tensor::<2>::empty([count, width], (&device, x.dtype()))));
    let (mut total, mut of_weight, mut of_bias) = (None, None, None);
    for rows in device::rounds(&device, pieces(count, rows_at_once)) {
        let own = x.clone().slice_dim(0, rows.clone());
        let logits = product((own.clone(), false), weight.clone(), bias.clone());
        let (gradient, loss) =
            loss::share(logits, labels.clone().slice(rows.clone()), count, factor);
        add(&mut total, loss);
        of_x = of_x.map(|whole| {
            let part = product((gradient.clone(), false), (weight.0.clone(), !weight.1), None);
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
