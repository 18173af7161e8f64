//! Works out each layer's output shape, or says why there is none. No arithmetic here wraps.

use crate::net::{Conv, Node, Op, Pool, Shape};
use burn_repro_model::MAX_ELEMENTS;

pub const MAX_RANK: usize = 5;

pub fn show(shape: &[impl std::fmt::Debug]) -> String {
    format!("{shape:?}").replace(' ', "")
}

/// Refuses a shape that no tensor may have.
pub fn checked(sizes: impl IntoIterator<Item = i128>) -> Result<Shape, String> {
    let sizes: Vec<i128> = sizes.into_iter().collect();
    let elements = sizes.iter().fold(1i128, |product, size| product.saturating_mul(*size));
    match () {
        () if !(1..=MAX_RANK).contains(&sizes.len()) => {
            Err(format!("{} must have 1 to {MAX_RANK} axes", show(&sizes)))
        }
        () if sizes.iter().any(|size| *size < 1) => {
            Err(format!("{} has an axis with nothing on it", show(&sizes)))
        }
        () if elements > i128::from(MAX_ELEMENTS) => {
            Err(format!("{} has more than {MAX_ELEMENTS} elements", show(&sizes)))
        }
        () => Ok(sizes.into_iter().map(|size| size as usize).collect()),
    }
}

fn wide(sizes: &[usize]) -> Vec<i128> {
    sizes.iter().map(|size| *size as i128).collect()
}

fn require(holds: bool, cause: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(cause()) }
}

fn require_axes(x: &[usize], axes: usize) -> Result<(), String> {
    require(x.len() == axes + 2, || {
        format!("its input {} must be batch, channels and {axes} more", show(x))
    })
}

/// The shape of a node's main weight, as Burn stores it.
pub fn weight(op: &Op, x: &[usize]) -> Result<Shape, String> {
    let sizes = match op {
        Op::Conv(conv) if conv.output_padding.is_some() => {
            [&[x[1], conv.out / conv.groups], &conv.kernel[..]].concat()
        }
        Op::Conv(conv) => [&[conv.out, x[1] / conv.groups], &conv.kernel[..]].concat(),
        Op::Linear { out, .. } => vec![x[x.len() - 1], *out],
        Op::Embedding { count, out } => vec![*count, *out],
        Op::LayerNorm { axes } => vec![x[x.len() - axes..].iter().product()],
        _ => vec![x[1]],
    };
    checked(wide(&sizes)).map_err(|cause| format!("its weight {cause}"))
}

/// `name` gives a value's name for messages.
pub fn output(
    node: &Node,
    shapes: &[Shape],
    name: &dyn Fn(usize) -> String,
) -> Result<Shape, String> {
    let x = &shapes[node.inputs[0]][..];
    let (rank, mut y) = (x.len(), wide(x));
    let spatial = || {
        require(rank > 2, || format!("its input {} has no axes after batch and channels", show(x)))
    };
    match &node.op {
        Op::Conv(conv) => y = convolved(conv, x)?,
        Op::MaxPool(pool) | Op::AvgPool(pool) => y = pooled(pool, x)?,
        Op::Linear { out, .. } => {
            require(rank > 1, || format!("its input {} has only the batch axis", show(x)))?;
            y[rank - 1] = *out as i128;
        }
        Op::BatchNorm { frozen } => {
            require(rank > 1, || format!("its input {} has no channels", show(x)))?;
            let values = x.iter().product::<usize>() / x[1];
            require(*frozen || values > 1, || {
                format!(
                    "{} has one value per channel; raise the batch or set `frozen = true`",
                    show(x)
                )
            })?;
        }
        Op::LayerNorm { axes } => require(*axes < rank, || {
            format!("its input {} has fewer than {axes} axes after the batch", show(x))
        })?,
        Op::Embedding { out, .. } => y.push(*out as i128),
        Op::GlobalAvgPool => {
            spatial()?;
            y.truncate(2);
        }
        Op::Upsample { scale, .. } => {
            spatial()?;
            require_axes(x, scale.len())?;
            y[2..].iter_mut().zip(scale).for_each(|(size, scale)| *size *= *scale as i128);
        }
        Op::Flatten { start } => {
            require(*start < rank, || format!("its input {} has no axis {start}", show(x)))?;
            let rest = y.split_off(*start).into_iter().product();
            y.push(rest);
        }
        Op::Reshape { shape } => y = reshaped(shape, x)?,
        Op::Permute { axes } => {
            let is_permutation = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
            require(is_permutation, || {
                format!("{} must name each axis of {} once", show(axes), show(x))
            })?;
            y = axes.iter().map(|axis| y[*axis]).collect();
        }
        Op::Crop { size, like } => {
            spatial()?;
            let size = like.map_or(&size[..], |like| shapes[like].get(2..).unwrap_or_default());
            let fits =
                size.len() == rank - 2 && size.iter().zip(&x[2..]).all(|(size, own)| size <= own);
            require(fits, || format!("{} cannot be cropped to {}", show(x), show(size)))?;
            y[2..].copy_from_slice(&wide(size));
        }
        Op::Add | Op::Concat { .. } => {
            let free = if let Op::Concat { axis } = node.op { Some(axis) } else { None };
            require(free < Some(rank), || format!("its input {} has no such axis", show(x)))?;
            for &value in &node.inputs[1..] {
                let other = &shapes[value];
                let matches = other.len() == rank
                    && (0..rank).all(|axis| Some(axis) == free || other[axis] == x[axis]);
                require(matches, || {
                    format!("{} doesn't match `{}` {}", show(x), name(value), show(other))
                })?;
                free.into_iter().for_each(|axis| y[axis] += other[axis] as i128);
            }
        }
        Op::Relu | Op::Sigmoid | Op::Silu | Op::Gelu | Op::Dropout { .. } => {}
    }
    checked(y).map_err(|cause| format!("its output {cause}"))
}

