//! A test double for `libcuda` and `libnvidia-ml`. It accounts for memory and drops every launch,
//! so pools and errors are real on it, and values and times are not. `docs/cuda.md` lists its settings.
//!
//! Every export is called through NVIDIA's C interface, and relies on that interface's rules for
//! its pointers. An export leaves out the trailing arguments that it has no use for.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod device;
mod faults;
mod log;
mod memory;
mod nvml;
mod nvrtc;
mod work;

use std::ffi::c_char;
use std::str::FromStr;

/// A `CUresult` or an `nvmlReturn_t`.
type Code = i32;
const SUCCESS: Code = 0;

fn setting<T: FromStr>(name: &str, default: T) -> T {
    let Ok(text) = std::env::var(format!("STAND_IN_{name}")) else { return default };
    text.parse().unwrap_or_else(|_| panic!("STAND_IN_{name} cannot be `{text}`"))
}

unsafe fn put<T>(to: *mut T, value: T) -> Code {
    unsafe { to.write(value) };
    SUCCESS
}

unsafe fn put_text(to: *mut c_char, capacity: u32, text: &str) -> Code {
    let len = text.len().min((capacity as usize).saturating_sub(1));
    unsafe {
        to.copy_from(text.as_ptr().cast(), len);
        put(to.add(len), 0)
    }
}

/// Exports functions that succeed unless they are told to fail.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> crate::Code {
            #[allow(unused_unsafe)]
            crate::faults::due(stringify!($name)).unwrap_or_else(|| unsafe { $body })
        }
    )*};
    ($($name:ident)*) => { exports! { $(fn $name() { crate::SUCCESS })* } };
}
use exports;
