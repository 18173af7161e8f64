//! The other ops, in the places where backends go wrong: on views, with broadcasts, and in chains that fuse.

use super::growing::{Growing, Step};
use super::usual::{ACTIVATIONS, RARER_FUNCTIONS, as_sequence};

pub const STEPS: &[Step] = &[
    (6, view),
    (4, broadcast),
    (3, chain),
    (2, of_positive_values),
    (2, stepped),
    (3, along_an_axis),
    (2, masked),
    (2, indexed),
    (2, matmul),
    (2, of_images),
    (1, of_tokens),
    (2, of_parts),
    (2, scattered),
];

fn op(name: &str) -> String {
    format!("op = {name:?}")
}

/// The present shape with some axes of size 1.
fn narrower(net: &mut Growing) -> Vec<usize> {
    net.shape.clone().into_iter().map(|size| if net.chance(0.5) { 1 } else { size }).collect()
}

fn view(net: &mut Growing) {
    let (axis, mut axes, mut shape) =
        (net.axis(), Vec::from_iter(0..net.shape.len()), net.shape.clone());
    let layer = match net.rng.u8(..6) {
        0 | 1 => {
            net.rng.shuffle(&mut axes);
            format!("op = \"permute\", axes = {axes:?}")
        }
        2 => format!(
            "op = \"slice\", axis = {axis}, start = {}, step = {}",
            net.rng.usize(..shape[axis]),
            net.pick(&[1, 1, 2, 3])
        ),
        3 => format!("op = \"flip\", axis = {axis}"),
        4 => {
            shape.insert(axis + net.rng.usize(..2), 1);
            format!("op = \"reshape\", shape = {shape:?}")
        }
        _ => {
            shape.iter_mut().filter(|size| **size == 1).take(1).for_each(|size| *size = 3);
            format!("op = \"expand\", shape = {shape:?}")
        }
    };
    net.add_one(layer);
}

fn broadcast(net: &mut Growing) {
    let ((naming, x), shape, join) =
        (net.naming(), narrower(net), net.pick(&["add", "sub", "mul", "maximum", "minimum"]));
    let other = match net.rng.u8(..8) {
        6 => format!("op = \"arange\", count = {}", shape[shape.len() - 1]),
        7 => format!("op = \"constant\", shape = {shape:?}, values = [1.25]"),
        0 => format!("op = \"noise\", shape = {shape:?}"),
        1 => format!("op = \"full\", shape = {shape:?}, value = 0.75"),
        2 => format!("op = {:?}, axes = [{}], keep = true", net.pick(&["mean", "sum"]), net.axis()),
        _ => format!("op = \"parameter\", shape = {:?}", &shape[net.rng.usize(..shape.len())..]),
    };
    net.add(&[naming, other, format!("op = {join:?}, with = {x:?}")]);
}

/// Element-wise ops in a row, which a GPU backend fuses into one kernel.
fn chain(net: &mut Growing) {
    let with_numbers = [
        "op = \"mul\", value = 1.5",
        "op = \"sub\", value = 0.25",
        "op = \"clamp\", min = -0.5, max = 1.25",
        "op = \"square\"",
    ];
    let functions = ACTIVATIONS.iter().chain(&RARER_FUNCTIONS).map(|name| op(name));
    let all =
        Vec::from_iter(functions.chain(with_numbers.repeat(3).into_iter().map(str::to_owned)));
    let (naming, x) = net.naming();
    let layers = Vec::from_iter((0..net.rng.usize(2..5)).map(|_| net.pick(&all)));
    let join = format!("op = {:?}, with = {x:?}", net.pick(&["add", "mul"]));
    net.add(&[vec![naming], layers, vec![join]].concat());
}

fn of_positive_values(net: &mut Growing) {
    let (naming, x) = net.naming();
    let last = match net.pick(&["log", "log1p", "sqrt", "rsqrt", "reciprocal", "exp", "pow", "div"])
    {
        "pow" => format!("op = \"pow\", exponent = {:?}", net.pick(&[-1.5, 0.5, 3.0])),
        "div" => format!("op = \"div\", from = {x:?}, with = \"{x}p\""),
        other => op(other),
    };
    net.add(&[naming, op("sigmoid"), format!("op = \"add\", value = 0.5, name = \"{x}p\""), last]);
}

/// These have no gradient, so their results scale the tensor that they were given.
fn stepped(net: &mut Growing) {
    let (naming, x) = net.naming();
    let middle =
        match net.pick(&["floor", "round", "sign", "detach", "equal", "less", "greater", "int"]) {
            "int" => vec!["op = \"int\", below = 3".to_owned(), op("float")],
            "equal" => vec![op("round"), "op = \"equal\", value = 0".to_owned()],
            name @ ("less" | "greater") => vec![format!("op = {name:?}, value = 0.3")],
            other => vec![op(other)],
        };
    net.add(
        &[
            vec![naming],
            middle,
            vec!["op = \"add\", value = 0.5".to_owned(), format!("op = \"mul\", with = {x:?}")],
        ]
        .concat(),
    );
}

