"""Builds an exported project on the workspace's own libraries, which takes only seconds."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

# As in the exported manifest.
ALLOWED = ["approx_constant", "excessive_precision", "too_many_arguments"]


class Miss(Exception):
    pass


def call(*words: str | Path) -> str:
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Miss(f"`{Path(words[0]).name}` failed:\n{done.stdout[-1500:]}{done.stderr[:3000]}")
    return done.stdout


@dataclass
class Workspace:
    tool: Path
    burn: Path
    lean: Path

    @classmethod
    def built(cls) -> "Workspace":
        lines = call("cargo", "build", "--release", "--message-format=json").splitlines()
        files = {
            m["target"]["name"]: m["filenames"] for m in map(json.loads, lines) if "filenames" in m
        }
        return cls(*(Path(files[name][0]) for name in ("burn-repro", "burn", "burn_lean")))

    def compile(self, project: Path, main: Path | None = None) -> Path:
        """The program, free of rustfmt's and clippy's warnings. `main` replaces its own."""
        flags = ["--edition=2024", "-Dwarnings", *(f"-Aclippy::{name}" for name in ALLOWED)]
        flags += [f"--extern=burn={self.burn}", f"-Ldependency={self.burn.parent}"]
        if "burn-lean" in (project / "Cargo.toml").read_text():
            flags.append(f"--extern=burn_lean={self.lean}")
        if (library := project / "src/lib.rs").exists():
            call("rustfmt", "--edition=2024", "--check", library)
            named = ["--crate-type=lib", "--crate-name=reproducer", "--out-dir", str(project)]
            call("clippy-driver", library, *flags, *named)
            flags.append(f"--extern=reproducer={project}/libreproducer.rlib")
        call("rustfmt", "--edition=2024", "--check", project / "src/main.rs")
        call("clippy-driver", main or project / "src/main.rs", *flags, "-o", project / "program")
        return project / "program"