fn convolved(conv: &Conv, x: &[usize]) -> Result<Vec<i128>, String> {
    require_axes(x, conv.kernel.len())?;
    let Conv { out, groups, .. } = *conv;
    require(x[1].is_multiple_of(groups) && out.is_multiple_of(groups), || {
        format!("{groups} groups must divide both {} and {out} channels", x[1])
    })?;
    let (mut y, mut padded) = (wide(&[x[0], out]), wide(&x[..2]));
    for axis in 0..conv.kernel.len() {
        let [input, kernel, stride, dilation] =
            [x[2 + axis], conv.kernel[axis], conv.stride[axis], conv.dilation[axis]]
                .map(|n| n as i128);
        let (span, padding) = (
            (kernel - 1) * dilation + 1,
            conv.padding[axis].0 as i128 + conv.padding[axis].1 as i128,
        );
        padded.push(input + padding);
        y.push(match &conv.output_padding {
            Some(extra) => {
                require((extra[axis] as i128) < stride, || {
                    "`output_padding` must be below `stride`".into()
                })?;
                (input - 1) * stride + span - padding + extra[axis] as i128
            }
            None if span > input + padding => {
                return Err(format!(
                    "the kernel {} is longer than its input {}",
                    show(&conv.kernel),
                    show(x)
                ));
            }
            None => (input + padding - span) / stride + 1,
        });
    }
    checked(padded).map_err(|cause| format!("its padded input {cause}"))?;
    Ok(y)
}

fn pooled(pool: &Pool, x: &[usize]) -> Result<Vec<i128>, String> {
    require_axes(x, pool.kernel.len())?;
    let mut y = wide(x);
    for (axis, size) in y[2..].iter_mut().enumerate() {
        let [kernel, stride, padding] =
            [&pool.kernel, &pool.stride, &pool.padding].map(|values| values[axis] as i128);
        require(2 * padding <= kernel, || "`padding` may be at most half the kernel".into())?;
        require(kernel <= *size + 2 * padding, || {
            format!("the kernel {} is longer than its input {}", show(&pool.kernel), show(x))
        })?;
        *size = (*size + 2 * padding - kernel) / stride + 1;
    }
    Ok(y)
}

fn reshaped(shape: &[i64], x: &[usize]) -> Result<Vec<i128>, String> {
    let size = |(axis, &size): (usize, &i64)| {
        if size == 0 { x.get(axis).map_or(0, |own| *own as i128) } else { size.into() }
    };
    let mut y: Vec<i128> = shape.iter().enumerate().map(size).collect();
    let product = |sizes: &[i128]| {
        sizes.iter().fold(1i128, |product, size| product.saturating_mul(size.abs()))
    };
    let (elements, known) = (product(&wide(x)), product(&y));
    if let Some(rest) = y.iter_mut().find(|size| **size == -1) {
        *rest = elements / known.max(1);
    }
    require(product(&y) == elements && !y.contains(&-1), || {
        format!("{} cannot be reshaped to {}", show(x), show(shape))
    })?;
    Ok(y)
}
