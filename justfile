set positional-arguments

# CUDA, with fusion and autotune, where there is an NVIDIA driver. Override it as `just features=wgpu,fusion …`.
features := `nvidia-smi -L > /dev/null 2>&1 && echo cuda,fusion,autotune || true`
profile := "release"
# Without `nvcc`, cudarc builds for the newest CUDA, which an older driver may lack.
cuda_version := env("CUDARC_CUDA_VERSION", shell("scripts/cuda-version"))
for_cuda := if cuda_version == "" { "" } else { "CUDARC_CUDA_VERSION=" + cuda_version + " " }
tool := for_cuda + "cargo run --profile " + profile + " --features '" + features + "' --"
target := env("CARGO_TARGET_DIR", "target")

_default:
    @just --list --unsorted

# Train, measure and log: just repro c3d-512 [flags]
repro *args:
    @{{ if features == "" { "echo 'No NVIDIA driver found: building for flex, the CPU backend.' >&2" } else { "true" } }}
    @{{ tool }} run "$@"

# The scenarios, their variants and keys
list *args:
    @{{ tool }} list "$@"

# Which backends work here. If the GPU build fails, the CPU build looks for the reason.
doctor *args:
    @if {{ for_cuda }}cargo build --profile {{ profile }} --features '{{ features }}'; \
        then {{ tool }} doctor "$@"; else cargo run --release -- doctor "$@"; fi

# One table across backends: just compare c3d-512 --backends flex,pytorch
compare *args:
    @{{ tool }} compare "$@"

# Growth over a key: just sweep c3d-512 --over width=128,256,512
sweep *args:
    @{{ tool }} sweep "$@"

# Do variants and backends compute the same thing?
verify *args:
    @{{ tool }} verify "$@"

# Markdown for an issue, from the latest runs
report *args:
    @{{ tool }} report "$@"

# What is alive at the peak, why, and the cure
explain *args:
    @{{ tool }} explain "$@"

# The peak without running: just plan unet2d --budget 500MiB
plan *args:
    @{{ tool }} plan "$@"

# A scenario file from a PyTorch or Burn model: just import torchvision:resnet18 --output resnet18.toml
import *args:
    @{{ tool }} import "$@"

# A program that needs only Burn: just export c3d-512 --output repro
export *args:
    @{{ tool }} export "$@"

# The smallest net that keeps a problem: just shrink my-net.toml --while mismatch --output small.toml
shrink *args:
    @{{ tool }} shrink "$@"

# Faults of backends in random nets: just hunt --backends flex,wgpu
hunt *args:
    @{{ tool }} hunt "$@"

# A commented scenario file to start from: just new my-net
new *args:
    @{{ tool }} new "$@"

# The tests that need only Rust
test *args:
    cargo test --release --workspace "$@"

