//! Clips all gradients together by their norm.

use super::gradients::Gradients;
use super::pending::NOT_READABLE;
use crate::cpu::buffer::Buffer;
use crate::cpu::flat::{Flat, PIECE};
use crate::cpu::half;
use crate::cpu::math::dot;
use crate::cpu::vector::vectorized;
use crate::cross_entropy::scaled;
use crate::deferral::Factored;
use crate::device::{Access, CpuKernel, Implementation, Kernels, Needs, Output, select};
use crate::raw::{DynTensor, Raw, any_rank, exactly, flat, widened};
use crate::shape::pieces;
use burn::module::{Module, list_param_ids};
use burn::tensor::Tensor;
use std::collections::HashSet;

const KERNELS: Kernels = Kernels::cpu_only("a gradient's norm");

impl Gradients {
    /// Scales the gradients of `module` so that their norm, taken over all of them together, is at most `max_norm`.
    /// It is PyTorch's `clip_grad_norm_`, where Burn's own clipping treats each tensor by itself.
    ///
    /// It returns the norm before clipping, and does not wait for the device.
    ///
    /// ```
    /// use burn::{nn::LinearConfig, prelude::*};
    ///
    /// let device = Device::flex().autodiff();
    /// let model = LinearConfig::new(3, 1).init(&device);
    /// let mut gradients = burn_lean::backward(model.forward(Tensor::<2>::ones([1, 3], &device)).sum(), &model);
    /// assert_eq!(gradients.clip_norm(1.0, &model).into_scalar::<f32>(), 2.0);
    /// let model = burn_lean::Optimizer::adam().step(1e-3, model, gradients);
    /// # assert_eq!(model.weight.dims(), [3, 1]);
    /// ```
    ///
    /// # Panics
    ///
    /// If `max_norm` is not above 0, no weight of `module` has a gradient here, or the gradients come from
    /// [`Optimizer::backward`](crate::Optimizer::backward), which has taken them in.
    pub fn clip_norm(&mut self, max_norm: f64, module: &impl Module) -> Tensor<1> {
        assert!(self.pending.is_none(), "{NOT_READABLE}");
        assert!(max_norm > 0.0, "the largest norm must be above 0, and is {max_norm}");
        // A weight that the module holds twice counts once.
        let (mut ids, mut seen) = (list_param_ids(module), HashSet::new());
        ids.retain(|id| seen.insert(*id));
        let (mut wholes, mut squares) = (self.take_whole(module), Vec::new());
        for id in &ids {
            let whole = wholes.get(id).cloned();
            let Some(deferred) = self.deferred.get(id) else {
                squares.extend(whole.map(sum_of_squares));
                continue;
            };
            let (whole, mut offset) = (whole.map(flat), 0);
            for block in deferred.blocks() {
                let len = block.shape().num_elements();
                let part = whole.clone().map(|whole| whole.narrow(0, offset, len));
                squares.push(sum_of_squares(part.into_iter().fold(flat(block), Tensor::add)));
                offset += len;
            }
        }
        assert!(!squares.is_empty(), "no weight of this module has a gradient to clip");
        let dtype = squares[0].dtype();
        let norm =
            Tensor::cat(squares.into_iter().map(|own| own.cast(dtype)).collect(), 0).sum().sqrt();
        let factor = ((norm.clone() + 1e-6).recip() * max_norm).clamp_max(1.0);
        for id in ids {
            if let Some(whole) = wholes.remove(&id) {
                wholes.insert(id, any_rank(times(whole.into_dispatch(), &factor)));
            }
            if let Some(gradient) = self.deferred.remove(&id) {
                self.deferred.insert(id, Box::new(Scaled { gradient, factor: factor.clone() }));
            }
        }
        self.put_whole(wholes, module);
        norm
    }
}

fn times(gradient: Raw, factor: &Tensor<1>) -> Raw {
    let dtype = any_rank(gradient.clone()).dtype();
    scaled(gradient, &half::cast(factor.clone(), dtype))
}

#[derive(Debug)]
struct Scaled {
    gradient: Box<dyn Factored>,
    factor: Tensor<1>,
}

impl Factored for Scaled {
    fn whole(&self) -> Raw {
        times(self.gradient.whole(), &self.factor)
    }

    fn factors(&self) -> Vec<Raw> {
        self.gradient.factors()
    }

    fn blocks(&self) -> Box<dyn Iterator<Item = Tensor<1>> + '_> {
        Box::new(
            self.gradient
                .blocks()
                .map(|block| any_rank(times(block.into_dispatch(), &self.factor))),
        )
    }
}

fn sum_of_squares(gradient: DynTensor) -> Tensor<1> {
    match select(&KERNELS, &gradient) {
        Implementation::Cpu => any_rank(SumOfSquares.launch_one([gradient.into_dispatch()])),
        _ => widened(gradient).square().sum(),
    }
}

/// Flex would make a copy for the squares.
struct SumOfSquares;

impl CpuKernel for SumOfSquares {
    fn needs(&self, _: &[Raw]) -> Needs {
        Needs { access: vec![Access::Packed], ..Output::floats(1).into() }
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [gradient] = exactly(inputs).map(Flat::packed);
        let of_piece = |values: &[f32]| f64::from(square_sum(values));
        let sum = pieces(gradient.len(), PIECE)
            .map(|piece| gradient.read(piece.start, piece.len(), of_piece))
            .sum();
        vec![Buffer::vector([sum].into_iter()).into_dispatch()]
    }
}

vectorized! {
    fn square_sum<'a, S>(simd, values: &'a [f32]) -> f32 {
        dot(simd, values, values)
    }
}
