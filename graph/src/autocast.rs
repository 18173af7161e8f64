//! Mixed precision: weights stay `f32`, and each op is given copies in the type that it computes in.

use crate::op::Autocast;
use crate::tensor::{Any, Floats};
use crate::weights::Weights;
use burn::tensor::DType;
use burn_repro_recorder::map_weights;

/// Casts the inputs where they are, and gives the weights if they need a copy.
pub(crate) fn prepare(
    half: DType,
    rule: Autocast,
    is_lean: bool,
    inputs: &mut Vec<Any>,
    weights: Option<&Weights>,
) -> Option<Weights> {
    let is_half = |input: &Any| !matches!(input, Any::Float(x) if x.dtype() != half);
    let dtype = match rule {
        Autocast::Half => half,
        Autocast::Widest if weights.is_none() && inputs.iter().all(is_half) => half,
        _ => DType::F32,
    };
    let cast = |x: Floats| match is_lean {
        _ if x.dtype() == dtype => x,
        true => burn_lean::branches::cast(x, dtype),
        false => x.cast(dtype),
    };
    *inputs = inputs
        .drain(..)
        .map(|input| if let Any::Float(x) = input { Any::Float(cast(x)) } else { input })
        .collect();
    weights.filter(|_| dtype == half).map(|weights| map_weights(weights.clone(), cast))
}
