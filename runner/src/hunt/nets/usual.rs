//! The layers that models are mostly made of.

use super::growing::{Growing, Step};

pub const ACTIVATIONS: [&str; 6] = ["relu", "relu", "sigmoid", "silu", "gelu", "tanh"];
pub const RARER_FUNCTIONS: [&str; 17] = [
    "relu6",
    "hard_sigmoid",
    "log_sigmoid",
    "hard_swish",
    "gelu_tanh",
    "mish",
    "selu",
    "softplus",
    "leaky_relu",
    "elu",
    "abs",
    "neg",
    "sin",
    "cos",
    "erf",
    "softmax",
    "log_softmax",
];

pub const STEPS: &[Step] = &[
    (8, convolution),
    (3, |net| one_of(net, &ACTIVATIONS)),
    (2, |net| one_of(net, &RARER_FUNCTIONS)),
    (3, linear),
    (3, join),
    (5, norm),
    (2, pool),
    (2, resize),
    (3, recurrent),
    (3, attention),
    (1, rearrange),
    (1, repeated),
    (1, branch),
    (1, cut_or_pad),
    (1, reduce),
    (1, |net| net.add_one("op = \"dropout\", p = 0.25".to_owned())),
];

pub fn one_of(net: &mut Growing, ops: &[&str]) {
    let op = net.pick(ops);
    net.add_one(format!("op = {op:?}"));
}

pub fn convolution(net: &mut Growing) {
    let (axes, channels, is_transposed) = (net.shape.len() - 2, net.shape[1], net.chance(0.25));
    let (mut kernel, stride) =
        (net.per_axis(&[1, 2, 3, 3, 3, 4, 5]), net.per_axis(&[1, 1, 1, 2, 3]));
    if axes == 1 && net.chance(0.1) {
        kernel = vec![net.size(200)];
    }
    let (dilation, has_bias) = (net.per_axis(&[1, 1, 1, 1, 2]), net.chance(0.7));
    let mut padding = format!(
        "{:?}",
        Vec::from_iter(kernel.iter().map(|size| net.pick(&[0, size / 2, size / 2])))
    );
    if !is_transposed && stride.iter().all(|step| *step == 1) && net.chance(0.2) {
        padding = "\"same\"".to_owned();
    }
    let divisors = Vec::from_iter(
        [2, 3, 4, channels]
            .into_iter()
            .filter(|count| channels.is_multiple_of(*count) && *count <= 64),
    );
    let groups = if !divisors.is_empty() && net.chance(0.35) { net.pick(&divisors) } else { 1 };
    let (out, kind) =
        (groups * net.size(64 / groups), if is_transposed { "conv_transpose" } else { "conv" });
    net.add_one(format!(
        "op = \"{kind}{axes}d\", out = {out}, kernel = {kernel:?}, stride = {stride:?}, padding = {padding}, \
         dilation = {dilation:?}, groups = {groups}, bias = {has_bias}"
    ));
}

fn linear(net: &mut Growing) {
    let (out, has_bias) =
        (net.size((2 * net.elements / net.shape[net.shape.len() - 1]).min(3000)), net.chance(0.7));
    net.add_one(format!("op = \"linear\", out = {out}, bias = {has_bias}"));
}

fn repeated(net: &mut Growing) {
    let (width, is_shared) = (net.shape[net.shape.len() - 1], net.chance(0.5));
    net.add_one(format!("op = \"linear\", out = {width}, repeat = 2, shared = {is_shared}"));
}

/// Over very few values, a norm's result is all but fixed, and its gradient is mostly rounding.
fn norm(net: &mut Growing) {
    const LEAST_VALUES: usize = 4;
    let shape = net.shape.clone();
    let from = |axis: usize| shape[axis..].iter().product::<usize>();
    let (axes, groups) = (net.rng.usize(1..shape.len()), net.pick(&[1, 2, 3, 4]));
    let (layer, values) = match net.rng.u8(..10) {
        0 => ("op = \"batch_norm\", frozen = true".to_owned(), LEAST_VALUES),
        1..4 => ("op = \"batch_norm\"".to_owned(), from(0) / shape[1]),
        4 | 5 => (format!("op = \"layer_norm\", axes = {axes}"), from(shape.len() - axes)),
        6 | 7 => (format!("op = \"group_norm\", groups = {groups}"), from(1) / groups),
        8 => ("op = \"instance_norm\"".to_owned(), from(2)),
        _ => ("op = \"rms_norm\"".to_owned(), from(shape.len() - 1)),
    };
    if values >= LEAST_VALUES {
        net.add_one(layer);
    }
}

/// Reshapes to `[batch, tokens, width]`, if some split of the axes has few enough tokens.
pub fn as_sequence(net: &mut Growing, most_tokens: usize) -> bool {
    let split = |at: usize| {
        [&net.shape[1..at], &net.shape[at..]].map(|axes| axes.iter().product::<usize>())
    };
    let fitting = Vec::from_iter(
        (2..net.shape.len())
            .map(split)
            .filter(|[tokens, width]| *tokens <= most_tokens && *width <= 2000),
    );
    if !fitting.is_empty() && net.shape.len() > 3 {
        let [tokens, width] = net.pick(&fitting);
        net.add_one(format!("op = \"reshape\", shape = [0, {tokens}, {width}]"));
    }
    !fitting.is_empty() && net.shape.len() == 3
}

