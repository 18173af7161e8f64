//! Which parts of the fused op a kernel is compiled for, and how both passes compute a window's value.

use crate::activation::Activation;
use crate::device::gpu::{columns::Columns, windows::Taps, words};
use crate::fused::window::Window;

/// Which values share a mean and a variance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Grouping {
    pub is_per_sample: bool,
    /// How many neighbouring channels.
    pub channels: usize,
}

impl Grouping {
    pub const BATCH: Self = Self { is_per_sample: false, channels: 1 };

    /// A tensor of this shape as one matrix of positions and channels for each set of statistics.
    pub(super) fn columns(&self, [batch, channels, depth, height, width]: [usize; 5]) -> Columns {
        let sets = if self.is_per_sample { batch } else { 1 };
        Columns::new(sets, batch / sets * depth * height * width, channels)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    pub(super) has_norm: bool,
    /// Whether the statistics come from the input, and so have a gradient.
    pub(super) uses_input: bool,
    pub(super) grouping: Grouping,
    pub(super) window: Window,
    pub(super) activation: Option<Activation>,
}

impl Form {
    /// `norm` is `Some(true)` for a batch norm that uses the batch's statistics.
    pub fn new(norm: Option<bool>, window: Window, activation: Option<Activation>) -> Self {
        Self {
            has_norm: norm.is_some(),
            uses_input: norm == Some(true),
            grouping: Grouping::BATCH,
            window,
            activation,
        }
    }

    /// A norm and nothing else.
    pub fn normalising(grouping: Grouping) -> Self {
        Self { grouping, ..Self::new(Some(true), Window::NONE, None) }
    }

    pub(super) fn taps(&self) -> Taps {
        let Window { kernel, stride, padding } = self.window;
        Taps { kernel, stride, padding, dilation: [1; 3] }
    }

    /// Whether the windows touch but do not overlap. Then one thread can own a window's inputs and overwrite them.
    pub(super) fn is_tiling(&self) -> bool {
        self.window.kernel == self.window.stride && self.window.padding == [0; 3]
    }

    /// The bytes of workspace in the forward and the backward pass.
    pub fn workspace(&self, input: [usize; 5]) -> [u64; 2] {
        let output = self.window.output(input);
        let [of_input, of_output] = [input, output].map(|dims| self.grouping.columns(dims));
        let choices = if self.is_tiling() { 0 } else { output.iter().product() };
        let sums = 2 * (of_output.partial_sums() + of_output.sets * of_output.width);
        let with_norm = |count: usize| if self.has_norm { count } else { 0 };
        [with_norm(3 * of_input.partial_sums()), with_norm(sums) + choices].map(words)
    }
}

#[cfg(feature = "cubecl")]
pub(super) use kernels::{Affine, affine, choose};

#[cfg(feature = "cubecl")]
mod kernels {
    use super::Form;
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::windows::{Extent, Position, under_tap};

    /// The norm of one vector of channels.
    #[derive(CubeType)]
    pub struct Affine<N: Size> {
        pub mean: Vector<f32, N>,
        pub inverse: Vector<f32, N>,
        pub gamma: Vector<f32, N>,
        pub beta: Vector<f32, N>,
    }

    /// With no coefficients it is the identity.
    #[cube]
    pub fn affine<N: Size>(
        coefficients: &Sequence<LinearView<'_, Vector<f32, N>>>,
        at: usize,
    ) -> Affine<N> {
        if comptime!(coefficients.len() > 0) {
            let len = coefficients[0].shape() / 4;
            Affine::<N> {
                mean: coefficients[0].read(at),
                inverse: coefficients[0].read(len + at),
                gamma: coefficients[0].read(2 * len + at),
                beta: coefficients[0].read(3 * len + at),
            }
        } else {
            Affine::<N> {
                mean: Vector::zeroed(),
                inverse: Vector::new(1.0f32),
                gamma: Vector::new(1.0f32),
                beta: Vector::zeroed(),
            }
        }
    }

    /// The first maximum of a window.
    #[derive(CubeType)]
    pub struct Choice<N: Size> {
        pub tap: Vector<u32, N>,
        /// The input there, with the mean and the deviation taken out.
        pub normalised: Vector<f32, N>,
        /// The norm's output there.
        pub value: Vector<f32, N>,
    }

    #[cube]
    pub fn choose<F: Float, N: Size>(
        x: &LinearView<'_, Vector<F, N>>,
        norm: &Affine<N>,
        input: &Extent,
        at: &Position,
        vectors: usize,
        column: usize,
        #[comptime] form: Form,
    ) -> Choice<N> {
        let taps = comptime!(form.taps());
        let are_few = comptime!(taps.are_few());
        let mut best_tap = Vector::<u32, N>::zeroed();
        let mut best_normalised = Vector::<f32, N>::zeroed();
        let mut is_first = true;
        #[unroll(are_few)]
        for tap in 0..comptime!(taps.count()) {
            let (is_inside, row) = under_tap(input, at, tap, taps);
            if is_inside {
                let normalised = (Vector::<f32, N>::cast_from(x.read(row * vectors + column))
                    - norm.mean)
                    * norm.inverse;
                let value = normalised * norm.gamma + norm.beta;
                // Computing this again saves the registers that would keep it.
                let best = best_normalised * norm.gamma + norm.beta;
                // A NaN wins, so that a diverged training shows.
                let wins =
                    value.greater_than(&best).or(value.not_equal(&value)).or(Vector::new(is_first));
                best_tap = select_many(wins, Vector::new(u32::cast_from(tap)), best_tap);
                best_normalised = select_many(wins, normalised, best_normalised);
                is_first = false;
            }
        }
        let value = best_normalised * norm.gamma + norm.beta;
        Choice::<N> { tap: best_tap, normalised: best_normalised, value }
    }
}
