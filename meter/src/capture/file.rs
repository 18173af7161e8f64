//! The trace file: a line of text, a checksum, and MessagePack, which unlike JSON can hold a mask's −∞.

use burn_ir::{OperationIr, TensorId};
use serde::{Deserialize, Serialize};

const NAME: &str = "burn-meter trace ";
/// The ops are in Burn's own form, so this changes with Burn's minor version too.
const VERSION: &str = "1, for Burn 0.22\n";

/// One model, recorded at several sizes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Trace {
    /// The model's type, without its module path.
    pub model: String,
    /// The names of the sizes, with their defaults.
    pub sizes: Vec<(String, u64)>,
    /// The first has the default sizes, except that a 1 is raised to 2.
    pub runs: Vec<Run>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Run {
    /// In the order of [`Trace::sizes`].
    pub sizes: Vec<u64>,
    /// Those that lead to the loss and, if `has_backward`, to the gradients.
    pub ops: Vec<OperationIr>,
    pub has_backward: bool,
    /// Without it, Burn's composite ops are whole, a batch norm is always its inference op, and there is no backward pass.
    pub has_autodiff: bool,
    pub loss: TensorId,
    pub weights: Vec<Weight>,
    /// What is known of the tensors that came from the host.
    pub constants: Vec<(TensorId, Constant)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Weight {
    /// Field names joined by dots.
    pub path: String,
    pub id: TensorId,
    pub dims: Vec<usize>,
    pub is_trainable: bool,
    /// For a running statistic of a batch norm: whether that norm is in training mode.
    pub is_norm_training: Option<bool>,
    pub gradient: Option<TensorId>,
}

/// The two patterns that Burn's own `pad` and `arange` upload. Any other values stay out of the trace.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Constant {
    Filled(f64),
    CountingFrom(i64),
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is not a trace from `burn_meter::capture`")]
    Foreign,
    #[error(
        "it was written by another version of burn-meter; capture the model again with this one"
    )]
    OtherVersion,
    #[error(
        "it is cut short or damaged; capture the model again, and copy the trace as a binary file"
    )]
    Damaged,
}

impl Trace {
    /// The start of a file, which is enough to tell a trace from anything else.
    pub const MAGIC: &'static [u8] = NAME.as_bytes();

    pub fn to_bytes(&self) -> Vec<u8> {
        let body = rmp_serde::to_vec(self).expect("every part of a trace can be written");
        [Self::MAGIC, VERSION.as_bytes(), &crc32fast::hash(&body).to_le_bytes(), &body].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ReadError> {
        let rest = bytes.strip_prefix(Self::MAGIC).ok_or(ReadError::Foreign)?;
        let Some(rest) = rest.strip_prefix(VERSION.as_bytes()) else {
            let is_cut =
                VERSION.trim_end().as_bytes().iter().zip(rest).all(|(own, found)| own == found);
            return Err(if is_cut { ReadError::Damaged } else { ReadError::OtherVersion });
        };
        let (checksum, body) = rest.split_first_chunk().ok_or(ReadError::Damaged)?;
        if u32::from_le_bytes(*checksum) != crc32fast::hash(body) {
            return Err(ReadError::Damaged);
        }
        let trace: Option<Self> = rmp_serde::from_slice(body).ok();
        trace.filter(|trace| !trace.runs.is_empty()).ok_or(ReadError::Damaged)
    }
}
