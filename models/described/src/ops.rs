//! Reads one layer's op and its keys. Names and defaults are PyTorch's.

use crate::fields::Fields;
use crate::net::{Conv, Op, Pool};
use toml::Value;

#[derive(Clone, Copy)]
pub enum Kind {
    Conv(usize),
    ConvTranspose(usize),
    MaxPool(usize),
    AvgPool(usize),
    Linear,
    BatchNorm,
    LayerNorm,
    Embedding,
    GlobalAvgPool,
    Upsample,
    Relu,
    Sigmoid,
    Silu,
    Gelu,
    Dropout,
    Flatten,
    Reshape,
    Permute,
    Crop,
    Add,
    Concat,
}

pub const KINDS: &[(&str, Kind)] = &[
    ("conv1d", Kind::Conv(1)),
    ("conv2d", Kind::Conv(2)),
    ("conv3d", Kind::Conv(3)),
    ("conv_transpose1d", Kind::ConvTranspose(1)),
    ("conv_transpose2d", Kind::ConvTranspose(2)),
    ("conv_transpose3d", Kind::ConvTranspose(3)),
    ("linear", Kind::Linear),
    ("batch_norm batch_norm1d batch_norm2d batch_norm3d", Kind::BatchNorm),
    ("layer_norm", Kind::LayerNorm),
    ("max_pool1d", Kind::MaxPool(1)),
    ("max_pool2d", Kind::MaxPool(2)),
    ("max_pool3d", Kind::MaxPool(3)),
    ("avg_pool1d", Kind::AvgPool(1)),
    ("avg_pool2d", Kind::AvgPool(2)),
    ("avg_pool3d", Kind::AvgPool(3)),
    ("global_avg_pool", Kind::GlobalAvgPool),
    ("upsample", Kind::Upsample),
    ("relu", Kind::Relu),
    ("sigmoid", Kind::Sigmoid),
    ("silu swish", Kind::Silu),
    ("gelu", Kind::Gelu),
    ("dropout", Kind::Dropout),
    ("embedding", Kind::Embedding),
    ("flatten", Kind::Flatten),
    ("reshape view", Kind::Reshape),
    ("permute", Kind::Permute),
    ("crop", Kind::Crop),
    ("add", Kind::Add),
    ("concat cat", Kind::Concat),
];

const KERNEL: &[&str] = &["kernel", "kernel_size"];

/// An op; the names of the other tensors that it reads; and the channels that it says it takes.
pub struct Parsed {
    pub op: Op,
    pub others: Vec<String>,
    pub stated_inputs: Option<usize>,
}

