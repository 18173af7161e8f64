//! The shapes of a convolution, always as three spatial axes.

use crate::device::gpu::windows::Taps;
use crate::shape::{three, volume};
use burn::tensor::ops::ConvOptions;
use std::ops::Range;

/// Keeps the arithmetic on positions from wrapping.
const MOST: usize = u32::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

impl Pass {
    /// An array with a value for each pass has them in this order.
    pub const ALL: [Self; 3] = [Self::Forward, Self::InputGradient, Self::WeightGradient];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    pub input: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// Zeros before the input. Negative in a part of a convolution that starts inside it.
    pub padding: isize,
    pub output: usize,
}

impl Axis {
    const FLAT: Self = Self { input: 1, kernel: 1, stride: 1, dilation: 1, padding: 0, output: 1 };

    /// Input positions under the kernel.
    pub fn span(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// Input positions under the kernel at all its positions, padding included.
    pub fn reach(&self) -> usize {
        (self.output - 1) * self.stride + self.span()
    }

    /// The padding, if as much after the input gives this number of outputs. Burn's backends take no other.
    pub fn symmetric_padding(&self) -> Option<usize> {
        usize::try_from(self.padding).ok().filter(|padding| {
            let room = (self.input + 2 * padding).checked_sub(self.span());
            room.is_some_and(|room| room / self.stride + 1 == self.output)
        })
    }

    pub fn only_outputs(self, outputs: &Range<usize>) -> Self {
        Self {
            padding: self.padding - (outputs.start * self.stride) as isize,
            output: outputs.len(),
            ..self
        }
    }

    pub fn only_taps(self, taps: &Range<usize>) -> Self {
        Self {
            padding: self.padding - (taps.start * self.dilation) as isize,
            kernel: taps.len(),
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Geometry {
    pub batch: usize,
    pub channels_in: usize,
    pub channels_out: usize,
    pub groups: usize,
    pub axes: [Axis; 3],
    /// The first of `axes` that the tensors really have.
    pub first_axis: usize,
}

impl Geometry {
    pub fn new<const N: usize>(
        input: &[usize],
        weight: &[usize],
        options: &ConvOptions<N>,
    ) -> Self {
        let groups = options.groups;
        assert!(
            (1..=3).contains(&N)
                && [input.len(), weight.len()] == [N + 2; 2]
                && !input.contains(&0)
                && !weight.contains(&0)
                && weight[1] * groups == input[1]
                && weight[0].is_multiple_of(groups),
            "the input {input:?} does not fit the weight {weight:?} in {groups} group(s)"
        );
        let (before, after) =
            (options.padding.map(|padding| padding.0), options.padding.map(|padding| padding.1));
        assert!(
            !options.stride.contains(&0)
                && !options.dilation.contains(&0)
                && [options.stride, options.dilation, before, after]
                    .as_flattened()
                    .iter()
                    .all(|size| *size <= MOST)
                && (0..N).all(|at| weight[2 + at]
                    .checked_mul(options.dilation[at])
                    .is_some_and(|span| span < isize::MAX as usize / 2)),
            "strides and dilations must be positive, and like the padding at most {MOST}: {options:?}"
        );
        let axes: [Axis; N] = std::array::from_fn(|at| {
            let (before, after) = options.padding[at];
            let mut axis = Axis {
                input: input[2 + at],
                kernel: weight[2 + at],
                stride: options.stride[at],
                dilation: options.dilation[at],
                padding: before as isize,
                output: 0,
            };
            let room = (before + axis.input + after).checked_sub(axis.span());
            let room = room.unwrap_or_else(|| {
                panic!("the kernel {weight:?} is longer than its input {input:?}")
            });
            axis.output = room / axis.stride + 1;
            axis
        });
        let [batch, channels_in, ..] = volume(input);
        let axes = three(&axes, Axis::FLAT);
        Self { batch, channels_in, channels_out: weight[0], groups, axes, first_axis: 3 - N }
    }

    pub fn input(&self) -> [usize; 5] {
        let [depth, height, width] = self.axes.map(|axis| axis.input);
        [self.batch, self.channels_in, depth, height, width]
    }

    pub fn output(&self) -> [usize; 5] {
        let [depth, height, width] = self.axes.map(|axis| axis.output);
        [self.batch, self.channels_out, depth, height, width]
    }

    pub fn weight(&self) -> [usize; 5] {
        let [depth, height, width] = self.axes.map(|axis| axis.kernel);
        [self.channels_out, self.channels_in / self.groups, depth, height, width]
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    /// One of this geometry's shapes with only the axes that its tensors have.
    pub fn dims(&self, volume: [usize; 5]) -> Vec<usize> {
        [&volume[..2], &volume[2 + self.first_axis..]].concat()
    }

    /// # Panics
    ///
    /// If this is a part that starts inside the input.
    pub fn window(&self) -> Taps {
        Taps {
            kernel: self.axes.map(|axis| axis.kernel),
            stride: self.axes.map(|axis| axis.stride),
            dilation: self.axes.map(|axis| axis.dilation),
            padding: self
                .axes
                .map(|axis| usize::try_from(axis.padding).expect("it starts at the input's start")),
        }
    }

    pub fn with_first_axis(mut self, change: impl FnOnce(Axis) -> Axis) -> Self {
        self.axes[self.first_axis] = change(self.axes[self.first_axis]);
        self
    }
}

/// A convolution, and the elements of scratch that each of its passes may borrow.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub geometry: Geometry,
    pub workspace: usize,
}
