//! A convolution's algorithms, and its three passes: forward, the input's gradient, the weight's gradient.

mod choice;
mod widened;

use super::geometry::{Geometry, Task};
use super::{cpu, long, sliced};
use crate::channelwise::{Channelwise, piece};
use crate::cpu::flat::{Flat, rewriting};
use crate::cpu::{sums::channel_sums, view::channels_last};
use crate::device::{self, Access, Needs, Output, Storage};
use crate::shape::{elements, of_rank};
use burn::tensor::Tensor;

/// From this many taps on, a 1D filter is handled as a product along its length. Burn's autotune
/// launches about 22 kernels per tap for a weight gradient, and the CPU kernels copy whole filters.
const LONG_FILTER: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Algorithm {
    /// The backend's own kernels, on slices that fit the workspace.
    Sliced,
    /// Matrix products over blocks of the filter's taps.
    Long,
    /// CPU: a matrix product that reads overlapping rows in place.
    Direct,
    /// CPU: a quarter of the multiplications, for 3×3 planes.
    Winograd,
    /// CPU: vectors of positions, for groups of few channels.
    Planar,
    /// CPU: one filter for each channel.
    Depthwise,
    /// CPU, in half precision: one of the above on slices in `f32`.
    Widened,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub geometry: Geometry,
    /// Of each pass.
    pub algorithms: [Algorithm; 3],
    /// In elements.
    pub workspace: usize,
    pub element_size: usize,
    pub is_tuned: bool,
}

impl Plan {
    /// Bytes that a pass borrows.
    pub fn scratch(&self, pass: usize) -> usize {
        let (geometry, workspace) = (&self.geometry, self.workspace);
        let elements = match self.algorithms[pass] {
            Algorithm::Sliced => sliced::scratch(&self.task()),
            Algorithm::Widened => widened::scratch(&self.task(), pass),
            Algorithm::Long if self.is_tuned_long() && pass != 1 => 0,
            Algorithm::Long => long::scratch(&self.task()),
            Algorithm::Direct => cpu::direct::scratch(geometry, workspace, pass),
            Algorithm::Planar => cpu::planar::scratch(geometry, workspace, pass),
            Algorithm::Depthwise => cpu::depthwise::scratch(geometry, workspace, pass),
            Algorithm::Winograd => cpu::winograd::scratch(geometry, workspace, pass),
        };
        elements * self.element_size
    }

    /// Then all its passes are.
    fn is_widened(&self) -> bool {
        self.algorithms[0] == Algorithm::Widened
    }

    fn is_tuned_long(&self) -> bool {
        self.is_tuned && self.geometry.axes[2].dilation == 1
    }

    fn task(&self) -> Task {
        Task { geometry: self.geometry, workspace: self.workspace }
    }

    /// Whether the CPU's kernels do the work, in whatever type.
    fn is_by_channel(&self) -> bool {
        self.is_tuned || self.is_widened()
    }

    /// Runs the CPU kernel of a pass.
    fn launch<const D: usize>(
        &self,
        pass: usize,
        operands: [(&Tensor<D>, Access); 2],
        kernel: impl FnOnce() -> Tensor<D>,
    ) -> Tensor<D> {
        let needs = || {
            let dims = [Geometry::output, Geometry::input, Geometry::weight][pass](&self.geometry);
            let is_by_channel = pass < 2 && self.algorithms[pass] != Algorithm::Long;
            let storage = if is_by_channel { Storage::ChannelsLast } else { Storage::RowMajor };
            Needs {
                access: operands.map(|(_, access)| access).to_vec(),
                scratch: self.scratch(pass) as u64,
                ..Output::new(&of_rank::<_, D>(dims), storage).into()
            }
        };
        let inputs = operands.map(|(operand, _)| operand.clone().into_dispatch()).to_vec();
        Tensor::from_dispatch(
            device::launch_many(inputs, needs, |_| vec![kernel().into_dispatch()]).remove(0),
        )
    }

    /// Whether the weight's gradient is larger than what must be kept to compute it later.
    /// An input that is not an activation is the caller's, and stays alive anyway.
    pub fn is_worth_deferring(&self, is_activation: bool) -> bool {
        let Geometry { groups, .. } = self.geometry;
        let input = if is_activation { elements(self.geometry.input()) } else { 0 };
        groups == 1 && input + elements(self.geometry.output()) < elements(self.geometry.weight())
    }

