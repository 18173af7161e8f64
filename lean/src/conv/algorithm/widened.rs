//! A convolution in half precision through the CPU's `f32` kernels, a slice at a time.

use super::Plan;
use crate::branches::join;
use crate::conv::geometry::{Axis, Geometry, Pass, Task};
use crate::cpu::half::{self, Ranges, assembled, cast, wide_part, widened};
use crate::device::{self, Implementation, Storage};
use crate::raw::any_rank;
use crate::shape::{elements, of_rank, pieces};
use burn::tensor::{DType, Tensor};
use std::ops::Range;

/// Half-precision values that take the memory of one `f32`.
const WIDER: usize = 2;
/// The `f32` copies of the weight, or of its gradient, that a pass holds.
const WEIGHTS: [usize; 3] = [1, 1, 2];

fn activations(geometry: &Geometry) -> usize {
    elements(geometry.input()) + elements(geometry.output())
}

/// Whether the weight's copies are small beside the workspace or the tensors.
pub(super) fn pays(Task { geometry, workspace }: &Task) -> bool {
    let copies = WIDER * WEIGHTS[Pass::WeightGradient as usize] * elements(geometry.weight());
    copies <= (workspace / 4).max(activations(geometry) / 8)
}

/// A convolution of its own, on boxes of the input and the output.
struct Slice {
    plan: Plan,
    input: [Range<usize>; 5],
    output: [Range<usize>; 5],
}

/// These outputs of an axis, and the inputs that they read.
fn under_outputs(axis: Axis, outputs: Range<usize>) -> (Axis, [Range<usize>; 2]) {
    let own = axis.only_outputs(&outputs);
    let clamp = |position: isize| position.clamp(0, axis.input as isize) as usize;
    match clamp(-own.padding)..clamp(own.reach() as isize - own.padding) {
        // They read only padding, as they do if one input comes after all of it.
        none if none.is_empty() => {
            (Axis { input: 1, padding: own.reach() as isize, ..own }, [0..1, outputs])
        }
        inputs => {
            let padding = own.padding + inputs.start as isize;
            (Axis { input: inputs.len(), padding, ..own }, [inputs, outputs])
        }
    }
}

/// These inputs of an axis, and at least the outputs that read them.
fn over_inputs(axis: Axis, inputs: Range<usize>) -> (Axis, [Range<usize>; 2]) {
    let output = |position: isize| (position.max(0) as usize / axis.stride).min(axis.output - 1);
    let [first, end] = [inputs.start, inputs.end].map(|at| at as isize + axis.padding);
    let outputs = output(first + 1 - axis.span() as isize)..output(end - 1) + 1;
    let own = axis.only_outputs(&outputs);
    let padding = own.padding + inputs.start as isize;
    (Axis { input: inputs.len(), padding, ..own }, [inputs, outputs])
}

/// They cover the pass's result once: the input's gradient, or else the output.
fn slices(&Task { geometry, workspace }: &Task, pass: Pass) -> impl Iterator<Item = Slice> + use<> {
    let floats = half::largest_part(activations(&geometry)).min(workspace / (2 * WIDER));
    let bytes = (size_of::<f32>() * floats).max(1 << 20).min(workspace / 2);
    let len = move |at: usize| {
        if pass == Pass::InputGradient { geometry.axes[at].input } else { geometry.axes[at].output }
    };
    let at = (geometry.first_axis..3).rev().max_by_key(|at| len(*at)).expect("there is an axis");
    let (axis, sample) = (geometry.axes[at], activations(&geometry) / geometry.batch);
    // A slice that is shorter than the filter would be mostly halo.
    let rows = (floats / sample.div_ceil(len(at))).max(if pass == Pass::InputGradient {
        axis.span()
    } else {
        axis.span().div_ceil(axis.stride)
    });
    let rows = if floats >= sample { len(at) } else { rows };
    pieces(geometry.batch, floats / sample).flat_map(move |samples| {
        pieces(len(at), rows).map(move |rows| {
            let mut own = Geometry { batch: samples.len(), ..geometry };
            let [mut input, mut output] =
                [geometry.input(), geometry.output()].map(|dims| dims.map(|len| 0..len));
            (input[0], output[0]) = (samples.clone(), samples.clone());
            (own.axes[at], [input[2 + at], output[2 + at]]) = if pass == Pass::InputGradient {
                over_inputs(axis, rows)
            } else {
                under_outputs(axis, rows)
            };
            Slice {
                plan: Plan::by_shape(own, bytes, DType::F32, Implementation::Cpu),
                input,
                output,
            }
        })
    })
}