fn recurrent(net: &mut Growing) {
    // Burn's cell makes dozens of ops for each token, so a small net gets a short sequence.
    if as_sequence(net, (net.elements / 200).clamp(6, 100)) {
        let (op, out) = (
            net.pick(&["lstm", "gru"]),
            net.size((3 * net.elements / (net.shape[0] * net.shape[1])).min(128)),
        );
        net.add_one(format!("op = {op:?}, out = {out}"));
    }
}

fn attention(net: &mut Growing) {
    if !as_sequence(net, 2000) {
        return;
    }
    let (heads, groups, width, tokens) =
        (net.pick(&[1, 2, 4]), net.pick(&[1, 1, 2]), net.size(64), net.shape[1]);
    if net.shape[0] * tokens * heads * groups * tokens.max(width) > 3 * net.elements {
        return;
    }
    let ((naming, x), is_causal) = (net.naming(), net.chance(0.5));
    let part = |(part, heads): (&str, usize)| {
        format!("op = \"linear\", out = {}, from = {x:?}, name = \"{x}{part}\"", heads * width)
    };
    let mut layers =
        [vec![naming], [("k", heads), ("v", heads), ("q", heads * groups)].map(part).into()]
            .concat();
    let setting = match net.rng.u8(..10) {
        0 | 1 if is_causal => format!(", window = {}", net.size(tokens)),
        2 => ", dropout = 0.1".to_owned(),
        3 if groups == 1 => ", fused = false".to_owned(),
        _ => String::new(),
    };
    layers.push(format!("op = \"attention\", with = [\"{x}k\", \"{x}v\"], heads = {}, causal = {is_causal}{setting}", heads * groups));
    net.add(&layers);
}

fn cut_or_pad(net: &mut Growing) {
    let start = net.rng.usize(..net.shape[net.shape.len() - 1]);
    let layer = net.pick(&[
        format!("op = \"slice\", start = {start}"),
        "op = \"pad\", padding = [1, 2]".to_owned(),
    ]);
    net.add_one(layer);
}

fn reduce(net: &mut Growing) {
    let op = net.pick(&["sum", "mean", "max"]);
    net.add_one(format!("op = {op:?}, axes = [-1]"));
}

fn pool(net: &mut Growing) {
    let (kind, kernel) = (net.pick(&["max", "avg"]), net.per_axis(&[1, 2, 2, 3]));
    let stride = if net.chance(0.6) { kernel.clone() } else { net.per_axis(&[1, 2]) };
    let padding =
        Vec::from_iter(kernel.iter().map(|size| if net.chance(0.2) { size / 2 } else { 0 }));
    let rounding = net.pick(&["", "", "", "", ", ceil_mode = true"]);
    net.add_one(format!("op = \"{kind}_pool{}d\", kernel = {kernel:?}, stride = {stride:?}, padding = {padding:?}{rounding}", kernel.len()));
}

fn resize(net: &mut Growing) {
    let smaller =
        Vec::from_iter(net.shape[2..].iter().map(|side| net.rng.usize(side.div_ceil(2)..=*side)));
    let layer = match net.rng.u8(..9) {
        0 | 1 => "op = \"global_avg_pool\"".to_owned(),
        2..5 => format!("op = \"crop\", size = {smaller:?}"),
        _ => format!(
            "op = \"upsample\", scale = {:?}, mode = {:?}",
            net.per_axis(&[1, 2]),
            net.pick(&["nearest", "linear"])
        ),
    };
    net.add_one(layer);
}

fn rearrange(net: &mut Growing) {
    let mut axes = Vec::from_iter(0..net.shape.len());
    net.rng.shuffle(&mut axes[1..]);
    let layer = match net.rng.u8(..10) {
        0..4 => format!("op = \"permute\", axes = {axes:?}"),
        4..7 => format!("op = \"flatten\", start = {}", net.rng.usize(1..axes.len())),
        _ => "op = \"reshape\", shape = [0, 0, -1]".to_owned(),
    };
    net.add_one(layer);
}

fn join(net: &mut Growing) {
    let alike = Vec::from_iter(
        net.named.iter().filter(|(_, shape)| *shape == net.shape).map(|(name, _)| name.clone()),
    );
    if !alike.is_empty() {
        let (other, axis) = (net.pick(&alike), net.rng.usize(1..net.shape.len()));
        let layer = match net.chance(0.6) {
            true => format!("op = {:?}", net.pick(&["add", "add", "sub", "mul"])),
            false => format!("op = \"concat\", axis = {axis}"),
        };
        net.add_one(format!("{layer}, with = {other:?}"));
    }
}

/// What came since is unused, unless a later layer joins it.
fn branch(net: &mut Growing) {
    if !net.named.is_empty() {
        let ((name, _), op) = (net.pick(&net.named.clone()), net.pick(&ACTIVATIONS));
        net.add_one(format!("op = {op:?}, from = {name:?}"));
    }
}