    pub fn forward<const D: usize>(
        &self,
        x: &Tensor<D>,
        weight: &Tensor<D>,
        bias: Option<&Tensor<1>>,
    ) -> Tensor<D> {
        let Self { geometry, workspace, .. } = self;
        let tuned = [(x, Access::AnyLayout), (weight, Access::RowMajor)];
        match self.algorithms[0] {
            Algorithm::Sliced => sliced::forward(&self.task(), x, weight, bias),
            Algorithm::Widened => widened::forward(&self.task(), x, weight, bias),
            Algorithm::Long if self.is_tuned_long() => {
                let lines = [x, weight].map(|operand| (operand, Access::Lines));
                self.launch(0, lines, || cpu::long::forward(geometry, x, weight, bias))
            }
            Algorithm::Long => long::forward(&self.task(), x, weight, bias),
            Algorithm::Direct => self
                .launch(0, tuned, || cpu::direct::forward(geometry, *workspace, x, weight, bias)),
            Algorithm::Planar => self
                .launch(0, tuned, || cpu::planar::forward(geometry, *workspace, x, weight, bias)),
            Algorithm::Depthwise => self.launch(0, tuned, || {
                cpu::depthwise::forward(geometry, *workspace, x, weight, bias)
            }),
            Algorithm::Winograd => self
                .launch(0, tuned, || cpu::winograd::forward(geometry, *workspace, x, weight, bias)),
        }
    }

    /// Lays the output's gradient out once for the passes that read it.
    pub fn prepare<const D: usize>(&self, gradient: Tensor<D>) -> Tensor<D> {
        if self.is_by_channel() { channels_last(gradient) } else { gradient }
    }

    pub fn add_bias<const D: usize>(&self, y: Tensor<D>, bias: Tensor<1>) -> Tensor<D> {
        if !self.is_by_channel() || self.algorithms[1] == Algorithm::Long {
            return y + bias.unsqueeze::<D>().swap_dims(1, D - 1);
        }
        let (dims, dtype, inputs) =
            (y.dims(), y.dtype(), [y.into_dispatch(), bias.into_dispatch()]);
        let needs = || rewriting(0, &dims, &[Access::Packed], dtype);
        Tensor::from_dispatch(device::launch_one(inputs, needs, |[y, bias]| {
            let bias = Flat::row_major(bias).all().to_vec();
            let of = Channelwise::new([vec![0.0; dims[1]], vec![1.0; dims[1]], bias], None);
            Flat::stored(y, Storage::ChannelsLast)
                .rewrite(piece(dims[1]), |_, y| of.forward(y, &[]))
        }))
    }

    pub fn bias_gradient<const D: usize>(&self, gradient: &Tensor<D>) -> Tensor<1> {
        if self.is_by_channel() {
            return channel_sums(gradient);
        }
        let others: Vec<usize> = (0..D).filter(|axis| *axis != 1).collect();
        gradient.clone().sum_dims(&others).reshape([gradient.dims()[1]])
    }

    pub fn input_gradient<const D: usize>(
        &self,
        weight: &Tensor<D>,
        gradient: &Tensor<D>,
    ) -> Tensor<D> {
        let Self { geometry, workspace, .. } = self;
        let tuned = [(weight, Access::RowMajor), (gradient, Access::AnyLayout)];
        match self.algorithms[1] {
            Algorithm::Sliced => sliced::input_gradient(&self.task(), weight, gradient),
            Algorithm::Widened => widened::input_gradient(&self.task(), weight, gradient),
            Algorithm::Long => long::input_gradient(&self.task(), weight, gradient),
            Algorithm::Direct => self.launch(1, tuned, || {
                cpu::direct::input_gradient(geometry, *workspace, weight, gradient)
            }),
            Algorithm::Planar => self.launch(1, tuned, || {
                cpu::planar::input_gradient(geometry, *workspace, weight, gradient)
            }),
            Algorithm::Depthwise => self.launch(1, tuned, || {
                cpu::depthwise::input_gradient(geometry, *workspace, weight, gradient)
            }),
            Algorithm::Winograd => self.launch(1, tuned, || {
                cpu::winograd::input_gradient(geometry, *workspace, weight, gradient)
            }),
        }
    }

    pub fn weight_gradient<const D: usize>(
        &self,
        x: &Tensor<D>,
        gradient: &Tensor<D>,
    ) -> Tensor<D> {
        let Self { geometry, workspace, .. } = self;
        let tuned = [x, gradient].map(|operand| (operand, Access::AnyLayout));
        match self.algorithms[2] {
            Algorithm::Sliced => sliced::weight_gradient(&self.task(), x, gradient),
            Algorithm::Widened => widened::weight_gradient(&self.task(), x, gradient),
            Algorithm::Long if self.is_tuned_long() => {
                self.launch(2, [(x, Access::Lines), tuned[1]], || {
                    cpu::long::weight_gradient(geometry, x, gradient)
                })
            }
            Algorithm::Long => long::weight_gradient(&self.task(), x, gradient),
            Algorithm::Direct => self.launch(2, tuned, || {
                cpu::direct::weight_gradient(geometry, *workspace, x, gradient)
            }),
            Algorithm::Planar => self.launch(2, tuned, || {
                cpu::planar::weight_gradient(geometry, *workspace, x, gradient)
            }),
            Algorithm::Depthwise => self.launch(2, tuned, || {
                cpu::depthwise::weight_gradient(geometry, *workspace, x, gradient)
            }),
            Algorithm::Winograd => self.launch(2, tuned, || {
                cpu::winograd::weight_gradient(geometry, *workspace, x, gradient)
            }),
        }
    }
}
