//! What CUDA needs of a machine, asked for before Burn would panic over it.

use cudarc::driver::sys::{self, CUresult};

const INSTALL_DRIVER: &str = "install the NVIDIA driver, and check `nvidia-smi`";

/// What a kernel that calls `exp` is compiled with.
const TOOLKIT_PART: &str = match cfg!(feature = "nvrtc") {
    true => "include/cuda_runtime.h",
    false => "nvvm/libdevice/libdevice.10.bc",
};

fn release(version: u32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// Refuses a driver that cannot work, and returns a warning about one that may not.
pub fn check_driver() -> Result<Option<String>, String> {
    // SAFETY: it only loads the driver's library, as Burn is about to.
    if !unsafe { sys::is_culib_present() } {
        return Err(format!(
            "libcuda was not found; {INSTALL_DRIVER} (a container also needs `--gpus all`)"
        ));
    }
    let mut found = 0;
    // SAFETY: the library is there, and `found` outlives the call.
    let started = unsafe {
        sys::cuDriverGetVersion(&mut found);
        sys::cuInit(0)
    };
    let (found, built) = (found as u32, sys::CUDA_VERSION);
    let too_old = format!(
        "the driver supports CUDA {0} and this build is for CUDA {1}; update the driver, or \
         rebuild with CUDARC_CUDA_VERSION={found} and use a toolkit no newer than {0}",
        release(found),
        release(built),
    );
    match started {
        CUresult::CUDA_ERROR_NO_DEVICE => Err(format!("no device was found; {INSTALL_DRIVER}")),
        CUresult::CUDA_SUCCESS if found / 1000 < built / 1000 => Err(too_old),
        // Within one major release, an older driver refuses only what is new since.
        CUresult::CUDA_SUCCESS => Ok((found < built).then_some(too_old)),
        error => Err(format!("the driver did not start ({error:?}); {INSTALL_DRIVER}")),
    }
}

/// What is missing of the toolkit, if anything is.
pub fn toolkit_advice() -> Option<String> {
    let install = format!("install the CUDA {} toolkit", release(sys::CUDA_VERSION));
    let root = burn::cubecl::cuda::install::cuda_path();
    if !root.is_some_and(|root| root.join(TOOLKIT_PART).is_file()) {
        return Some(format!(
            "the CUDA toolkit was not found; {install}, and set CUDA_PATH to the folder that holds {TOOLKIT_PART}"
        ));
    }
    // SAFETY: it only loads the compiler's library.
    #[cfg(feature = "nvrtc")]
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Some(format!(
            "the CUDA toolkit's libnvrtc was not found; {install}, and put its libraries on LD_LIBRARY_PATH"
        ));
    }
    None
}
