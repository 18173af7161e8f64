//! Modules, launches, streams and events. All work is done the moment that it is asked for.

use crate::log::note;
use crate::{SUCCESS, exports, put};
use std::ffi::{CStr, c_char};
use std::time::{Duration, Instant};

/// CubeCL doubles the work of its throughput probes until one takes this long, or its counter overflows.
const PROBE_TIME: Duration = Duration::from_millis(20);

exports!(cuCtxSynchronize cuStreamSynchronize cuStreamDestroy_v2 cuStreamWaitEvent);
exports!(cuEventSynchronize cuEventQuery cuFuncSetAttribute cuModuleUnload);
exports!(cuTensorMapEncodeTiled cuTensorMapEncodeIm2col cuTensorMapEncodeIm2colWide);

exports! {
    fn cuStreamCreate(stream: *mut usize) { put(stream, 1) }
    fn cuStreamCreateWithPriority(stream: *mut usize) { put(stream, 1) }
    fn cuModuleLoadData(module: *mut usize, ptx: *const c_char) {
        save_kernel(CStr::from_ptr(ptx).to_bytes());
        put(module, 1)
    }
    fn cuModuleGetFunction(function: *mut *const String, _module: usize, name: *const c_char) {
        put(function, Box::into_raw(Box::new(CStr::from_ptr(name).to_string_lossy().into_owned())))
    }
    fn cuLaunchKernel(function: *const String) {
        // Kernels that were compiled from one source share its name, and differ in their address.
        note(format_args!("launch {} {function:p}", *function));
        if (*function).contains("throughput") {
            std::thread::sleep(PROBE_TIME);
        }
        SUCCESS
    }
    fn cuEventCreate(event: *mut *mut Instant) { put(event, Box::into_raw(Box::new(Instant::now()))) }
    fn cuEventRecord(event: *mut Instant) { put(event, Instant::now()) }
    fn cuEventDestroy_v2(event: *mut Instant) {
        drop(Box::from_raw(event));
        SUCCESS
    }
    fn cuEventElapsedTime(ms: *mut f32, start: *const Instant, end: *const Instant) {
        put(ms, (*end - *start).as_secs_f32() * 1e3)
    }
    fn cuEventElapsedTime_v2(ms: *mut f32, start: *const Instant, end: *const Instant) {
        cuEventElapsedTime(ms, start, end)
    }
}

/// Into the folder that `STAND_IN_KERNELS` names, under a name that follows from its text.
fn save_kernel(ptx: &[u8]) {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    if let Some(folder) = std::env::var_os("STAND_IN_KERNELS") {
        let name =
            format!("{:x}.ptx", BuildHasherDefault::<DefaultHasher>::default().hash_one(ptx));
        std::fs::write(std::path::Path::new(&folder).join(name), ptx)
            .expect("STAND_IN_KERNELS is a folder");
    }
}
