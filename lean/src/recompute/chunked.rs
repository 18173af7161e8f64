//! Gives a per-sample sub-network a batch size of its own.

use super::seeds::Seed;
use super::segment::{self, Error};
use crate::cpu::spare::reusing;
use crate::device::{self, Snapshot};
use crate::graph;
use crate::raw::{Flow, Raw};
use crate::shape::pieces;
use burn::backend::{Dispatch, ops::FloatTensorOps};
use burn::module::{Flag, Module, ModuleVisitor, Param};
use burn::tensor::Tensor;
use std::ops::Range;

/// Runs `forward` on `chunk` samples at a time, so that only one chunk's activations ever exist.
///
/// The result and the gradients are those of `forward(module, input)`. The backward pass
/// recomputes each chunk, as [`checkpoint`](crate::checkpoint) does. `forward` must treat each
/// sample, along the first axis, by itself: a batch norm in training mode is refused.
/// On the CPU one chunk's buffers serve the next, and are released after the last.
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*};
///
/// let device = Device::flex().autodiff();
/// let linear = LinearConfig::new(8, 2).init(&device);
/// let x = Tensor::<2>::ones([1000, 8], &device);
/// let y = burn_lean::chunked(&linear, x, 64, |linear, x| linear.forward(x).tanh())?;
/// assert_eq!(y.dims(), [1000, 2]);
/// assert!(linear.weight.grad(&y.sum().backward()).is_some());
/// # Ok::<(), burn_lean::Error>(())
/// ```
pub fn chunked<M: Module + 'static, const D: usize, const E: usize>(
    module: &M,
    input: Tensor<D>,
    chunk: usize,
    forward: impl Fn(&M, Tensor<D>) -> Tensor<E> + Send + 'static,
) -> Result<Tensor<E>, Error> {
    let (batch, device) = (input.dims()[0], input.device());
    if chunk == 0 {
        return Err(Error::ChunkShape);
    }
    if let Some(path) = training_batch_norm(module).filter(|_| device.is_autodiff()) {
        return Err(Error::MixesSamples(path));
    }
    let chunks = device::rounds(&device, pieces(batch, chunk));
    let is_wanted = [input.is_tracked()];
    let tensors = [vec![input.clone().into_dispatch()], segment::weights(module)].concat();
    let sources = segment::sources(tensors);

    let (seed, snapshot) = (Seed::begin(&device), Snapshot::of(module, &device));
    let (input, graph_free) = (segment::untracked(input), module.clone().no_grad());
    let mut output = None;
    let reuse = reusing();
    for rows in chunks.clone() {
        let part = segment::values(forward(&graph_free, input.clone().slice(rows.clone())))?;
        place(&mut output, batch, rows, part)?;
    }
    drop(reuse);
    let output = output.ok_or(Error::ChunkShape)?;

    Ok(graph::attach(sources, output, move |gradient| {
        let (mut of_input, mut of_weights) = (None, Flow::new());
        seed.again(&device, || {
            let _reuse = reusing();
            for rows in chunks {
                let part = (input.clone().slice(rows.clone()), &is_wanted[..]);
                let seed = vec![Some(gradient.clone().slice(rows.clone()).into_dispatch())];
                let mut flow = segment::recompute(&snapshot, part, &forward, seed).into_iter();
                if let Some(part) = flow.next().flatten() {
                    // A gradient has its tensor's shape, so this cannot be refused.
                    let _ = place(&mut of_input, batch, rows, Tensor::<D>::from_dispatch(part));
                }
                let mut totals = std::mem::take(&mut of_weights).into_iter();
                of_weights = flow.map(|part| add(totals.next().flatten(), part)).collect();
            }
        });
        std::iter::once(of_input.map(Tensor::into_dispatch)).chain(of_weights).collect()
    }))
}

/// Writes `part` into `rows` of a tensor that the first call allocates.
fn place<const D: usize>(
    whole: &mut Option<Tensor<D>>,
    batch: usize,
    rows: Range<usize>,
    part: Tensor<D>,
) -> Result<(), Error> {
    let mut dims = part.dims();
    if std::mem::replace(&mut dims[0], batch) != rows.len() {
        return Err(Error::ChunkShape);
    }
    *whole = Some(match whole.take() {
        None if rows.len() == batch => part,
        None => Tensor::empty(dims, (&part.device(), part.dtype())).slice_assign(rows, part),
        Some(whole) => whole.slice_assign(rows, part),
    });
    Ok(())
}

fn add(total: Option<Raw>, part: Option<Raw>) -> Option<Raw> {
    total.into_iter().chain(part).reduce(Dispatch::float_add)
}

/// The path of the first batch norm that uses batch statistics.
fn training_batch_norm(module: &impl Module) -> Option<String> {
    #[derive(Default)]
    struct Search {
        path: Vec<(String, bool)>,
        found: Option<String>,
    }
    impl ModuleVisitor for Search {
        fn enter_module(&mut self, field: &str, container: &str) {
            self.path.push((field.to_owned(), container == "Struct:BatchNorm"));
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.path.pop();
        }

        fn visit_flag(&mut self, flag: &Param<Flag>) {
            if let [parents @ .., (_, true)] = &self.path[..]
                && flag.is_enabled()
            {
                let names: Vec<&str> = parents.iter().map(|(name, _)| name.as_str()).collect();
                self.found.get_or_insert(if names.is_empty() {
                    "self".into()
                } else {
                    names.join(".")
                });
            }
        }
    }
    let mut search = Search::default();
    module.visit(&mut search);
    search.found
}
