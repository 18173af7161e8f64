//! What the card says about itself.

use crate::{exports, put, put_text, setting};
use std::ffi::c_char;

const INVALID_DEVICE: i32 = 101;
const NOT_SUPPORTED: i32 = 801;

/// By their numbers in `CUdevice_attribute`.
fn attribute(number: i32) -> i32 {
    let architecture = setting("ARCH", 86);
    match number {
        1..=3 => 1024,   // threads in a block, and along its x and y
        4 => 64,         // along its z
        5 => i32::MAX,   // blocks along x
        6 | 7 => 65_535, // along y and z
        10 => 32,        // a warp
        16 => 32,        // multiprocessors
        75 => architecture / 10,
        76 => architecture % 10,
        97 => 99 << 10, // shared memory
        115 => 1,       // has memory pools
        _ => 0,
    }
}

exports!(cuInit cuCtxSetCurrent cuDevicePrimaryCtxRelease_v2);

exports! {
    fn cuDriverGetVersion(version: *mut i32) { put(version, setting("DRIVER", 13_000)) }
    fn cuDeviceGetCount(count: *mut i32) { put(count, 1) }
    fn cuDeviceGet(device: *mut i32, index: i32) {
        if index == 0 { put(device, 0) } else { INVALID_DEVICE }
    }
    fn cuDeviceGetName(name: *mut c_char, capacity: u32) {
        put_text(name, capacity, "Stand-in driver (no card)")
    }
    fn cuDeviceGetPCIBusId(id: *mut c_char, capacity: u32) { put_text(id, capacity, "0000:07:00.0") }
    fn cuDeviceGetAttribute(value: *mut i32, number: i32) { put(value, attribute(number)) }
    fn cuDevicePrimaryCtxRetain(context: *mut usize) { put(context, 1) }
    fn cuCtxGetCurrent(context: *mut usize) { put(context, 1) }
    fn cuCtxGetStreamPriorityRange(lowest: *mut i32, highest: *mut i32) {
        put(lowest, 0);
        put(highest, -1)
    }
    // NVRTC calls this without checking that it exists.
    fn cuGetExportTable(table: *mut usize) {
        put(table, 0);
        NOT_SUPPORTED
    }
}