/// In half precision. Later samples are sliced as the first is.
pub(super) fn scratch(task: &Task, pass: Pass) -> usize {
    let of_slice = |Slice { plan, .. }| {
        WIDER * activations(&plan.geometry) + plan.scratch(pass) / size_of::<u16>()
    };
    let weights = WIDER * WEIGHTS[pass as usize] * elements(task.geometry.weight());
    weights
        + slices(task, pass)
            .take_while(|slice| slice.input[0].start == 0)
            .map(of_slice)
            .max()
            .unwrap_or(0)
}

fn ranges<const D: usize>(all: &[Range<usize>; 5]) -> Ranges {
    of_rank::<_, D>([0, 1, 2, 3, 4]).map(|axis| all[axis].clone()).into()
}

impl Slice {
    fn input<const D: usize>(&self, x: &Tensor<D>) -> Tensor<D> {
        wide_part(x, &ranges::<D>(&self.input), Storage::AsFirst)
    }

    fn gradient<const D: usize>(&self, gradient: &Tensor<D>) -> Tensor<D> {
        wide_part(gradient, &ranges::<D>(&self.output), Storage::ChannelsLast)
    }
}

pub(super) fn forward<const D: usize>(
    task: &Task,
    x: &Tensor<D>,
    weight: &Tensor<D>,
    bias: Option<&Tensor<1>>,
) -> Tensor<D> {
    let (weight, bias) = (widened(weight.clone()), bias.cloned().map(widened));
    let parts = device::rounds(&x.device(), slices(task, Pass::Forward)).map(|slice| {
        (ranges::<D>(&slice.output), slice.plan.forward(&slice.input(x), &weight, bias.as_ref()))
    });
    assembled(x, (&of_rank::<_, D>(task.geometry.output()), Storage::ChannelsLast), parts)
}

pub(super) fn input_gradient<const D: usize>(
    task: &Task,
    weight: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let weight = widened(weight.clone());
    let parts =
        device::rounds(&gradient.device(), slices(task, Pass::InputGradient)).map(|slice| {
            (
                ranges::<D>(&slice.input),
                slice.plan.input_gradient(&weight, &slice.gradient(gradient)),
            )
        });
    assembled(gradient, (&of_rank::<_, D>(task.geometry.input()), Storage::ChannelsLast), parts)
}

pub(super) fn weight_gradient<const D: usize>(
    task: &Task,
    x: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let shares = device::rounds(&x.device(), slices(task, Pass::WeightGradient)).map(|slice| {
        any_rank(
            slice.plan.weight_gradient(&slice.input(x), &slice.gradient(gradient)).into_dispatch(),
        )
    });
    let sum = shares.reduce(join).expect("there is a slice");
    Tensor::from_dispatch(cast(sum, gradient.dtype()).into_dispatch())
}

#[cfg(test)]
mod tests {
    use super::*;
    use burn::tensor::ops::ConvOptions;

    #[test]
    fn patches_of_a_large_image_stay_within_the_workspace() {
        let options = ConvOptions::new([32; 2], [0; 2], [1; 2], 1);
        let geometry = Geometry::new(&[1, 3, 4096, 4096], &[64, 3, 32, 32], &options);
        let task = Task { geometry, workspace: 8 << 20 };
        assert!(
            pays(&task) && Pass::ALL.into_iter().all(|pass| scratch(&task, pass) <= task.workspace)
        );
    }
}
