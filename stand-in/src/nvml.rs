//! NVML, for one card on which the calling process is alone.

use crate::{SUCCESS, exports, memory, put, put_text, setting};
use std::ffi::c_char;

const INSUFFICIENT_SIZE: i32 = 7;

/// An `nvmlProcessInfo_t`.
#[repr(C)]
pub struct Process {
    pid: u32,
    used_bytes: u64,
    instances: [u32; 2],
}

exports!(nvmlInit_v2 nvmlShutdown);

exports! {
    fn nvmlSystemGetDriverVersion(version: *mut c_char, capacity: u32) {
        put_text(version, capacity, &format!("stand-in {}", setting("DRIVER", 13_000)))
    }
    fn nvmlDeviceGetHandleByPciBusId_v2(_id: *const c_char, card: *mut usize) { put(card, 1) }
    fn nvmlDeviceGetHandleByUUID(_id: *const c_char, card: *mut usize) { put(card, 1) }
    fn nvmlDeviceGetComputeRunningProcesses_v3(_card: usize, count: *mut u32, list: *mut Process) {
        if count.replace(1) == 0 {
            return INSUFFICIENT_SIZE;
        }
        let (pid, used_bytes) = (std::process::id(), memory::used() as u64);
        list.write(Process { pid, used_bytes, instances: [u32::MAX; 2] });
        SUCCESS
    }
}
