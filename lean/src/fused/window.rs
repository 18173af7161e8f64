//! A pooling window, and pooling with it through Burn's 2D ops.

use crate::shape::{of_rank, three, volume};
use burn::tensor::{Tensor, module::max_pool2d, ops::MaxPoolOptions};

/// A pooling window over depth, height and width. Axes that a tensor lacks have size 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    pub kernel: [usize; 3],
    pub stride: [usize; 3],
    pub padding: [usize; 3],
}

impl Window {
    pub const NONE: Self = Self { kernel: [1; 3], stride: [1; 3], padding: [0; 3] };

    pub fn new(kernel: &[usize], stride: &[usize], padding: &[usize]) -> Self {
        let window =
            Self { kernel: three(kernel, 1), stride: three(stride, 1), padding: three(padding, 0) };
        let is_valid = |a: usize| {
            window.stride[a] > 0
                && window.kernel[a] > 0
                && window.kernel[a] / 2 >= window.padding[a]
        };
        assert!(
            (0..3).all(is_valid),
            "sizes must be positive, and padding at most half the kernel: {window:?}"
        );
        window
    }

    pub fn output(&self, input: [usize; 5]) -> [usize; 5] {
        let mut output = input;
        for axis in 0..3 {
            let room = (input[2 + axis] + 2 * self.padding[axis]).checked_sub(self.kernel[axis]);
            let room =
                room.unwrap_or_else(|| panic!("{self:?} is larger than its input {input:?}"));
            output[2 + axis] = room / self.stride[axis] + 1;
        }
        output
    }

    /// Pooling is separable: first within each plane, then across the planes. Gives each stage's
    /// input shape and its kernel, stride and padding, and leaves out a stage that does nothing.
    pub fn stages(&self, input: [usize; 5]) -> Vec<([usize; 4], [[usize; 2]; 3])> {
        let ([batch, channels, depth, height, width], output) = (input, self.output(input));
        let Self { kernel: k, stride: s, padding: p } = *self;
        let within = [[k[1], k[2]], [s[1], s[2]], [p[1], p[2]]];
        let across = [[k[0], 1], [s[0], 1], [p[0], 0]];
        let stages = [
            ([batch, channels * depth, height, width], within),
            ([batch, channels, depth, output[3] * output[4]], across),
        ];
        stages.into_iter().filter(|(_, stage)| *stage != [[1, 1], [1, 1], [0, 0]]).collect()
    }

    /// Max-pools with Burn's own ops.
    pub fn max<const D: usize>(&self, mut x: Tensor<D>) -> Tensor<D> {
        let input = volume(&x.dims());
        for (shape, [kernel, stride, padding]) in self.stages(input) {
            let options = MaxPoolOptions::new(kernel).with_stride(stride).with_padding(padding);
            let pooled = max_pool2d(x.reshape(shape), options);
            let mut flat = [1; D];
            flat[0] = pooled.shape().num_elements();
            x = pooled.reshape(flat);
        }
        x.reshape(of_rank::<_, D>(self.output(input)))
    }
}
