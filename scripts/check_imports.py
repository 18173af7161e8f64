"""Fails if the files of a crate import each other in a circle (a module and its children may), or
if the engine imports the command line or the views."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]


def expand(tree: str) -> Iterator[Module]:
    """The paths in a `use` tree."""
    innermost = re.search(r"((?:\w+::)*)\{([^{}]*)\}", tree)
    if innermost:
        prefix, items = innermost.groups()
        flat = ",".join(prefix + item for item in items.split(",") if item)
        yield from expand(tree[: innermost.start()] + flat + tree[innermost.end() :])
    else:
        yield from (tuple(path.split("::")) for path in tree.split(",") if path)


def paths(source: str, pattern: str) -> Iterator[Module]:
    for tree in re.findall(pattern, source):
        yield from expand(re.sub(r"\s+as\s+\w+|\s", "", tree))


def absolute(module: Module, path: Module) -> Module:
    if path[0] == "crate":
        return path[1:]
    if path[0] == "super":
        return absolute(module[:-1], path[1:] or ("self",))
    return module + path


def cycle_in(folder: Path) -> list[Module]:
    sources: dict[Module, str] = {}
    for file in folder.rglob("*.rs"):
        parts = file.relative_to(folder).with_suffix("").parts
        code = re.sub(r"//.*", "", file.read_text()).split("#[cfg(test)]\nmod tests {")[0]
        sources[parts[:-1] if parts[-1] in ("lib", "main", "mod") else parts] = code
    exported = {
        (*module, path[-1]): absolute(module, path)
        for module, code in sources.items()
        for path in paths(code, r"(?m)^pub\S* use ([^;]+);")
    }

    def nearest(path: Module) -> Module:
        return next(path[:end] for end in range(len(path), -1, -1) if path[:end] in sources)

    def file_of(path: Module) -> Module:
        origin = exported.get(path[: len(nearest(path)) + 1], path)
        return nearest(path) if nearest(origin) == nearest(path) else file_of(origin)

    imports: dict[Module, set[Module]] = {}
    for module, code in sources.items():
        used = paths(code, r"use ((?:crate|super)::[^;]+);")
        named = paths(code, r"\b((?:crate|super)(?:::\w+)+)")
        for target in {file_of(absolute(module, path)) for path in (*used, *named)}:
            # Whole folders count as one, so that a circle cannot hide in their children.
            forks = [at for at, (a, b) in enumerate(zip(module, target, strict=False)) if a != b]
            if forks:
                imports.setdefault(module[: forks[0] + 1], set()).add(target[: forks[0] + 1])
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []


def main() -> None:
    root = Path(__file__).parent.parent
    cycles = {src: cycle_in(src) for src in (*root.glob("*/src"), *root.glob("models/*/src"))}
    for src, cycle in cycles.items():
        if cycle:
            print(f"{src.relative_to(root)}: {' <- '.join('::'.join(part) for part in cycle)}")
    engine = (root / "runner/src/engine").glob("*.rs")
    upward = [file for file in engine if re.search(r"\b(clap|cli|views)::", file.read_text())]
    for file in upward:
        print(f"{file.relative_to(root)} imports the command line or the views")
    sys.exit(any(cycles.values()) or bool(upward))


if __name__ == "__main__":
    main()
