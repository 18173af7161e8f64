# Source this to build for CUDA on Debian with no card, no toolkit and no access to GitHub.
# Build with the `nvrtc` feature: the LLVM here only satisfies the linker, and compiles no kernel.

cache="${XDG_CACHE_HOME:-$HOME/.cache}/burn-repro"

if ! dpkg -s llvm-22-dev libpolly-22-dev libzstd-dev > /dev/null 2>&1; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root apt-get install -y -qq llvm-22-dev libpolly-22-dev libzstd-dev
fi

# NVRTC, and the headers that CubeCL's kernels include.
export BURN_REPRO_TOOLKIT="$cache/cuda/targets/x86_64-linux"
if [ ! -e "$BURN_REPRO_TOOLKIT/include/crt" ]; then
    rm -rf "$cache/cuda"
    micromamba create -q -y -p "$cache/cuda" -c conda-forge \
        cuda-nvrtc=13.0 cuda-cudart-dev=13.0 cuda-cccl=13.0 cuda-crt-dev_linux-64=13.0
fi
export CUDARC_CUDA_VERSION=13000

# CubeCL's build script downloads LLVM unless it finds it here.
export XDG_DATA_HOME="$cache/data"
bundle="$XDG_DATA_HOME/tracel/tracel-llvm-23.1.0-4"
mkdir -p "$bundle" "$cache/link"
for part in bin include lib; do ln -sfn "/usr/lib/llvm-22/$part" "$bundle/$part"; done
# A new date on it would rebuild Burn.
[ -e "$bundle/.tracel-llvm-installed" ] || touch "$bundle/.tracel-llvm-installed"
# That script puts "lib" before a name that Debian's llvm-config gives whole.
ln -sfn /usr/lib/x86_64-linux-gnu/libz3.so "$cache/link/liblibz3.so"
export LIBRARY_PATH="$cache/link"
