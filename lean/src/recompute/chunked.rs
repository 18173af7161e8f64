//! Gives a per-sample sub-network a batch size of its own.

use super::pass::running;
use super::seeds::{Draws, Recompute};
use super::segment::{self, Error};
use super::snapshot::Snapshot;
use super::tensors::Tensors;
use crate::cpu::buffer_cache::reusing;
use crate::device;
use crate::graph;
use crate::raw::{self, Flow, Raw, any_rank};
use crate::shape::pieces;
use burn::backend::{Dispatch, TensorMetadata, ops::FloatTensorOps};
use burn::module::{Flag, Module, ModuleVisitor, Param};
use burn::tensor::{Device, Slice, Tensor};
use std::ops::Range;

/// Runs `forward` on `chunk` samples at a time, so that only one chunk's activations ever exist.
///
/// The result and the gradients are those of `forward(module, input)`. The backward pass
/// recomputes each chunk, as [`checkpoint`](crate::checkpoint) does. `forward` must treat each
/// sample, along the first axis, by itself: a batch norm in training mode is refused.
/// The input and the output may be [`Tensors`] of any kinds, such as features with their labels
/// and mask; each is split along its first axis.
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
pub fn chunked<M: Module + 'static, I: Tensors, O: Tensors>(
    module: &M,
    input: I,
    chunk: usize,
    forward: impl Fn(&M, I) -> O + Send + 'static,
) -> Result<O, Error> {
    Recompute::new().chunked(module, input, chunk, forward)
}

/// [`chunked`] for layers that treat each token by itself, such as a transformer's feed-forward block with its norm.
/// `forward` is given `tokens` of them at a time, as one sequence.
///
/// # Shapes
///
/// - x: `[batch, tokens, inputs]`
/// - output: `[batch, tokens, outputs]`
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*};
///
/// let device = Device::flex().autodiff();
/// let (linear, x) = (LinearConfig::new(8, 2).init(&device), Tensor::<3>::ones([3, 50, 8], &device));
/// let y = burn_lean::chunked_tokens(&linear, x.clone(), 64, |linear, x| linear.forward(x).tanh())?;
/// assert!(y.all_close(linear.forward(x).tanh(), None, Some(1e-5)));
/// # Ok::<(), burn_lean::Error>(())
/// ```
pub fn chunked_tokens<M: Module + 'static>(
    module: &M,
    x: Tensor<3>,
    tokens: usize,
    forward: impl Fn(&M, Tensor<3>) -> Tensor<3> + Send + 'static,
) -> Result<Tensor<3>, Error> {
    Recompute::new().chunked_tokens(module, x, tokens, forward)
}

impl Recompute {
    /// [`chunked_tokens`] with these settings.
    pub fn chunked_tokens<M: Module + 'static>(
        self,
        module: &M,
        x: Tensor<3>,
        tokens: usize,
        forward: impl Fn(&M, Tensor<3>) -> Tensor<3> + Send + 'static,
    ) -> Result<Tensor<3>, Error> {
        let [batch, length, width] = x.dims();
        let of_rows =
            move |module: &M, rows: Tensor<2>| forward(module, rows.unsqueeze()).flatten::<2>(0, 1);
        let rows = self.chunked(module, x.reshape([batch * length, width]), tokens, of_rows)?;
        let [_, outputs] = rows.dims();
        Ok(rows.reshape([batch, length, outputs]))
    }

    /// [`chunked`] with these settings.
    pub fn chunked<M: Module + 'static, I: Tensors, O: Tensors>(
        self,
        module: &M,
        input: I,
        chunk: usize,
        forward: impl Fn(&M, I) -> O + Send + 'static,
    ) -> Result<O, Error> {
        let (batch, device) = batch_of(&input)?;
        if chunk == 0 {
            return Err(Error::ChunkShape);
        }
        let inputs = segment::flatten(input.clone());
        let is_wanted: Vec<bool> = inputs.iter().map(raw::is_tracked).collect();
        let tensors = [inputs, segment::weights(module)].concat();
        let device = tensors.first().map_or(device, |raw| any_rank(raw.clone()).device());
        if let Some(path) = training_batch_norm(module).filter(|_| device.is_autodiff()) {
            return Err(Error::MixesSamples(path));
        }
        let reseeds = self.reseeds(&device, &tensors);
        let (chunks, sources) =
            (device::rounds(&device, pieces(batch, chunk)), segment::sources(tensors));

        let snapshot = Snapshot::of(module, &device);
        let (input, graph_free) = (segment::untracked(input), module.clone().no_grad());
        let (output, draws) = Draws::first_pass(&device, reseeds, || {
            let (mut output, _reuse) = (None, reusing());
            for rows in chunks.clone() {
                let part =
                    segment::values(running(false, || forward(&graph_free, input.rows(&rows))))?;
                output = Some(part.place(output, batch, &rows).ok_or(Error::ChunkShape)?);
            }
            output.ok_or(Error::ChunkShape)
        });
        let output = output?;

        let backward = move |gradients: Flow| {
            let mut totals = Flow::new();
            draws.again(|| {
                let _reuse = reusing();
                for rows in chunks {
                    let seeds = gradients
                        .iter()
                        .map(|whole| whole.clone().map(|whole| rows_of(whole, &rows)));
                    let flow = segment::recompute(
                        &snapshot,
                        (input.rows(&rows), &is_wanted),
                        &forward,
                        seeds.collect(),
                    );
                    let mut earlier = std::mem::take(&mut totals).into_iter();
                    let gather =
                        |(at, part): (usize, Option<Raw>)| match (earlier.next().flatten(), part) {
                            (whole, Some(part)) if at < is_wanted.len() => {
                                Some(with_rows(whole, batch, &rows, part))
                            }
                            (total, part) => add(total, part),
                        };
                    totals = flow.into_iter().enumerate().map(gather).collect();
                }
            });
            totals
        };
        let mut tracked =
            graph::attach_many(sources, segment::flatten(output.clone()), backward).into_iter();
        Ok(output.map_raw(&mut |raw| tracked.next().unwrap_or(raw)))
    }
}

fn batch_of(input: &impl Tensors) -> Result<(usize, Device), Error> {
    let mut found = Vec::new();
    input.describe(&mut found);
    match found.first() {
        Some(first) if found.iter().all(|(batch, _)| *batch == first.0) => Ok(first.clone()),
        _ => Err(Error::BatchSizes(found.iter().map(|(batch, _)| *batch).collect())),
    }
}

fn slices(rank: usize, rows: &Range<usize>) -> Vec<Slice> {
    [rows.clone().into()].into_iter().chain(vec![Slice::full(); rank - 1]).collect()
}

fn rows_of(whole: Raw, rows: &Range<usize>) -> Raw {
    let slices = slices(whole.shape().num_dims(), rows);
    Dispatch::float_slice(whole, &slices)
}

/// Writes a chunk's gradient into that of the batch. Rows that no chunk writes have none.
fn with_rows(whole: Option<Raw>, batch: usize, rows: &Range<usize>, part: Raw) -> Raw {
    if rows.len() == batch {
        return part;
    }
    let mut shape = part.shape();
    shape[0] = batch;
    let (slices, device) = (slices(shape.num_dims(), rows), any_rank(part.clone()).device());
    let whole = whole.unwrap_or_else(|| {
        let zeros = Dispatch::float_zeros(shape, device.as_dispatch(), part.dtype().into());
        device::once_allocated(any_rank(zeros)).into_dispatch()
    });
    Dispatch::float_slice_assign(whole, &slices, part)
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
