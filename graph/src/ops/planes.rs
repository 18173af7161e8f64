//! Burn pools and resizes in two dimensions only. This gives those ops one and three.

use super::prelude::*;
use burn_lean::resample::{Map, resample};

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

/// [`by_planes`] as Rust. `op` is given its input and its output's size as expressions.
pub(super) fn in_rust(
    call: &mut Rust,
    op: impl Fn(&str, [Option<usize>; 2], String) -> String,
) -> String {
    let size =
        |of: fn(&[Size]) -> [Size; 2]| call.of_shapes(|dims| format!("{:?}", of(&dims[1][2..])));
    match call.output().len() {
        3 => {
            op("$0.unsqueeze_dim::<4>(2)", [None, Some(0)], size(|y| [1.into(), y[0]]))
                + ".squeeze_dim::<3>(2)"
        }
        4 => op("$0", [Some(0), Some(1)], size(array)),
        _ => {
            let within = op("x", [Some(1), Some(2)], size(|y| [y[1], y[2]]));
            let across = op("x", [Some(0), None], size(|y| [y[0], y[1] * y[2]]));
            call.helper(BY_PLANES);
            format!("by_planes($0, |x| {within}, |x| {across})")
                .replace("|x| x", "std::convert::identity")
        }
    }
}

/// [`resampled`] as Rust, with an expression for each axis's map. `otherwise` is the op's line without the library.
pub(super) fn resampled_in_rust(
    call: &Rust,
    map: impl Fn(usize) -> Map,
    otherwise: String,
) -> String {
    let maps = Vec::from_iter(
        (0..call.output().len() - 2).map(|axis| format!("burn_lean::layout::Map::{:?}", map(axis))),
    );
    let function = if otherwise == "$0" {
        "std::convert::identity".to_owned()
    } else {
        format!("|x| {}", otherwise.replace("$0", "x"))
    };
    call.either(
        otherwise,
        format!(
            "burn_lean::layout::resample($0, &[{}], {}, {function})",
            maps.join(", "),
            call.shape()
        ),
    )
}

const BY_PLANES: &str = "
/// Burn pools and resizes only planes: first within each, and then across them.
fn by_planes(x: Tensor<5>, within: impl Fn(Tensor<4>) -> Tensor<4>, across: impl Fn(Tensor<4>) -> Tensor<4>) -> Tensor<5> {
    let [batch, channels, depth, height, width] = x.dims();
    let x = within(x.reshape([batch, channels * depth, height, width]));
    let [_, _, height, width] = x.dims();
    let x = across(x.reshape([batch, channels, depth, height * width]));
    let depth = x.dims()[2];
    x.reshape([batch, channels, depth, height, width])
}";

/// The lean form of a linear op, which has a map for each spatial axis. Where the library's kernel
/// does not take the input, it is `otherwise`.
pub(super) fn resampled<'a>(
    maps: impl Fn(usize) -> Map + 'a,
    otherwise: impl Fn(Call) -> Vec<Any> + 'a,
) -> Lean<'a> {
    Lean::Piece(
        "",
        Box::new(move |mut call| {
            let maps = Vec::from_iter((0..call.input.len() - 2).map(&maps));
            match resample(call.floats(), &maps, call.output) {
                Ok(y) => vec![y.into()],
                Err(x) => otherwise(Call { inputs: vec![x.into()], ..call }),
            }
        }),
    )
}
