//! The optimizers' GPU kernel, which reads a gradient once, and reads and writes the weight and its moments once.

use super::rules::{Factors, Rule, Step};
use crate::device::gpu::assert_one_type;
#[cfg(feature = "cubecl")]
use crate::device::gpu::{prelude::CubeTensor, prelude::Target, views};
use crate::device::{Call, GpuKernel, Implementation, Kernels, Needs, Output, Storage, select};
use crate::raw::{Raw, any_rank};
use burn::backend::TensorMetadata;
use burn::tensor::{DType, Device, Tensor};

/// The step's factors, if it runs on the GPU kernel.
pub(super) fn factors(
    kernels: &Kernels,
    rule: Rule,
    step: Step,
    device: &Device,
    dtype: DType,
) -> Option<Factors> {
    let is_on_gpu = select(kernels, Call::on(device, dtype)) == Implementation::Gpu;
    is_on_gpu.then(|| rule.formula().on_gpu(step, dtype))?
}

/// One weight's part of a launch. The tensors are flat, but for the gradient.
pub(super) struct Part {
    /// With none, the gradient only goes into the moments.
    pub weight: Option<Tensor<1>>,
    pub moments: Vec<Tensor<1>>,
    /// With none, the weight follows from the moments as they are.
    pub gradient: Option<Tensor<1>>,
}

/// Updates parts that all have the same kinds of tensors, from `offset` on. It gives each part's weight, and then its
/// moments if there is a gradient.
pub(super) fn update(factors: Factors, offset: usize, parts: Vec<Part>) -> Vec<Tensor<1>> {
    let Part { weight, moments, gradient } = &parts[0];
    let kernel = Update {
        factors,
        offset,
        has_weight: weight.is_some(),
        moments: moments.len(),
        has_gradient: gradient.is_some(),
    };
    let tensors = parts
        .into_iter()
        .flat_map(|part| part.weight.into_iter().chain(part.moments).chain(part.gradient));
    kernel.launch(tensors.map(Tensor::into_dispatch)).into_iter().map(any_rank).collect()
}

#[derive(Clone, Copy, Debug)]
struct Update {
    factors: Factors,
    offset: usize,
    has_weight: bool,
    moments: usize,
    has_gradient: bool,
}

impl Update {
    fn inputs_per_part(&self) -> usize {
        usize::from(self.has_weight) + self.moments + usize::from(self.has_gradient)
    }

    /// They replace the part's first inputs.
    fn outputs_per_part(&self) -> usize {
        if self.has_gradient { self.inputs_per_part() - 1 } else { 1 }
    }
}

impl GpuKernel for Update {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(inputs);
        let changed =
            (0..inputs.len()).filter(|at| at % self.inputs_per_part() < self.outputs_per_part());
        let in_place = |at: usize| Output {
            overwrites: vec![at],
            ..Output::new(&inputs[at].shape(), Storage::RowMajor)
        };
        Needs { outputs: changed.map(in_place).collect(), ..Default::default() }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        /// Each count of parts is another kernel to compile.
        const MOST_PARTS: usize = 8;
        // A weight may need a second binding to be written to, and CubeCL takes one for the scalars.
        let bindings = inputs[0].client.properties().hardware.max_bindings as usize - 1;
        let at_once = (bindings / (self.inputs_per_part() + 1)).clamp(1, MOST_PARTS);
        let (mut inputs, mut outputs) = (inputs.into_iter().peekable(), Vec::new());
        while inputs.peek().is_some() {
            outputs
                .extend(self.launch_parts(inputs.by_ref().take(at_once * self.inputs_per_part())));
        }
        outputs
    }
}

