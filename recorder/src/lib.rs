//! Lets a whole training step run on `Device::capture`, which records ops and computes nothing.
//!
//! Burn refuses autodiff on that device, and a recording shows neither a custom kernel nor the moment
//! at which a tensor is dropped. This crate fills those gaps. It is not part of the stable interface.

mod autodiff;
mod needs;
mod quantized;
mod recorder;

pub use autodiff::{Gradients, autodiff, inner, map_weights};
pub use needs::{Access, Needs, Output, Storage};
pub use quantized::{dequantize, quantize, quantized_bytes};
pub use recorder::{
    KERNEL, READ, Recorder, answer_reads, clock, gpu_buffer_limit, id_of, is_capture, is_recording,
    note, read, record, record_kernel, record_typed,
};
