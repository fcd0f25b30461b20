#!/usr/bin/env python3
"""Compiles the released examples and the programs of the released manual, unchanged, against the present crate.

They come from the repository's history, so a shallow clone must first be deepened.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "ff7b449"
# It needs `unstable-kernels`, which may change in any release.
UNSTABLE = {"examples/anchor_kernels.rs"}
# The crates that those programs name.
CRATES = {"tensorweld", "serde"}


def output_of(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def released_programs() -> Iterator[tuple[str, str]]:
    """The name and the source of each program."""
    for path in output_of("git", "ls-tree", "-r", "--name-only", RELEASE, "examples", "docs").split():
        if path.endswith(".rs") and path not in UNSTABLE:
            yield path, output_of("git", "show", f"{RELEASE}:{path}")
        elif path.endswith(".md"):
            blocks = re.findall(r"^```rust.*?\n(.*?)^```", output_of("git", "show", f"{RELEASE}:{path}"), re.M | re.S)
            yield from ((f"{path}, program {nth}", block) for nth, block in enumerate(blocks, 1))


def libraries() -> dict[str, Path]:
    """The file of each of CRATES, as `cargo test` builds it."""
    found = {}
    for line in output_of("cargo", "test", "--quiet", "--no-run", "--message-format", "json").splitlines():
        message = json.loads(line)
        if message["reason"] == "compiler-artifact" and message["target"]["name"] in CRATES:
            # Build scripts have a serde of their own, which lacks the default features.
            for file in message["filenames"]:
                if file.endswith(".rlib") and "default" in message["features"]:
                    found[message["target"]["name"]] = Path(file)
    return found


def main() -> int:
    crates = libraries()
    flags = ["--edition=2024", "--crate-type=lib", "--emit=metadata", "--cap-lints=allow"]
    flags += [f"-Ldependency={crates['serde'].parent}", *(f"--extern={name}={file}" for name, file in crates.items())]
    programs = list(released_programs())
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for name, source in programs:
            compiled = subprocess.run(["rustc", *flags, "--out-dir", scratch, "-"], input=source, text=True)
            if compiled.returncode != 0:
                print(f"{name} of {RELEASE} no longer compiles", file=sys.stderr)
                failures += 1
    print(f"{len(programs) - failures} of {len(programs)} released programs compile")
    return 1 if failures or not programs else 0


if __name__ == "__main__":
    sys.exit(main())
