//! Burn pools and resizes in two dimensions only. This gives those ops one and three.

use super::prelude::*;

/// Runs a separable op in one to three dimensions through Burn's 2D form: within the planes, then
/// across them. `op` is given the spatial axes that its two stand for, and its output's size.
pub(super) fn by_planes(
    mut call: Call,
    op: impl Fn(Tensor<4>, [Option<usize>; 2], [usize; 2]) -> Tensor<4>,
) -> Floats {
    let x = call.floats();
    match (call.input, &call.output[2..]) {
        (&[batch, channels, len], &[out]) => cast(
            op(cast::<1, 3>(x).reshape([batch, channels, 1, len]), [None, Some(0)], [1, out])
                .reshape([batch, channels, out]),
        ),
        (&[batch, channels, depth, height, width], &[d, h, w]) => {
            let planes = op(
                cast::<1, 5>(x).reshape([batch, channels * depth, height, width]),
                [Some(1), Some(2)],
                [h, w],
            );
            cast(
                op(planes.reshape([batch, channels, depth, h * w]), [Some(0), None], [d, h * w])
                    .reshape([batch, channels, d, h, w]),
            )
        }
        (_, size) => cast(op(cast(x), [Some(0), Some(1)], array(size))),
    }
}
