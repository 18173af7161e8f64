//! Makes a model take any batch and length: sizes that are axes of its inputs become variables.

use super::language::NodeSource;
use crate::template::{Cast, Token, filled, mentions, tokens};
use burn_repro_graph::{Names, Net, Size, Value};
use std::collections::BTreeSet;

pub struct OpenSize {
    pub name: String,
    bit: Names,
    value: i128,
    /// Where the model reads it.
    pub input: Value,
    pub axis: usize,
}

/// Rewrites the lines. It gives the sizes that they now follow, and the names of the axes that they cannot follow.
pub fn open(
    net: &Net,
    nodes: &mut [NodeSource],
    reserved: &BTreeSet<String>,
) -> (Vec<OpenSize>, Vec<String>) {
    let (graph, mut fixed) = (&net.graph, net.fixed_sizes);
    for (token, _) in nodes.iter().flat_map(|node| tokens(&node.code)) {
        if let Token::Number(size, _) = token
            && (size.linear().is_none_or(|(factor, _)| factor < 0) || size.value() < 0)
        {
            fixed |= size.names();
        }
    }
    let (last_uses, mut open, mut closed) = (graph.last_uses(), Vec::new(), Vec::new());
    for (bit, (name, value)) in
        net.named_sizes.iter().enumerate().filter(|_| graph.types.len() == 1)
    {
        let is_it = |size: &Size| size.names() == 1 << bit && size.linear() == Some((1, 0));
        let mut read = (0..graph.inputs).filter(|input| last_uses[*input].is_some());
        let Some((input, axis)) = read
            .find_map(|input| Some((input, graph.types[0][input].sizes.iter().position(is_it)?)))
        else {
            continue;
        };
        let is_taken =
            reserved.contains(name) || nodes.iter().any(|node| mentions(&node.code, name));
        match fixed & 1 << bit != 0 || is_taken {
            true => closed.push(name.clone()),
            false => open.push(OpenSize {
                name: name.clone(),
                bit: 1 << bit,
                value: (*value).into(),
                input,
                axis,
            }),
        }
    }
    for node in nodes {
        node.code = filled(&node.code, |token| {
            if let Token::Number(size, cast) = token { formula(size, cast, &open) } else { None }
        });
    }
    (open, closed)
}

/// `None` if no open size is in it.
fn formula(size: Size, cast: Cast, open: &[OpenSize]) -> Option<String> {
    let own = Vec::from_iter(open.iter().filter(|one| size.names() & one.bit != 0));
    let (_, offset) = size.linear().filter(|_| !own.is_empty())?;
    let rest = own
        .iter()
        .fold(size - Size::constant(offset), |rest, one| rest.without(one.bit, one.value));
    let factors = (rest != Size::constant(1))
        .then(|| rest.to_string())
        .into_iter()
        .chain(own.iter().map(|one| one.name.clone()));
    let product = Vec::from_iter(factors).join(" * ");
    let sum = match offset {
        0 => product,
        1.. => format!("{product} + {offset}"),
        _ => format!("{product} - {}", -offset),
    };
    let operand = if sum.contains(' ') { format!("({sum})") } else { sum.clone() };
    Some(match cast {
        Cast::None => sum,
        Cast::F64 => format!("{operand} as f64"),
        Cast::I64 => format!("{operand} as i64"),
    })
}
