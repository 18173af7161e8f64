"""Follows docs/fine-tuning.md, and holds its losses against the same training in PyTorch."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from exported import Workspace, call
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
MODEL = "distilbert/distilgpt2"
# As in docs/fine-tune.rs.
BATCH, TOKENS, STEPS, RATE = 4, 64, 20, 2e-4
TOLERANCE = 0.01


def with_adapters(first: dict[str, torch.Tensor], table: str) -> tuple[Any, list[torch.Tensor]]:
    """The frozen model without dropout, and adapters that start as Burn's did."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)
    trained = []
    for field, _, name, *_ in (
        line.split("\t") for line in table.splitlines() if ".base.weight\t" in line
    ):
        down, up = (first[field.replace("base", part)].requires_grad_() for part in ("down", "up"))
        layer = model.get_submodule(name.removesuffix(".weight"))
        layer.register_forward_hook(lambda _, x, y, down=down, up=up: y + x[0] @ down @ up)
        trained += [down, up]
    return model, trained


def in_pytorch(model: Any, trained: list[torch.Tensor], tokens: list[int]) -> list[float]:
    size, optimizer, losses = BATCH * (TOKENS + 1), torch.optim.AdamW(trained, RATE), []
    batches = torch.tensor(tokens[: len(tokens) // size * size]).view(-1, BATCH, TOKENS + 1)
    for rows in (batches[step % len(batches)] for step in range(STEPS)):
        loss: Any = F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> int:
    workspace, weights = Workspace.built(), hf_hub_download(MODEL, "model.safetensors")
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).encode(
        (ROOT / "README.md").read_text()
    )
    with tempfile.TemporaryDirectory() as name:
        scenario, project, text = (
            Path(name, part) for part in ("lora.toml", "tuned", "tokens.txt")
        )
        text.write_text(" ".join(map(str, tokens)))
        flags = ["--lora", "8", "--no-dropout", "--python", sys.executable]
        call(workspace.tool, "import", f"hf:{MODEL}", *flags, "--output", scenario)
        call(workspace.tool, "export", scenario, "--variant", "lean", "--output", project)
        program = workspace.compile(project, ROOT / "docs/fine-tune.rs")
        call(program, weights, text, project / "first.safetensors", "0")
        found = [
            float(loss)
            for loss in call(program, weights, text, project / "last.safetensors").split()
        ]
        first, table = (
            load_file(project / "first.safetensors"),
            (project / "tensor-names.tsv").read_text(),
        )
        expected = in_pytorch(*with_adapters(first, table), tokens)
    error = max(abs(own / other - 1) for own, other in zip(found, expected, strict=True))
    print(
        f"The loss goes from {found[0]:.4f} to {found[-1]:.4f}, "
        f"and in PyTorch from {expected[0]:.4f} to {expected[-1]:.4f}."
    )
    print(f"The largest relative difference in {STEPS} steps is {error:.1e}.")
    return int(not error <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
