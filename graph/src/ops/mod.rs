//! One file for each op. Naming its file here is all the registration that it needs.

mod add;
mod batch_norm;
mod concat;
mod conv;
mod crop;
mod dropout;
mod elementwise;
mod embedding;
mod flatten;
mod global_avg_pool;
mod group_norm;
mod layer_norm;
mod linear;
mod permute;
mod planes;
mod pool;
mod reshape;
mod upsample;

/// What every op's file needs.
mod prelude {
    pub use crate::op::{
        Call, Kind, Layer, Lean, Op, Operand, Part, Source, Traits, WeightSpec, python_bool,
    };
    pub use crate::ranked;
    pub(crate) use crate::tensor::{Any, Floats, array, cast, reshaped};
    pub use crate::types::{
        Type, checked, floats, require, require_axes, require_spatial, show, wide,
    };
    pub use burn::prelude::*;
    pub use std::sync::Arc;
}
