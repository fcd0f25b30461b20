#!/usr/bin/env python3
"""Fails if the source files of a crate import each other in a cycle, which would leave no order to read them in.

A file depends on the file that defines each name it reaches by a path. Declaring a module or re-exporting a name is no
dependency, and unit tests are left out.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMMENT_OR_STRING = re.compile(r'//[^\n]*|r#".*?"#|\'(?:\\.|[^\\\'])\'|"(?:[^"\\]|\\.)*"', re.DOTALL)
INLINE_TESTS = re.compile(r"#\[cfg\(test\)\]\s*mod \w+ \{.*", re.DOTALL)
USE = re.compile(r"(pub(?:\([\w: ]+\))? )?\buse ([^;<]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")

ModulePath = tuple[str, ...]


@dataclass
class Module:
    file: Path
    # The paths that its own code reaches.
    paths: list[ModulePath] = field(default_factory=list)
    # Each imported or re-exported name, with the path that it stands for.
    aliases: dict[str, ModulePath] = field(default_factory=dict)


def flatten(tree: str) -> Iterator[tuple[ModulePath, str]]:
    """The paths of a `use` tree, each with the name that it binds."""
    prefixes: list[ModulePath] = [()]
    for text, mark in re.findall(r"([^{},]*)([{},]|$)", tree):
        path_text, _, alias = " ".join(text.split()).partition(" as ")
        path = prefixes[-1] + tuple(part for part in path_text.split("::") if part and part != "self")
        if mark == "{":
            prefixes.append(path)
            continue
        if path_text:
            yield path, alias or path[-1]
        if mark == "}":
            prefixes.pop()


def read_module(file: Path) -> Module:
    module = Module(file)
    code = INLINE_TESTS.sub("", COMMENT_OR_STRING.sub("", file.read_text()))
    body = USE.sub("", code)
    for visibility, tree in USE.findall(code):
        for path, name in flatten(tree):
            module.aliases[name] = path
            if not visibility or re.search(rf"(?<!::)\b{re.escape(name)}\b", re.sub(r"\bmod \w+;", "", body)):
                module.paths.append(path)
    module.paths += [tuple(path.split("::")) for path in PATH.findall(body)]
    return module


def read_crate(source: Path) -> dict[ModulePath, Module]:
    modules = {}
    for file in source.rglob("*.rs"):
        parts = file.relative_to(source).with_suffix("").parts
        if "tests" not in parts and parts != ("main",):
            modules[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = read_module(file)
    return modules


def resolve(modules: dict[ModulePath, Module], start: ModulePath, path: ModulePath) -> ModulePath | None:
    """The module that defines what `path` names in the module `start`, or None if another crate does."""
    here = start
    for index, part in enumerate(path):
        alias = modules[here].aliases.get(part)
        if part == "crate":
            here = ()
        elif part == "super":
            here = here[:-1]
        elif (*here, part) in modules:
            here = (*here, part)
        elif alias and alias[0] != part:
            return resolve(modules, here, alias + path[index + 1 :])
        else:
            return here if index > 0 else None
    return here


def cycles(source: Path) -> Iterator[list[Path]]:
    modules = read_crate(source)
    imports = {}
    for name, module in modules.items():
        targets = (resolve(modules, name, path) for path in module.paths)
        imports[name] = {target for target in targets if target is not None and target != name}
    while True:
        try:
            TopologicalSorter(imports).prepare()
            return
        except CycleError as error:
            cycle = error.args[1][::-1]
            yield [modules[name].file.relative_to(source) for name in cycle]
            imports[cycle[-2]].remove(cycle[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crates", nargs="*", type=Path, help="folders of crates; the default is all of them")
    everywhere = [lib.parent.parent for depth in ("", "*/", "*/*/") for lib in ROOT.glob(f"{depth}src/lib.rs")]
    found = 0
    for crate in parser.parse_args().crates or sorted(everywhere):
        for cycle in cycles(crate / "src"):
            print(f"{crate.resolve().name}: {' imports '.join(map(str, cycle))}")
            found += 1
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
