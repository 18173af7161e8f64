"""One seeded net, and the tool that is asked about it."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

MIB = 1 << 20
# Each claim that a net was held to, and how it missed, or "" if it did not.
Results = Iterator[tuple[str, str]]


@dataclass
class Trial:
    tool: str
    backend: str
    folder: Path
    seed: int
    # Of `lean`'s time over another's, from all trials, by what they are.
    ratios: dict[str, list[float]]
    # A built-in name in place of the seed's net.
    scenario: str = "net.toml"
    cards_gib: list[int] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)

    def write(self, elements: int, *flags: str) -> None:
        words = ["random-net", str(self.seed), str(elements), *flags]
        (self.folder / "net.toml").write_text(self.call(words).stdout)

    def write_large(self) -> None:
        self.write(int(10 ** Random(self.seed).uniform(5.6, 6.4)))

    def text(self) -> str:
        return (self.folder / "net.toml").read_text()

    def call(self, words: list[str]) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.tool, *words],
            cwd=self.folder,
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
            check=False,
        )

    def ask(self, command: str, flags: str = "") -> Any:
        """The command's JSON, or None where it refuses the net."""
        words = [command, self.scenario, "--backend", self.backend, "--json", *shlex.split(flags)]
        return json.loads(self.call(words).stdout or "null")

    def may_be_in_range(self, flags: str = "") -> bool:
        """Leaves room for a prediction that is wrong by half."""
        planned = self.ask("plan", f"--by-rules {flags}")
        return bool(planned) and 5 * MIB <= planned["peak_bytes"] <= 300 * MIB
