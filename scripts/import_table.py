"""Prints the table of docs/import.md: `import --check` on the smallest model of each family."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

# With the side of the images, where the model needs its own.
TORCHVISION = {
    "alexnet": 96,
    "inception_v3": 299,
    "maxvit_t": 224,
    "vit_b_32": 224,
} | dict.fromkeys(
    [
        "convnext_tiny",
        "densenet121",
        "efficientnet_b0",
        "efficientnet_v2_s",
        "googlenet",
        "mnasnet0_5",
        "mobilenet_v2",
        "mobilenet_v3_small",
        "regnet_y_400mf",
        "resnet18",
        "resnext50_32x4d",
        "shufflenet_v2_x0_5",
        "squeezenet1_1",
        "swin_t",
        "swin_v2_t",
        "vgg11",
        "wide_resnet50_2",
    ],
    64,
)
SMALL = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "intermediate_size": 48,
}
HUGGING_FACE: dict[str, dict[str, int]] = {
    "gpt2": {"n_embd": 32, "n_head": 4, "n_layer": 3, "vocab_size": 100},
    "bert": SMALL | {"vocab_size": 100},
    "llama": SMALL | {"num_key_value_heads": 2, "vocab_size": 100},
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_heads": 4,
        "num_layers": 3,
        "vocab_size": 100,
    },
    "whisper": {
        "d_model": 24,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
        "max_source_positions": 16,
    },
    "vit": SMALL | {"image_size": 32, "patch_size": 8},
}


def row(tool: str, folder: Path, name: str) -> tuple[bool, str]:
    kind, _, model = name.partition(":")
    if kind == "hf":
        (folder / model).mkdir()
        config = {"model_type": model} | HUGGING_FACE[model]
        (folder / model / "config.json").write_text(json.dumps(config))
        words = [f"hf:{folder / model}"]
    else:
        words = [name, "--input", f"2,3,{TORCHVISION[model]},{TORCHVISION[model]}"]
    output = folder / f"{kind}-{model}.toml"
    command = [tool, "import", *words, "--output", str(output), "--check", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    found = json.loads(done.stdout or "{}")
    if done.returncode:
        cause = found.get("check") or done.stderr.strip()[-300:]
        return False, f"| `{name}` | | | | fails: {cause} |"
    sizes = f"{found['params']:,} | {found['layers']} | {len(output.read_text().splitlines())}"
    return True, f"| `{name}` | {sizes} | passes (`{found['check']['method']}`) |"


def main() -> int:
    known = [f"torchvision:{name}" for name in sorted(TORCHVISION)] + [
        f"hf:{name}" for name in HUGGING_FACE
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", help="the burn-repro binary")
    parser.add_argument("--only", nargs="+", choices=known, default=known, metavar="SOURCE")
    args = parser.parse_args()
    print("| source | parameters | layers | lines | `--check` |\n| --- | --: | --: | --: | --- |")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only:
            has_passed, line = row(args.tool, Path(folder), name)
            failures += not has_passed
            print(line, flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
