"""Holds exported programs against PyTorch, with real weights from Hugging Face."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from exported import Miss, Workspace, call
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parent.parent
MODELS = [
    "distilbert/distilgpt2",
    "google-bert/bert-base-uncased",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
]
TOLERANCE = 1e-4
# It prints the loss of the net, in eval mode, on the tensors of a file.
DRIVER = """
use burn::{prelude::*, store::{ModuleStore, SafetensorsStore, bridge}};
fn main() {
    let (files, device) = (Vec::from_iter(std::env::args()), Device::flex());
    let model = reproducer::weights::load(reproducer::model::Net::new(&device), &files[1]);
    let model = model.unwrap_or_else(|errors| panic!("{errors}"));
    let given = SafetensorsStore::from_file(&files[2]).get_all_tensors().unwrap().clone();
    let read = |name: &str| bridge::to_data(&given[name]).unwrap();
    let logits = model.forward(ARGUMENTS);
    let classes = *logits.dims().last().unwrap() as i64;
    let criterion = nn::loss::CrossEntropyLossConfig::new().init(&device);
    let labels = Tensor::from_data(read("labels"), &device);
    let loss = criterion.forward(logits.reshape([-1, classes]), labels);
    println!("{}", loss.into_scalar::<f32>());
}
"""


def real_input(name: str, model: Any) -> dict[str, torch.Tensor]:
    """The README, or pictures of a fractal, at another batch and length than the import's."""
    if model.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokens = tokenizer((ROOT / "README.md").read_text(), return_tensors="pt").input_ids
        rows = tokens[0, : 3 * 48].view(3, 48)
        return {"x": rows[:, :-1].contiguous(), "labels": rows[:, 1:].flatten()}
    from PIL import Image

    fractal = Image.effect_mandelbrot((448, 448), (-2, -1.5, 1, 1.5), 100)
    images = [
        Image.merge("RGB", [fractal.rotate(30 * at * band) for band in range(3)]) for at in range(3)
    ]
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    return {"x": pixels.pixel_values, "labels": torch.tensor([1, 500, 999])}


def reference(name: str, given: Path) -> float:
    """Writes the input, and gives PyTorch's loss on it."""
    config = transformers.AutoConfig.from_pretrained(name)
    # The config of one of timm's models names no class.
    (kind,) = config.architectures or ["AutoModelForImageClassification"]
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    tensors = real_input(name, model)
    save_file(tensors | {"zeros": torch.zeros_like(tensors["x"])}, given)
    with torch.no_grad():
        logits = model.eval()(tensors["x"]).logits
    return float(F.cross_entropy(logits.flatten(0, -2), tensors["labels"]))


def in_two_shards(weights: Path, folder: Path) -> Path:
    tensors = list(load_file(weights).items())
    folder.mkdir()
    for shard in range(2):
        save_file(dict(tensors[shard::2]), folder / f"model-{shard}.safetensors")
    return folder


def exported(workspace: Workspace, scenario: str, variant: str, project: Path) -> Path:
    call(workspace.tool, "export", scenario, "--variant", variant, "--output", project)
    source = (project / "src/model.rs").read_text()
    inputs = re.findall(r"pub fn forward\(&self(.*)\)", source)[0].count("Tensor<")
    # The zoo's BERT also takes its tokens' types.
    names = ["x", "zeros"][:inputs]
    arguments = ", ".join(f'Tensor::from_data(read("{name}"), &device)' for name in names)
    (driver := project.with_name("driver.rs")).write_text(DRIVER.replace("ARGUMENTS", arguments))
    return workspace.compile(project, driver)


def check_refusals(program: Path, shards: Path) -> None:
    """Spoils the shards in each way that loading must refuse."""
    first, second = sorted(shards.iterdir())
    tensors = load_file(first)
    name = next(name for name in tensors if name.endswith(".weight"))
    wrong = torch.zeros(3, 5)

    def must_say(*causes: str) -> None:
        ended = subprocess.run([program, shards], capture_output=True, text=True)
        if ended.returncode == 0 or not all(cause in ended.stderr for cause in causes):
            raise Miss(f"the error lacks one of {causes}: {ended.stderr[:500]}")

    save_file({name: wrong}, second)
    must_say("two files in", name)
    first.unlink()
    save_file({name: wrong, "stray.weight": wrong.clone()}, second)
    must_say("the file lacks", f"`{name}` is [3, 5]", "has `stray.weight`")


def exported_losses(
    workspace: Workspace, scenario: str, weights: Path, given: Path
) -> tuple[float, float]:
    """That of `stock` from the file, and that of `lean` from shards of it."""
    project, shards = given.with_name("project"), in_two_shards(weights, given.with_name("shards"))
    stock = float(call(exported(workspace, scenario, "stock", project), weights, given))
    program = exported(workspace, scenario, "lean", project)
    lean = float(call(program, shards, given))
    check_refusals(program, shards)
    return stock, lean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=MODELS, help="NAME, or NAME=SCENARIO for one of the zoo"
    )
    args, workspace, misses = parser.parse_args(), Workspace.built(), 0
    for name, _, scenario in (model.partition("=") for model in args.models):
        with tempfile.TemporaryDirectory() as folder:
            weights = Path(hf_hub_download(name, "model.safetensors"))
            given = Path(folder, "given.safetensors")
            expected = reference(name, given)
            try:
                if not scenario:
                    scenario = f"{folder}/model.toml"
                    call(
                        workspace.tool,
                        "import",
                        f"hf:{name}",
                        "--output",
                        scenario,
                        "--python",
                        sys.executable,
                    )
                losses = exported_losses(workspace, scenario, weights, given)
            except Miss as miss:
                print(f"{name}: MISS: {miss}", flush=True)
                misses += 1
                continue
        error = max(abs(loss - expected) for loss in losses)
        misses += not error <= TOLERANCE
        print(
            f"{name}: PyTorch {expected:.6f}, stock {losses[0]:.6f}, lean {losses[1]:.6f}, "
            f"error {error:.1e}",
            flush=True,
        )
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