#[cfg(feature = "cubecl")]
impl Update {
    fn launch_parts(&self, inputs: impl Iterator<Item = CubeTensor>) -> Vec<CubeTensor> {
        let (mut weights, mut moments, mut gradients) = (Vec::new(), Vec::new(), Vec::new());
        for (at, tensor) in inputs.enumerate() {
            match at % self.inputs_per_part() {
                0 if self.has_weight => weights.push(tensor),
                place if self.has_gradient && place + 1 == self.inputs_per_part() => {
                    gradients.push(tensor)
                }
                _ => moments.push(if self.has_gradient { views::writable(tensor) } else { tensor }),
            }
        }
        let lens = Vec::from_iter(
            if self.has_gradient { &gradients } else { &weights }
                .iter()
                .map(|own| own.meta.num_elements()),
        );
        // A block leaves the rest of the weight as it is, so a shared weight is copied first.
        let for_block = |(weight, len): (CubeTensor, &usize)| {
            if weight.meta.num_elements() > *len { views::writable(weight) } else { weight }
        };
        let weights = Vec::from_iter(weights.into_iter().zip(&lens).map(for_block));
        let over = |(at, weight): (usize, &CubeTensor)| match weight.meta.num_elements() > lens[at]
        {
            true => Target::aliasing(weight, at),
            false => Target::over(&[weight], at, Storage::RowMajor),
        };
        let targets = Vec::from_iter(weights.iter().enumerate().map(over));

        let all = Vec::from_iter(weights.iter().chain(&moments).chain(&gradients));
        let views = views::Views::new(Storage::RowMajor, self.offset, all.iter().copied());
        let (blocks, threads) = views.grid(lens.iter().copied().max().unwrap_or(0));
        let Factors { moments: [first, second], shrink, rate, epsilon, least_root } = self.factors;
        let [old_first, new_first, old_second, new_second, shrink, rate, epsilon] =
            [first[0], first[1], second[0], second[1], shrink, rate, epsilon]
                .map(|factor| factor as f32);
        kernels::lean_optimizer::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of_all(&weights),
            targets.iter().map(|target| views.of_target(target)).collect(),
            views.of_all(&moments),
            views.of_all(&gradients),
            self.offset / views.vector_size,
            kernels::StepLaunch::new(
                old_first,
                new_first,
                old_second,
                new_second,
                shrink,
                rate,
                epsilon,
                least_root.unwrap_or(0.0),
            ),
            self.moments,
            least_root.is_some(),
            views::element_type(all[0]),
        );
        let (mut weights, mut moments) =
            (targets.into_iter().map(|target| target.tensor), moments.into_iter());
        let changed = if self.has_gradient { self.moments } else { 0 };
        lens.iter()
            .flat_map(|_| {
                Vec::from_iter(weights.next().into_iter().chain(moments.by_ref().take(changed)))
            })
            .collect()
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;

    #[derive(CubeLaunch, CubeType)]
    pub struct Step {
        old_first: f32,
        new_first: f32,
        old_second: f32,
        new_second: f32,
        shrink: f32,
        rate: f32,
        epsilon: f32,
        least_root: f32,
    }

    /// Each thread has one vector of every part.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_optimizer<F: Float, N: Size>(
        weights: Sequence<LinearView<'_, Vector<F, N>>>,
        mut new_weights: Sequence<LinearViewMut<'_, Vector<F, N>>>,
        mut moments: Sequence<LinearViewMut<'_, Vector<F, N>>>,
        gradients: Sequence<LinearView<'_, Vector<F, N>>>,
        offset: usize,
        step: Step,
        #[comptime] moments_per_part: usize,
        #[comptime] stores_root: bool,
        #[define(F)] _dtype: ElemType,
    ) {
        let (at, has_gradient) = (offset + ABSOLUTE_POS, comptime!(gradients.len() > 0));
        #[unroll]
        for part in 0..comptime!(weights.len().max(gradients.len())) {
            let len = if comptime!(has_gradient) {
                gradients[part].shape()
            } else {
                weights[part].shape()
            };
            if ABSOLUTE_POS < len {
                let mut gradient = Vector::<f32, N>::zeroed();
                if comptime!(has_gradient) {
                    gradient = Vector::cast_from(gradients[part].read(ABSOLUTE_POS));
                }
                let mut direction = gradient;
                if comptime!(moments_per_part > 0) {
                    let first = comptime!(part * moments_per_part);
                    direction = Vector::cast_from(moments[first].read(at));
                    if comptime!(has_gradient) {
                        direction = direction * Vector::new(step.old_first)
                            + gradient * Vector::new(step.new_first);
                        moments.index_mut(first).write(at, Vector::cast_from(direction));
                    }
                }
                if comptime!(moments_per_part > 1) {
                    let second = comptime!(part * moments_per_part + 1);
                    let mut squares = Vector::<f32, N>::cast_from(moments[second].read(at));
                    if stores_root {
                        squares = squares * squares;
                    }
                    if comptime!(has_gradient) {
                        squares = squares * Vector::new(step.old_second)
                            + gradient * gradient * Vector::new(step.new_second);
                        let stored = if stores_root {
                            max(squares.sqrt(), Vector::new(step.least_root))
                        } else {
                            squares
                        };
                        moments.index_mut(second).write(at, Vector::cast_from(stored));
                    }
                    direction /= squares.sqrt() + Vector::new(step.epsilon);
                }
                if comptime!(weights.len() > 0) {
                    let weight = Vector::<f32, N>::cast_from(weights[part].read(at));
                    let updated =
                        weight * Vector::new(step.shrink) - direction * Vector::new(step.rate);
                    new_weights.index_mut(part).write(at, Vector::cast_from(updated));
                }
            }
        }
    }
}