/// `rank` is that of the layer's input.
pub fn parse(kind: Kind, rank: usize, fields: &mut Fields) -> Parsed {
    let (mut others, mut stated_inputs, spatial) = (Vec::new(), None, rank.saturating_sub(2));
    let axis = |fields: &Fields, value: &Value| {
        let axis = fields.integer(value, -(rank as i64))?;
        (axis < rank as i64).then(|| axis.rem_euclid(rank as i64) as usize)
    };
    let an_axis = format!("an axis from 0 to {}", rank - 1);
    let op = match kind {
        Kind::Conv(axes) | Kind::ConvTranspose(axes) => {
            stated_inputs = fields.size(&["in_channels"]);
            Op::Conv(conv(axes, matches!(kind, Kind::ConvTranspose(_)), fields))
        }
        Kind::MaxPool(axes) => Op::MaxPool(pool(axes, fields)),
        Kind::AvgPool(axes) => Op::AvgPool(pool(axes, fields)),
        Kind::Linear => {
            stated_inputs = fields.size(&["in_features"]);
            let out = fields.size(&["out", "out_features"]);
            Op::Linear { out: fields.need("out", out), bias: fields.flag("bias").unwrap_or(true) }
        }
        Kind::BatchNorm => {
            stated_inputs = fields.size(&["num_features"]);
            Op::BatchNorm { frozen: fields.flag("frozen").unwrap_or(false) }
        }
        Kind::LayerNorm => Op::LayerNorm { axes: fields.size(&["axes"]).unwrap_or(1) },
        Kind::Embedding => {
            let (count, out) = (
                fields.size(&["count", "num_embeddings", "num", "vocab", "vocab_size"]),
                fields.size(&["out", "embedding_dim", "dim"]),
            );
            Op::Embedding { count: fields.need("count", count), out: fields.need("out", out) }
        }
        Kind::Upsample => {
            let scale =
                fields.per_axis(&["scale", "scale_factor"], spatial, 1).unwrap_or(vec![2; spatial]);
            let modes = [("nearest", false), ("linear bilinear trilinear", true)];
            Op::Upsample { scale, is_linear: fields.choice("mode", &modes).unwrap_or(false) }
        }
        Kind::Dropout => {
            let number =
                |value: &Value| value.as_float().or(value.as_integer().map(|number| number as f64));
            let p = fields.read(&["p"], "at least 0 and below 1", |_, value| {
                number(value).filter(|p| (0.0..1.0).contains(p))
            });
            Op::Dropout { p: p.unwrap_or(0.5) }
        }
        Kind::Flatten => {
            Op::Flatten { start: fields.read(&["start", "start_dim"], &an_axis, axis).unwrap_or(1) }
        }
        Kind::Reshape => {
            let expected =
                "a list of sizes, batch first, in which 0 keeps an axis and -1 takes the rest";
            let shape =
                fields.read(&["shape"], expected, |fields, value| fields.integers(value, -1));
            Op::Reshape { shape: fields.need("shape", shape) }
        }
        Kind::Permute => {
            let axes = |fields: &Fields, value: &Value| {
                value.as_array()?.iter().map(|item| axis(fields, item)).collect()
            };
            let axes =
                fields.read(&["axes", "dims", "order"], &format!("a list, each {an_axis}"), axes);
            Op::Permute { axes: fields.need("axes", axes) }
        }
        Kind::Crop => {
            let size = fields.per_axis(&["size"], spatial, 1);
            others.extend(fields.text(&["to", "with", "like"]));
            if size.is_some() != others.is_empty() {
                fields
                    .refuse("size", "give either `size`, or `to` with the name of a tensor".into());
            }
            Op::Crop { size: size.unwrap_or_default(), like: None }
        }
        Kind::Add | Kind::Concat => {
            let names = |_: &Fields, value: &Value| match value.as_array() {
                Some(names) => names.iter().map(|name| name.as_str().map(str::to_owned)).collect(),
                None => Some(vec![value.as_str()?.to_owned()]),
            };
            let names =
                fields.read(&["with"], "the name of an earlier tensor, or a list of names", names);
            others = fields.need("with", names.filter(|names: &Vec<String>| !names.is_empty()));
            match kind {
                Kind::Add => Op::Add,
                _ => {
                    Op::Concat { axis: fields.read(&["axis", "dim"], &an_axis, axis).unwrap_or(1) }
                }
            }
        }
        Kind::GlobalAvgPool => Op::GlobalAvgPool,
        Kind::Relu => Op::Relu,
        Kind::Sigmoid => Op::Sigmoid,
        Kind::Silu => Op::Silu,
        Kind::Gelu => Op::Gelu,
    };
    Parsed { op, others, stated_inputs }
}

fn conv(axes: usize, is_transposed: bool, fields: &mut Fields) -> Conv {
    let (out, kernel) = (fields.size(&["out", "out_channels"]), fields.per_axis(KERNEL, axes, 1));
    let (out, kernel): (_, Vec<usize>) = (fields.need("out", out), fields.need("kernel", kernel));
    let [stride, dilation] =
        ["stride", "dilation"].map(|key| fields.per_axis(&[key], axes, 1).unwrap_or(vec![1; axes]));
    let can_be_same = !is_transposed && stride.iter().all(|stride| *stride == 1);
    let expected = format!(
        "a whole number, a list of {axes}, \"valid\", or for a plain convolution of stride 1 \"same\""
    );
    let padding = fields.read(&["padding"], &expected, |fields, value| match value.as_str() {
        Some("valid") => Some(vec![(0, 0); axes]),
        Some("same") if can_be_same => {
            let totals =
                kernel.iter().zip(&dilation).map(|(kernel, dilation)| (kernel - 1) * dilation);
            Some(totals.map(|total| (total / 2, total - total / 2)).collect())
        }
        _ => Some(
            fields.spread(value, axes, 0)?.into_iter().map(|padding| (padding, padding)).collect(),
        ),
    });
    Conv {
        out,
        kernel,
        stride,
        padding: padding.unwrap_or(vec![(0, 0); axes]),
        dilation,
        groups: fields.size(&["groups"]).unwrap_or(1),
        bias: fields.flag("bias").unwrap_or(true),
        output_padding: is_transposed
            .then(|| fields.per_axis(&["output_padding"], axes, 0).unwrap_or(vec![0; axes])),
    }
}

fn pool(axes: usize, fields: &mut Fields) -> Pool {
    let kernel = fields.per_axis(KERNEL, axes, 1);
    let kernel: Vec<usize> = fields.need("kernel", kernel);
    let stride = fields.per_axis(&["stride"], axes, 1).unwrap_or_else(|| kernel.clone());
    Pool {
        kernel,
        stride,
        padding: fields.per_axis(&["padding"], axes, 0).unwrap_or(vec![0; axes]),
    }
}
