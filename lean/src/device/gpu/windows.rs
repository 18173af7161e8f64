//! Which positions of an image a window covers, for pools and convolutions. A row is one position of one sample
//! in a channels-last tensor.

/// A window over depth, height and width. Kernels are compiled for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Taps {
    pub kernel: [usize; 3],
    pub stride: [usize; 3],
    pub dilation: [usize; 3],
    /// Before the input.
    pub padding: [usize; 3],
}

impl Taps {
    pub fn count(&self) -> usize {
        self.kernel.iter().product()
    }

    /// Whether a loop over the taps is short enough to unroll.
    pub fn are_few(&self) -> bool {
        self.count() <= 9
    }
}

#[cfg(feature = "cubecl")]
pub(crate) use kernels::{Extent, Position, extent, over_tap, under_tap};

#[cfg(feature = "cubecl")]
mod kernels {
    use super::Taps;
    use cubecl::prelude::*;
    use cubecl::std::FastDivmod;

    /// The spatial sizes of a tensor.
    #[derive(CubeLaunch, CubeType)]
    pub struct Extent {
        depth: usize,
        height: usize,
        width: usize,
        by_depth: FastDivmod<usize>,
        by_height: FastDivmod<usize>,
        by_width: FastDivmod<usize>,
    }

    pub fn extent([_, _, depth, height, width]: [usize; 5]) -> ExtentLaunch {
        ExtentLaunch::new(depth, height, width, depth, height, width)
    }

    #[derive(CubeType)]
    pub struct Position {
        pub sample: usize,
        depth: usize,
        height: usize,
        width: usize,
    }

    #[cube]
    impl Extent {
        pub fn position(&self, row: usize) -> Position {
            let (line, width) = self.by_width.div_mod(row);
            let (plane, height) = self.by_height.div_mod(line);
            let (sample, depth) = self.by_depth.div_mod(plane);
            Position { sample, depth, height, width }
        }

        /// Whether the position is inside, and if so its row.
        pub fn row(&self, at: &Position) -> (bool, usize) {
            let is_inside =
                at.depth < self.depth && at.height < self.height && at.width < self.width;
            let plane = at.sample * self.depth + at.depth;
            (is_inside, (plane * self.height + at.height) * self.width + at.width)
        }
    }

    /// How far a tap lies from the window's start along an axis.
    #[cube]
    fn offset(tap: usize, #[comptime] taps: Taps, #[comptime] axis: usize) -> usize {
        let inner = comptime!(taps.kernel[axis + 1..].iter().product::<usize>());
        tap / inner % comptime!(taps.kernel[axis]) * comptime!(taps.dilation[axis])
    }

    /// A place in the padding before the input wraps around, and so is outside like one after it.
    #[cube]
    fn input_place(
        output: usize,
        tap: usize,
        #[comptime] taps: Taps,
        #[comptime] axis: usize,
    ) -> usize {
        output * comptime!(taps.stride[axis]) + offset(tap, taps, axis)
            - comptime!(taps.padding[axis])
    }

    /// Whether a tap of the window at the output position `at` lies on the input, and if so on which row.
    #[cube]
    pub fn under_tap(
        input: &Extent,
        at: &Position,
        tap: usize,
        #[comptime] taps: Taps,
    ) -> (bool, usize) {
        input.row(&Position {
            sample: at.sample,
            depth: input_place(at.depth, tap, taps, 0usize),
            height: input_place(at.height, tap, taps, 1usize),
            width: input_place(at.width, tap, taps, 2usize),
        })
    }

    /// The inverse of [`input_place`], or `outside` if there is none.
    #[cube]
    fn output_place(
        input: usize,
        outside: usize,
        tap: usize,
        #[comptime] taps: Taps,
        #[comptime] axis: usize,
    ) -> usize {
        let (padded, offset) = (input + comptime!(taps.padding[axis]), offset(tap, taps, axis));
        let stride = comptime!(taps.stride[axis]);
        let place = (padded - offset) / stride;
        select(padded >= offset && place * stride + offset == padded, place, outside)
    }

    /// Whether some window has this tap on the input position `at`, and if so that window's row of the output.
    #[cube]
    pub fn over_tap(
        output: &Extent,
        at: &Position,
        tap: usize,
        #[comptime] taps: Taps,
    ) -> (bool, usize) {
        output.row(&Position {
            sample: at.sample,
            depth: output_place(at.depth, output.depth, tap, taps, 0usize),
            height: output_place(at.height, output.height, tap, taps, 1usize),
            width: output_place(at.width, output.width, tap, taps, 2usize),
        })
    }
}
