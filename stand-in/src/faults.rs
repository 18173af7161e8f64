//! Failing on demand, and the names of the errors.

use crate::{Code, put, setting};
use std::ffi::{CStr, c_char};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub const OUT_OF_MEMORY: Code = 2;
/// From here on, the codes are faults of a kernel, after which a real context refuses everything.
const FIRST_STICKY: Code = 700;

struct Fault {
    function: String,
    call: u64,
    code: Code,
}

static FAULT: LazyLock<Option<Fault>> = LazyLock::new(|| {
    let text = setting("FAIL", String::new());
    let parse = || {
        let [function, call, code] = text.split(':').collect::<Vec<_>>()[..] else { return None };
        Some(Fault {
            function: function.into(),
            call: call.parse().ok()?,
            code: code.parse().ok()?,
        })
    };
    (!text.is_empty()).then(|| parse().expect("STAND_IN_FAIL is FUNCTION:CALL:CODE"))
});

/// The error that this call of `function` is to return.
pub fn due(function: &str) -> Option<Code> {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let fault = FAULT.as_ref()?;
    let is_named = function == fault.function;
    let calls = CALLS.fetch_add(is_named.into(), SeqCst) + u64::from(is_named);
    let is_stuck = fault.code >= FIRST_STICKY && calls >= fault.call && function.starts_with("cu");
    (is_stuck || is_named && calls == fault.call).then_some(fault.code)
}

fn words(code: Code) -> [&'static CStr; 2] {
    match code {
        OUT_OF_MEMORY => [c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"],
        100 => [c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected"],
        700 => [c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal memory access was encountered"],
        719 => [c"CUDA_ERROR_LAUNCH_FAILED", c"unspecified launch failure"],
        _ => [c"CUDA_ERROR_UNKNOWN", c"unknown error"],
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetErrorName(code: Code, name: *mut *const c_char) -> Code {
    unsafe { put(name, words(code)[0].as_ptr()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetErrorString(code: Code, text: *mut *const c_char) -> Code {
    unsafe { put(text, words(code)[1].as_ptr()) }
}
