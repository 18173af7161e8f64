//! An NVRTC that compiles nothing, for surveys of memory. No kernel runs on the stand-in, so its
//! code makes no difference there, and compiling it takes most of a run's time.

use crate::{exports, put};
use std::ffi::c_char;

exports!(nvrtcCompileProgram nvrtcDestroyProgram);

exports! {
    fn nvrtcCreateProgram(program: *mut usize) { put(program, 1) }
    fn nvrtcGetPTXSize(_program: usize, size: *mut usize) { put(size, 1) }
    fn nvrtcGetPTX(_program: usize, text: *mut c_char) { put(text, 0) }
}
