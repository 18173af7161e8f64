//! A convolution in half precision through the CPU's `f32` kernels, a slice at a time.

use super::{LONG_FILTER, Plan};
use crate::conv::geometry::{Geometry, Task};
use crate::conv::sliced::{self, Passes, Piece};
use crate::cpu::halves::{cast, widened};
use crate::shape::elements;
use burn::tensor::{DType, Tensor};

/// What a slice takes with its copies in `f32`, over what the backend's own kernel would.
const COPIES: usize = 5;
/// Bytes. The slices are small already.
const WORKSPACE: usize = 1 << 20;

pub(super) struct Widened;

fn activations(geometry: &Geometry) -> usize {
    elements(geometry.input()) + elements(geometry.output())
}

/// Each slice copies the whole weight.
pub(super) fn pays(geometry: &Geometry) -> bool {
    geometry.taps() < LONG_FILTER && 32 * elements(geometry.weight()) <= activations(geometry)
}

/// With slices of at most an eighth of the tensors. Nothing is unfolded, so the room for that is added.
pub(super) fn narrower(Task { geometry, workspace }: Task) -> Task {
    let own = (workspace / COPIES).min((activations(&geometry) / 8).max(1 << 15));
    let unfolded = elements(geometry.output()) / geometry.channels_out
        * geometry.channels_in
        * geometry.taps();
    Task {
        geometry,
        workspace: (own as f64 * (1.0 + unfolded as f64 / activations(&geometry) as f64)) as usize,
    }
}

pub(super) fn scratch(task: &Task) -> usize {
    COPIES * (activations(&task.geometry) as f64 * sliced::largest_share(task)) as usize
}

fn plan(piece: &Piece) -> Plan {
    Plan::by_shape(piece.own_geometry(), WORKSPACE, DType::F32, true)
}

impl<const D: usize> Passes<D> for Widened {
    fn forward(
        &self,
        piece: &Piece,
        x: Tensor<D>,
        weight: Tensor<D>,
        bias: Option<Tensor<1>>,
    ) -> Tensor<D> {
        let dtype = x.dtype();
        let y = plan(piece).forward(&widened(x), &widened(weight), bias.map(widened).as_ref());
        cast(y, dtype)
    }

    fn input_gradient(&self, piece: &Piece, weight: Tensor<D>, gradient: Tensor<D>) -> Tensor<D> {
        let (plan, dtype) = (plan(piece), gradient.dtype());
        let gradient = plan.prepare(widened(gradient));
        let of_x = plan.input_gradient(&widened(weight), &gradient);
        drop(gradient);
        cast(of_x, dtype)
    }

    fn weight_gradient(&self, piece: &Piece, x: Tensor<D>, gradient: Tensor<D>) -> Tensor<D> {
        let (plan, dtype) = (plan(piece), gradient.dtype());
        let gradient = plan.prepare(widened(gradient));
        cast(plan.weight_gradient(&widened(x), &gradient), dtype)
    }
}
