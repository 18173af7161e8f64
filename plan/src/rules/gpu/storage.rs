//! How a GPU stores a new tensor: the order of its axes, and the padding of its rows.

use crate::memory::{Memory, Tensor};
use burn_std::tensor::layout::nested_dim_order;
use std::rc::Rc;

/// CUDA pads a row to a power of two within these bounds, in bytes.
const PITCH: (usize, usize) = (16, 512);

/// Axes, from the outermost in memory to the innermost.
pub type Order = Vec<usize>;

pub fn row_major(rank: usize) -> Order {
    (0..rank).collect()
}

pub fn channels_last(rank: usize) -> Order {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

pub fn padded_width(width: usize, element_size: u64, pads_rows: bool) -> usize {
    let size = element_size as usize;
    let pitch = width.saturating_mul(size).min(PITCH.1).next_power_of_two().max(PITCH.0);
    if pads_rows && width > 1 { width.next_multiple_of(pitch / size) } else { width }
}

pub fn allocate(
    memory: &Rc<Memory>,
    dims: &[usize],
    element_size: u64,
    order: &[usize],
    pads_rows: bool,
) -> Tensor {
    let mut stored: Vec<usize> = order.iter().map(|axis| dims[*axis]).collect();
    let last = stored.len() - 1;
    let width = stored[last];
    stored[last] = padded_width(width, element_size, pads_rows);
    let mut back = row_major(order.len());
    back.sort_by_key(|place| order[*place]);
    Tensor::new(memory, &stored, element_size)
        .view(|layout| layout.narrow(last, 0, width).permute(&back))
}

pub fn strides(tensor: &Tensor) -> Vec<usize> {
    tensor.layout.strides().iter().map(|stride| stride.unsigned_abs()).collect()
}

/// `None` where elements overlap, as after a broadcast.
pub fn order_of(tensor: &Tensor) -> Option<Order> {
    let dims = tensor.dims();
    let mut order = nested_dim_order(&dims, &strides(tensor))?.to_vec();
    if order.iter().filter(|axis| dims[**axis] > 1).is_sorted() {
        return Some(row_major(dims.len()));
    }
    order.sort_by_key(|axis| if dims[*axis] == 1 { *axis } else { usize::MAX });
    Some(order)
}

/// The order that most of the voters' bytes have. A tie goes to row-major.
pub fn favourite_order<'a>(voters: impl Iterator<Item = &'a Tensor>, rank: usize) -> Order {
    let mut votes: Vec<(Order, u64)> = Vec::new();
    for (order, voter) in voters.filter_map(|voter| Some((order_of(voter)?, voter))) {
        let bytes = voter.len() as u64 * voter.element_size;
        match votes.iter_mut().find(|(known, _)| *known == order) {
            Some((_, total)) => *total += bytes,
            None => votes.push((order, bytes)),
        }
    }
    votes.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    match &votes[..] {
        [(_, first), (_, second), ..] if first == second => row_major(rank),
        [(order, _), ..] => order.clone(),
        [] => row_major(rank),
    }
}

/// Whether a kernel may write its result over this tensor.
pub fn is_writable(tensor: &Tensor) -> bool {
    tensor.is_unique() && !tensor.layout.strides().contains(&0) && order_of(tensor).is_some()
}

/// Whether it has no gaps, in whatever order.
pub fn is_gapless(tensor: &Tensor) -> bool {
    burn_std::tensor::layout::dim_order(&tensor.dims(), &strides(tensor)).is_some()
}

/// Whether it lies in this order, with no gap but the padding of its rows.
pub fn is_pitched(tensor: &Tensor, order: &[usize]) -> bool {
    let (dims, strides) = (tensor.dims(), strides(tensor));
    let [outer @ .., innermost] = order else { return true };
    strides[*innermost] == 1
        && outer.last().is_none_or(|row| strides[*row] >= dims[*innermost])
        && outer.windows(2).all(|pair| strides[pair[0]] == strides[pair[1]] * dims[pair[1]])
}
