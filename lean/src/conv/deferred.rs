//! A weight gradient kept as its two factors, and computed block by block.

use super::algorithm::{Algorithm, Plan};
use super::geometry::{Geometry, Pass};
use crate::deferral::Factored;
use crate::device;
use crate::raw::{Raw, any_rank};
use crate::shape::{elements, pieces};
use burn::tensor::Tensor;
use std::ops::Range;

/// On the CPU, a block of a long filter that stays in cache until the optimizer has read it.
const CACHED_BLOCK: usize = 1 << 18;

/// Output channels, input channels, and taps along the first axis: contiguous in the weight.
type Block = [Range<usize>; 3];

#[derive(Debug)]
pub(super) struct Deferred {
    plan: Plan,
    input: Raw,
    output_gradient: Raw,
    /// [`Self::of_block`] at the tensors' rank.
    compute: fn(&Self, Block) -> Raw,
}

impl Deferred {
    pub(super) fn new<const D: usize>(plan: Plan, input: Tensor<D>, gradient: Tensor<D>) -> Self {
        let (input, output_gradient) = (input.into_dispatch(), gradient.into_dispatch());
        Self { plan, input, output_gradient, compute: Self::of_block::<D> }
    }

    fn ranges(&self) -> impl Iterator<Item = Block> + use<> {
        let Plan { geometry, algorithms, workspace, .. } = self.plan;
        let is_long = algorithms[Pass::WeightGradient as usize] == Algorithm::Long;
        let size = match (is_long, self.plan.is_f32_on_cpu()) {
            (true, true) => CACHED_BLOCK.min(workspace),
            // The portable update copies each block a few times.
            (true, false) => (workspace / 4).min(elements(geometry.weight()).div_ceil(10)),
            (false, _) => workspace / 4,
        };
        let (inputs, taps) = (geometry.channels_in, geometry.axes[geometry.first_axis].kernel);
        let per_output = inputs * geometry.taps();
        // Whole groups of 64 output channels fill the CPU kernel's registers.
        let outputs = size / per_output;
        let outputs = if outputs > 64 { outputs / 64 * 64 } else { outputs };
        let (inputs_at_once, taps_at_once) = match is_long && per_output > size {
            true => (size / taps, size),
            false => (inputs, taps),
        };
        pieces(geometry.channels_out, outputs).flat_map(move |outputs| {
            pieces(inputs, inputs_at_once).flat_map(move |inputs| {
                let outputs = outputs.clone();
                pieces(taps, taps_at_once).map(move |taps| [outputs.clone(), inputs.clone(), taps])
            })
        })
    }

    fn of_block<const D: usize>(&self, [outputs, inputs, taps]: Block) -> Raw {
        let geometry = Geometry {
            channels_in: inputs.len(),
            channels_out: outputs.len(),
            ..self.plan.geometry.with_first_axis(|axis| axis.only_taps(&taps))
        };
        let input = Tensor::<D>::from_dispatch(self.input.clone());
        // Narrowing a GPU tensor copies it, so only the stretch under these taps is taken.
        let (input, geometry) = super::portable::sliced::needed_part(input, inputs, geometry);
        let gradient =
            Tensor::<D>::from_dispatch(self.output_gradient.clone()).slice_dim(1, outputs);
        Plan { geometry, ..self.plan }.weight_gradient(&input, &gradient).into_dispatch()
    }
}

impl Factored for Deferred {
    fn factors(&self) -> Vec<Raw> {
        vec![self.input.clone(), self.output_gradient.clone()]
    }

    fn whole(&self) -> Raw {
        let geometry = &self.plan.geometry;
        let taps = geometry.axes[geometry.first_axis].kernel;
        (self.compute)(self, [0..geometry.channels_out, 0..geometry.channels_in, 0..taps])
    }

    fn blocks(&self) -> Box<dyn Iterator<Item = Tensor<1>> + '_> {
        let device = any_rank(self.input.clone()).device();
        Box::new(
            device::rounds(&device, self.ranges())
                .map(|block| any_rank((self.compute)(self, block))),
        )
    }
}
