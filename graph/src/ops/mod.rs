//! One file for each op. Naming its file here is all the registration that it needs.

mod adaptive_pool;
mod add;
mod along_axis;
mod arange;
mod arithmetic;
mod attention;
mod batch_norm;
mod concat;
mod constant;
mod conv;
mod convert;
mod crop;
mod dropout;
mod elementwise;
mod embedding;
mod expand;
mod flatten;
mod flip;
mod full;
mod gather;
mod global_avg_pool;
mod group_norm;
mod layer_norm;
mod linear;
mod masked;
mod matmul;
mod noise;
mod pad;
mod parameter;
mod permute;
mod pixel_shuffle;
mod planes;
mod pool;
mod positions;
mod recurrent;
mod reduce;
mod reshape;
mod rms_norm;
mod rotary;
mod row_major;
mod scalar;
mod scatter;
mod slice;
mod slice_assign;
mod split;
mod tile;
mod upsample;

/// What every op's file needs.
mod prelude {
    pub use crate::error::Error;
    pub(crate) use crate::op::bare;
    pub use crate::op::{Call, Kind, Layer, Lean, Op, Operand, Part, Traits, Tuning, WeightSpec};
    pub use crate::ranked;
    pub use crate::size::{Size, product, values};
    pub use crate::source::{Python, Rust, python_bool, python_float, rust_float};
    pub(crate) use crate::tensor::{Any, Floats, array, cast, padded, reshaped, widened};
    pub use crate::types::{
        Element, Type, broadcast, checked, constants, floats, require, require_axes,
        require_spatial, show,
    };
    pub use burn::prelude::*;
    pub use std::sync::Arc;
}
