//! Chooses a convolution's algorithm, and runs its three passes.

mod widened;

use super::geometry::{Axis, Geometry, Task};
use super::sliced::{self, Native, Passes};
use super::{cpu, long};
use crate::cpu::{sums::channel_sums, view::channels_last};
use crate::device::{self, Access, Needs, Output, Storage};
use crate::shape::{elements, of_rank};
use burn::tensor::{DType, Tensor};
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Instant;
use widened::Widened;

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
    /// CPU: one filter for each channel.
    Depthwise,
    /// CPU, in half precision: one of the above on slices in `f32`.
    Widened,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub geometry: Geometry,
    pub algorithm: Algorithm,
    /// In elements.
    pub workspace: usize,
    pub element_size: usize,
    pub is_tuned: bool,
}

impl Plan {
    pub fn by_shape(geometry: Geometry, bytes: usize, dtype: DType, is_on_cpu: bool) -> Self {
        let is_tuned = is_on_cpu && dtype == DType::F32;
        let (element_size, workspace) = (dtype.size(), bytes / dtype.size());
        let plan =
            Self { geometry, algorithm: Algorithm::Sliced, workspace, element_size, is_tuned };
        if is_on_cpu && element_size == 2 && widened::pays(&geometry) {
            return Self { algorithm: Algorithm::Widened, ..plan };
        }
        let is_preferred = |plan: &Self| match plan.algorithm {
            Algorithm::Long => geometry.taps() >= LONG_FILTER,
            Algorithm::Winograd => cpu::winograd::pays(&geometry),
            _ => true,
        };
        let preferred = || plan.candidates().filter(is_preferred);
        preferred()
            .find(Self::fits)
            .or_else(|| preferred().min_by_key(Self::most_scratch))
            .unwrap_or(plan)
    }

    /// The algorithms that can compute this convolution, the usually fastest first.
    fn candidates(self) -> impl Iterator<Item = Self> {
        let Self { geometry, is_tuned, .. } = self;
        let is_1d = geometry.first_axis == 2 && geometry.groups == 1;
        let is_long = is_1d && geometry.taps() >= LONG_FILTER;
        // Packing a long filter pays where many positions use it. Its dot products cannot skip inputs.
        let Axis { output, dilation, .. } = geometry.axes[2];
        let is_reused = dilation > 1 || geometry.batch * output >= 64;
        let able = [
            (Algorithm::Depthwise, is_tuned && cpu::depthwise::supports(&geometry)),
            (Algorithm::Direct, is_tuned && is_long && is_reused),
            (Algorithm::Long, is_1d),
            (Algorithm::Winograd, is_tuned && cpu::winograd::supports(&geometry)),
            (Algorithm::Direct, is_tuned && !is_long),
            (Algorithm::Sliced, !is_tuned && !is_long),
        ];
        able.into_iter()
            .filter(|(_, able)| *able)
            .map(move |(algorithm, _)| Self { algorithm, ..self })
    }

    fn most_scratch(&self) -> usize {
        self.scratch().into_iter().max().unwrap_or(0)
    }

    fn fits(&self) -> bool {
        self.most_scratch() <= self.workspace * self.element_size
    }

    /// The candidate with the fastest forward pass and weight gradient.
    pub fn fastest<const D: usize>(self, x: &Tensor<D>, weight: &Tensor<D>) -> Self {
        static WINNERS: LazyLock<Mutex<HashMap<Plan, Plan>>> = LazyLock::new(Mutex::default);
        let time = |plan: &Self| {
            let run = |_| {
                // A device that has failed reports it at the caller's next read.
                let _ = x.device().sync();
                let started = Instant::now();
                let _gradient = plan.weight_gradient(x, &plan.forward(x, weight, None));
                let _ = x.device().sync();
                started.elapsed()
            };
            // The first run may compile kernels.
            (0..2).map(run).min()
        };
        let mut winners = WINNERS.lock().unwrap_or_else(PoisonError::into_inner);
        *winners.entry(self).or_insert_with(|| {
            let fitting: Vec<Self> = self.candidates().filter(Self::fits).collect();
            if fitting.len() < 2 {
                self
            } else {
                fitting.into_iter().min_by_key(time).unwrap_or(self)
            }
        })
    }