# rustfmt, clippy, ruff, mypy, import cycles and the docs' links. DOCS_RS lets the CUDA build type-check without its LLVM download.
lint:
    cargo fmt --all --check
    rustfmt --edition 2024 --check docs/fine-tune.rs
    cargo clippy --locked --workspace --all-targets -- -D warnings
    DOCS_RS=1 cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
    ruff format --check .
    ruff check .
    mypy runner/python/*.py runner/python/*/*.py codegen/src/python/*.py models/*/src/*.py scripts/*.py scripts/survey/*.py
    python3 scripts/check_imports.py
    lychee --offline --include-fragments --no-progress *.md docs

# The CPU kernels' tests under Valgrind, which sees a stray access or a value that was never written
memcheck *args:
    export "CARGO_TARGET_$(rustc --print host-tuple | tr a-z- A-Z_)_RUNNER=valgrind -q --error-exitcode=1 --fair-sched=yes"; \
        BURN_TEST_CASES="${BURN_TEST_CASES:-12}" cargo test --release --workspace --test ops -- "$@"

# The tables of docs/performance.md, against the faster of PyTorch's builds: just bench [--pythons A B] [compare's flags]
bench *args:
    cargo run --release --example machine
    cargo build --release
    python3 scripts/bench.py "{{ target }}/release/burn-repro" "$@"

# Their rows for the problems
bench-threads *args:
    @just bench "$@" --only threads

# Their rows for the zoo
bench-zoo *args:
    @just bench "$@" --only zoo

# The convolutions' cost model against the clock, on seeded shapes: just bench-convs [FIRST_SEED COUNT]
bench-convs *args:
    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=68719476736 cargo run --release --example convs -- "$@"

# What burn-meter adds to a step
bench-meter:
    cargo run --release --example overhead

# The tool's claims against measurements on random nets: just survey plan|budget|cures|verify|speed|convs|gpu [flags]
survey *args:
    {{ for_cuda }}cargo build --profile {{ profile }} --features '{{ features }}'
    python3 scripts/survey/survey.py "{{ target }}/{{ profile }}/burn-repro" "$@"

# What `plan --budget` says fits a card, run on stand-in cards: just survey-cards [--nets 40 | --scenarios NAME…]
survey-cards *args:
    #!/usr/bin/env bash
    set -euo pipefail
    . scripts/cuda-toolchain.sh
    cargo build --profile gpu-test --workspace --features "nvrtc,wgpu,fusion${STAND_IN_TUNE-,autotune}"
    STAND_IN_COMPILE=0 stand-in/run python3 scripts/survey/survey.py "{{ target }}/gpu-test/burn-repro" cards --backend cuda "$@"

# The table of docs/import.md; it needs torchvision and transformers
import-check *args:
    cargo build --release
    python3 scripts/import_table.py "{{ target }}/release/burn-repro" "$@"

# Exported programs against `run`, for every built-in scenario and random nets: just export-check [--variant lean]
export-check *args:
    python3 scripts/check_export.py "$@"

# Exported programs with real weights against PyTorch, and the example of docs/fine-tuning.md
pretrained-check *args:
    python3 scripts/check_pretrained.py "$@"
    python3 scripts/check_fine_tuning.py

# Predicted against measured peaks, on a hundred random nets
plan-check: (survey "plan")

# Every scenario on wgpu, verified between flex, wgpu and PyTorch; CI takes a sample
wgpu-check *args:
    cargo build --profile gpu-test --features wgpu,fusion
    scripts/check-on-wgpu "{{ target }}/gpu-test/burn-repro" "$@"

# Every scenario and the libraries' tests on a real card; `just gpu-check parts` lists the parts
gpu-check *args:
    {{ for_cuda }}scripts/gather-cuda "{{ target }}/gpu-check" --profile {{ profile }} --features cuda,fusion,autotune
    "{{ target }}/gpu-check/gpu-check" "$@"

# One archive of gpu-check, for a machine with CUDA 13 but no Cargo and no network
pack-cuda folder="dist":
    #!/usr/bin/env bash
    set -euo pipefail
    . scripts/cuda-toolchain.sh
    staged="$(mktemp -d)"
    trap 'rm -rf "$staged"' EXIT
    scripts/gather-cuda "$staged/gpu-check" --profile {{ profile }} --features nvrtc,wgpu,fusion,autotune
    mkdir -p "$1"
    # The three programs share most of their code, which a long window finds.
    tar -C "$staged" -c gpu-check | xz -T1 --lzma2=preset=6,dict=384MiB,pb=0 > "$1/gpu-check.tar.xz"

# Assembles the scenarios' kernels for an H100 with ptxas, which needs no card: just assemble-kernels c3d-512
assemble-kernels *args:
    #!/usr/bin/env bash
    set -euo pipefail
    . scripts/cuda-toolchain.sh
    cargo build --profile gpu-test --workspace --features "nvrtc,wgpu,fusion${STAND_IN_TUNE-,autotune}"
    scripts/assemble-kernels "{{ target }}/gpu-test/burn-repro" "$@"

# Launches, reads and uploads in a step, and the registers of lean's kernels: just gpu-cost [NAME…] [--by-kernel]
gpu-cost *args:
    #!/usr/bin/env bash
    set -euo pipefail
    . scripts/cuda-toolchain.sh
    cargo build --profile gpu-test --workspace --features nvrtc,wgpu,fusion,burn-meter/train
    python3 scripts/gpu_cost.py "{{ target }}/gpu-test/burn-repro" --ptxas "$(scripts/ptxas-path)" "$@"

# Any recipe on the stand-in driver, with its rows thrown away: just stand-in repro c3d-512
stand-in recipe *args:
    #!/usr/bin/env bash
    set -euo pipefail
    . scripts/cuda-toolchain.sh
    rows="$(mktemp -d)"
    trap 'rm -rf "$rows"' EXIT
    case "$1" in repro | compare | sweep | explain) set -- "$@" --results "$rows" ;; esac
    export "CARGO_TARGET_$(rustc --print host-tuple | tr a-z- A-Z_)_RUNNER=$PWD/stand-in/run"
    just profile=gpu-test features="nvrtc,wgpu,fusion${STAND_IN_TUNE-,autotune}" "$@"
