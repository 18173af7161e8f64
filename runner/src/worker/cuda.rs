//! What CUDA needs of a machine, asked for before Burn would panic over it.

use crate::cuda_release;
use anyhow::{Result, bail};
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
pub fn check_driver() -> Result<Option<String>> {
    // SAFETY: it only loads the driver's library, as Burn is about to.
    if !unsafe { sys::is_culib_present() } {
        bail!("libcuda was not found; {INSTALL_DRIVER} (a container also needs `--gpus all`)");
    }
    let mut found = 0;
    // SAFETY: the library is there, and `found` outlives the call.
    let started = unsafe {
        sys::cuDriverGetVersion(&mut found);
        sys::cuInit(0)
    };
    let (found, built) = (found as u32, sys::CUDA_VERSION);
    match started {
        CUresult::CUDA_ERROR_NO_DEVICE => bail!("no device was found; {INSTALL_DRIVER}"),
        CUresult::CUDA_SUCCESS => check_release(found, built, cfg!(feature = "nvrtc")),
        error => bail!("the driver did not start ({error:?}); {INSTALL_DRIVER}"),
    }
}

fn check_release(driver: u32, built: u32, uses_nvrtc: bool) -> Result<Option<String>> {
    let rebuild = cuda_release::buildable(driver).map_or_else(String::new, |known| {
        let toolkit = format!(" and use a toolkit no newer than {}", release(driver));
        format!(
            ", or rebuild with CUDARC_CUDA_VERSION={known}{}",
            if uses_nvrtc { &toolkit } else { "" }
        )
    });
    let too_old = format!(
        "the driver supports CUDA {} and this build is for CUDA {}; update the driver{rebuild}",
        release(driver),
        release(built),
    );
    match uses_nvrtc {
        // NVRTC writes its own release's PTX. Within one major release, an older driver refuses only what is new since.
        true if driver / 1000 < built / 1000 => bail!(too_old),
        true => Ok((driver < built).then_some(too_old)),
        // LLVM writes PTX for the driver that it finds. Of what CubeCL calls, a build for CUDA 13
        // needs only `cuEventElapsedTime_v2` from a newer driver, and 12.8 has it.
        false if built >= 13000 && driver < 12080 => bail!(too_old),
        false => Ok(None),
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

#[test]
fn the_default_build_takes_every_driver_that_has_its_calls() {
    assert_eq!(check_release(12080, 13040, false).unwrap(), None);
    assert_eq!(check_release(12040, 12090, false).unwrap(), None);
    assert!(check_release(12070, 13040, false).unwrap_err().to_string().ends_with("VERSION=12060"));
    assert!(check_release(12080, 13000, true).is_err());
}
