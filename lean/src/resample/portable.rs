//! Linear interpolation from Burn's basic ops, since its own has no backward pass on a GPU.

use super::table::{Map, Table};
use crate::raw::{DynTensor, reshaped};
use burn::tensor::{Int, Tensor, TensorData};

/// Resizes one spatial axis after another. Each map is [`Map::Linear`].
pub(super) fn interpolate(x: DynTensor, maps: &[Map], output: &[usize]) -> DynTensor {
    let resize = |x: DynTensor, (axis, map): (usize, &Map)| {
        let mut dims = x.shape().to_vec();
        let table = Table::new(*map, [dims[axis], output[axis]]);
        if table.is_identity {
            return x;
        }
        let around = [dims[..axis].iter().product(), dims[axis], dims[axis + 1..].iter().product()];
        let x: Tensor<3> = reshaped(x.into_dispatch(), &around);
        dims[axis] = output[axis];
        reshaped((share_of(x.clone(), &table, 0) + share_of(x, &table, 1)).into_dispatch(), &dims)
    };
    (2..).zip(maps).fold(x, resize)
}

/// What each output along the middle axis takes from the first or the second of its two inputs.
fn share_of(x: Tensor<3>, table: &Table, neighbour: usize) -> Tensor<3> {
    let (places, weights): (Vec<i32>, Vec<f32>) = table
        .all()
        .map(|(first, weights)| match weights.get(neighbour) {
            Some(weight) => ((first + neighbour) as i32, *weight),
            None => (first as i32, 0.0),
        })
        .unzip();
    let (len, device) = (places.len(), x.device());
    let weights =
        Tensor::<3>::from_data(TensorData::new(weights, [1, len, 1]), (&device, x.dtype()));
    x.select(1, Tensor::<1, Int>::from_data(TensorData::new(places, [len]), &device)) * weights
}