fn along_an_axis(net: &mut Growing) {
    let (axis, keeps) = (net.axis(), net.chance(0.5));
    let layer = match net.pick(&[
        "softmax",
        "log_softmax",
        "cumsum",
        "tile",
        "sum",
        "mean",
        "max",
        "min",
    ]) {
        "tile" => format!("op = \"tile\", axis = {axis}, times = 2"),
        name @ ("sum" | "mean" | "max" | "min") => {
            format!("op = {name:?}, axes = [{axis}], keep = {keeps}")
        }
        name => format!("op = {name:?}, axis = {axis}"),
    };
    net.add_one(layer);
}

fn masked(net: &mut Growing) {
    let ((naming, x), shape) = (net.naming(), narrower(net));
    let (mask, filling) = (
        net.data(&format!("shape = {shape:?}, flags = true")),
        net.pick(&["value = 0.5".to_owned(), format!("with = {x:?}")]),
    );
    net.add(&[naming, op("tanh"), format!("op = \"masked_fill\", mask = {mask:?}, {filling}")]);
}

fn indexed(net: &mut Growing) {
    let (axis, name, mut shape) = (net.axis(), net.pick(&["take", "gather"]), net.shape.clone());
    let count = std::mem::replace(&mut shape[axis], net.size(2 * net.shape[axis]));
    let shape = if name == "take" { vec![shape[axis]] } else { shape };
    let indices = net.data(&format!("shape = {shape:?}, below = {count}"));
    net.add_one(format!("op = {name:?}, axis = {axis}, with = {indices:?}"));
}

fn scattered(net: &mut Growing) {
    let (axis, name, (naming, x)) =
        (net.axis(), net.pick(&["index_add", "scatter_add"]), net.naming());
    let shape = if name == "index_add" { vec![net.shape[axis]] } else { net.shape.clone() };
    let indices = net.data(&format!("shape = {shape:?}, below = {}", net.shape[axis]));
    net.add(&[
        naming,
        op("tanh"),
        format!("op = {name:?}, axis = {axis}, with = [{x:?}, {indices:?}]"),
    ]);
}

fn matmul(net: &mut Growing) {
    let ((naming, x), mut shape, rank) = (net.naming(), narrower(net), net.shape.len());
    (shape[rank - 2], shape[rank - 1]) = (net.shape[rank - 1], net.size(40));
    let weight = format!("op = \"parameter\", shape = {shape:?}, name = \"{x}w\"");
    match net.chance(0.7) {
        true => drop(net.add(&[
            naming,
            weight,
            format!("op = \"matmul\", from = {x:?}, with = \"{x}w\""),
        ])),
        false => net.add_one(format!("op = \"linear\", out = {}, lora = 2", shape[rank - 1])),
    }
}

fn of_images(net: &mut Growing) {
    let sizes = Vec::from_iter(net.shape[2..].iter().map(|side| net.rng.usize(1..=side + 2)));
    let layer = match net.rng.u8(..4) {
        0 => format!("op = \"adaptive_avg_pool\", size = {sizes:?}"),
        1 => op("pixel_shuffle"),
        2 => format!(
            "op = \"upsample\", size = {sizes:?}, mode = \"linear\", align_corners = {}",
            net.chance(0.5)
        ),
        _ => format!(
            "op = \"pad\", padding = {:?}, mode = {:?}",
            [1, 2].repeat(sizes.len()),
            net.pick(&["reflect", "replicate"])
        ),
    };
    net.add_one(layer);
}

fn of_tokens(net: &mut Growing) {
    if as_sequence(net, 2000) {
        let rotary = format!("op = \"rotary\", heads = {}", net.pick(&[1, 2]));
        let layer = net.pick(&[op("positions"), rotary.clone(), rotary]);
        net.add_one(layer);
    }
}

fn of_parts(net: &mut Growing) {
    let ((naming, x), axis) = (net.naming(), net.axis());
    let start = Vec::from_iter(net.shape.iter().map(|size| net.rng.usize(..*size)));
    let part = Vec::from_iter(
        net.shape.iter().zip(&start).map(|(size, start)| net.rng.usize(1..=size - start)),
    );
    let layers = match net.chance(0.5) {
        true => [
            format!("op = \"split\", axis = {axis}, names = [\"{x}a\", \"{x}b\"]"),
            format!("op = \"mul\", with = \"{x}b\""),
        ],
        false => [
            format!("op = \"parameter\", shape = {part:?}, name = \"{x}p\""),
            format!("op = \"slice_assign\", from = {x:?}, with = \"{x}p\", start = {start:?}"),
        ],
    };
    net.add(&[&[naming], &layers[..]].concat());
}
