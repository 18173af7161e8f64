set positional-arguments

# CUDA, with fusion and autotune, where there is an NVIDIA driver. Override it as `just features=wgpu,fusion …`.
features := `nvidia-smi -L > /dev/null 2>&1 && echo cuda,fusion,autotune || true`
tool := "cargo run --release --features '" + features + "' --"
cuda_tool := "cargo run --release --features cuda,fusion,autotune --"

_default:
    @just --list --unsorted

# Train, measure and log: just repro c3d-512 [flags]
repro *args:
    @{{ if features == "" { "echo 'No NVIDIA driver found: building for flex, the CPU backend.' >&2" } else { "true" } }}
    @{{ tool }} run "$@"

# The scenarios, their variants and keys
list *args:
    @{{ tool }} list "$@"

# Which backends work here
doctor *args:
    @{{ tool }} doctor "$@"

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

# A commented scenario file to start from: just new my-net
new *args:
    @{{ tool }} new "$@"

# The tests that need only Rust
test *args:
    cargo test --release --workspace "$@"

# rustfmt, clippy, ruff and mypy. DOCS_RS lets the CUDA build type-check without its LLVM download.
lint:
    cargo fmt --all --check
    cargo clippy --locked --workspace --all-targets -- -D warnings
    DOCS_RS=1 cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
    ruff format --check .
    ruff check .
    mypy runner/python/*.py models/*/src/*.py

# The table of docs/performance.md: every scenario on flex and PyTorch, interleaved, at full size
bench *args:
    cargo run --release --example machine
    for scenario in split-regressor giant-conv1d c3d-256 c3d-512 nas-15 unet2d; do \
        cargo run --release -- compare $scenario --backends flex,pytorch --relative-to pytorch "$@" || exit; \
    done
    cargo run --release -- compare pixelcnn3d --backends flex,pytorch --relative-to pytorch --steps 30 "$@"

# Predicted against measured peaks, on a hundred random nets
plan-check:
    cargo test --release --workspace --test predictions -- --ignored --nocapture

# Every scenario on a real card, on Burn and on PyTorch: appends the rows, then verifies
gpu-check *args:
    #!/usr/bin/env sh
    {{ cuda_tool }} doctor || exit
    status=0
    for scenario in $({{ cuda_tool }} list | sed -n 's/^\([a-z0-9-]*\): .*/\1/p'); do
        # Autotune would never finish stock giant-conv1d.
        [ "$scenario" = giant-conv1d ] && variants=matmul,lean || variants=all
        {{ cuda_tool }} run "$scenario" --backend cuda --variant $variants "$@" || status=1
        {{ cuda_tool }} run "$scenario" --backend pytorch-cuda "$@" || status=1
        {{ cuda_tool }} verify "$scenario" --quick --backends cuda,pytorch-cuda || status=1
    done
    exit $status