    /// Bytes borrowed by the forward pass, the input's gradient and the weight's gradient.
    pub fn scratch(&self) -> [usize; 3] {
        let elements = match self.algorithm {
            Algorithm::Sliced => [sliced::scratch(&self.task()); 3],
            Algorithm::Widened => [widened::scratch(&self.task()); 3],
            Algorithm::Long if self.is_tuned_long() => [0, long::scratch(&self.task()), 0],
            Algorithm::Long => [long::scratch(&self.task()); 3],
            Algorithm::Direct => cpu::direct::scratch(&self.geometry, self.workspace),
            Algorithm::Depthwise => cpu::depthwise::scratch(&self.geometry, self.workspace),
            Algorithm::Winograd => cpu::winograd::scratch(&self.geometry, self.workspace),
        };
        elements.map(|elements| elements * self.element_size)
    }

    fn is_tuned_long(&self) -> bool {
        self.is_tuned && self.geometry.axes[2].dilation == 1
    }

    fn task(&self) -> Task {
        let task = Task { geometry: self.geometry, workspace: self.workspace };
        if self.algorithm == Algorithm::Widened { widened::narrower(task) } else { task }
    }

    fn passes<const D: usize>(&self) -> &dyn Passes<D> {
        if self.algorithm == Algorithm::Widened { &Widened } else { &Native }
    }

    /// Runs the CPU kernel of a pass, numbered as in [`Self::scratch`].
    fn launch<const D: usize>(
        &self,
        pass: usize,
        operands: [(&Tensor<D>, Access); 2],
        kernel: impl FnOnce() -> Tensor<D>,
    ) -> Tensor<D> {
        let needs = || {
            let dims = [Geometry::output, Geometry::input, Geometry::weight][pass](&self.geometry);
            let is_by_channel = pass < 2 && self.algorithm != Algorithm::Long;
            let storage = if is_by_channel { Storage::ChannelsLast } else { Storage::RowMajor };
            Needs {
                access: operands.map(|(_, access)| access).to_vec(),
                scratch: self.scratch()[pass] as u64,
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
        match self.algorithm {
            Algorithm::Sliced | Algorithm::Widened => {
                sliced::forward(&self.task(), self.passes(), x, weight, bias)
            }
            Algorithm::Long if self.is_tuned_long() => {
                let lines = [x, weight].map(|operand| (operand, Access::Lines));
                self.launch(0, lines, || cpu::long::forward(geometry, x, weight, bias))
            }
            Algorithm::Long => long::forward(&self.task(), x, weight, bias),
            Algorithm::Direct => self
                .launch(0, tuned, || cpu::direct::forward(geometry, *workspace, x, weight, bias)),
            Algorithm::Depthwise => self.launch(0, tuned, || {
                cpu::depthwise::forward(geometry, *workspace, x, weight, bias)
            }),
            Algorithm::Winograd => self
                .launch(0, tuned, || cpu::winograd::forward(geometry, *workspace, x, weight, bias)),
        }
    }

    /// Lays the output's gradient out once for the passes that read it.
    pub fn prepare<const D: usize>(&self, gradient: Tensor<D>) -> Tensor<D> {
        if self.is_tuned { channels_last(gradient) } else { gradient }
    }

    pub fn add_bias<const D: usize>(&self, y: Tensor<D>, bias: Tensor<1>) -> Tensor<D> {
        // The backend adds in place, and fast, only along the axis that is last in memory.
        match self.is_tuned {
            true => (y.movedim(1, D - 1) + bias.unsqueeze()).movedim(D - 1, 1),
            false => y + bias.unsqueeze::<D>().swap_dims(1, D - 1),
        }
    }

    pub fn bias_gradient<const D: usize>(&self, gradient: &Tensor<D>) -> Tensor<1> {
        if self.is_tuned {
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
        match self.algorithm {
            Algorithm::Sliced | Algorithm::Widened => {
                sliced::input_gradient(&self.task(), self.passes(), weight, gradient)
            }
            Algorithm::Long => long::input_gradient(&self.task(), weight, gradient),
            Algorithm::Direct => self.launch(1, tuned, || {
                cpu::direct::input_gradient(geometry, *workspace, weight, gradient)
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
        match self.algorithm {
            Algorithm::Sliced | Algorithm::Widened => {
                sliced::weight_gradient(&self.task(), self.passes(), x, gradient)
            }
            Algorithm::Long if self.is_tuned_long() => {
                self.launch(2, [(x, Access::Lines), tuned[1]], || {
                    cpu::long::weight_gradient(geometry, x, gradient)
                })
            }
            Algorithm::Long => long::weight_gradient(&self.task(), x, gradient),
            Algorithm::Direct => self.launch(2, tuned, || {
                cpu::direct::weight_gradient(geometry, *workspace, x, gradient)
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
