"""One edit of a fixture's settings, and the file that holds a fixture's cases."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from packing import Array

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures"
#: The maximum number of a fixture's tokens that are run. They reach past every window and top-k.
POSITIONS = 40
#: How many of the last position's logits are kept.
KEPT = 12


@dataclass
class Case:
    """One edit. A GGUF key is named without its architecture, and a folder's setting as `file/field/field`."""

    set: dict[str, Any] = field(default_factory=dict)
    remove: list[str] = field(default_factory=list)
    #: Whether published files have the like, so that a refusal will not do.
    required: bool = False


def other_values(value: object) -> Iterator[object]:
    """Values of the same type that a forward pass would notice, if it reads the setting at all."""
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (value + 1, value // 2) if value > 1 else (value + 1,)
    elif isinstance(value, float):
        yield 0.05 if abs(value) < 1e-3 else value / 2
    elif isinstance(value, list) and value != value[::-1]:
        yield value[::-1]


def digest(logits: Array) -> list[float]:
    return [float(f"{logit:.6g}") for logit in logits[-1, :KEPT]]


def write(name: str, head: dict[str, Any], cases: Iterable[Case], run: Callable[[Case], dict[str, Any] | None]) -> None:
    """The first line is `head` and the result of the unedited model. A case has a result only if that differs.

    `run` gives None for a case that the peer refuses, which is left out.
    """
    base = run(Case())
    assert base, f"{name} does not run"
    lines = [head | base]
    for case in cases:
        result = run(case)
        if result is None or not np.isfinite(result.get("logits", 0)).all():
            assert not case.required, f"{name} does not run with {case}"
            continue
        is_same = "logits" in result and np.allclose(result["logits"], base["logits"], rtol=0, atol=1e-5)
        edits = {key: value for key, value in vars(case).items() if value}
        lines.append(edits if is_same else edits | result)
    (FIXTURES / "settings").mkdir(exist_ok=True)
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (FIXTURES / "settings" / f"{name}.jsonl").write_text(text)
    print(f"{name}: {len(lines) - 1} cases", flush=True)


def tokens_of(model: str) -> list[int]:
    return [int(token) for token in (FIXTURES / model).with_suffix(".tokens").read_text().split()[:POSITIONS]]
