//! Notes Ctrl-C and SIGTERM in a file, and then lets them end the process as they would have.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

static FILE: AtomicI32 = AtomicI32::new(-1);

fn handler_of(signal: libc::c_int) -> libc::sighandler_t {
    // SAFETY: `sigaction` is plain data, which the call fills in and does not act on.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut present);
        present.sa_sigaction
    }
}

fn own_handler() -> libc::sighandler_t {
    on_signal as extern "C" fn(libc::c_int) as libc::sighandler_t
}

extern "C" fn on_signal(signal: libc::c_int) {
    // A handler that the program has set since may call this one, and then decides for itself.
    if handler_of(signal) == own_handler() {
        // SAFETY: all three may be called in a handler, and a write to no file only fails.
        unsafe {
            libc::pwrite(FILE.load(Relaxed), b"!".as_ptr().cast(), 1, 0);
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

/// Such a signal will make the file's first byte `!`, unless the program handles it. `None` stops that.
pub(super) fn note_in(file: Option<&File>) {
    FILE.store(file.map_or(-1, File::as_raw_fd), Relaxed);
    for signal in [libc::SIGINT, libc::SIGTERM] {
        if file.is_some() && handler_of(signal) == libc::SIG_DFL {
            // SAFETY: the handler calls only what a handler may.
            unsafe { libc::signal(signal, own_handler()) };
        }
    }
}
