"""What the drafters' fixtures share: their models, and the form of their expected values."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from published import model as models
from published.cases import CASES

FIXTURES = Path(__file__).parents[2] / "tests/fixtures"
DRAFTERS = FIXTURES / "drafters"
#: The positions at which drafts begin: the first that can, around the window's end, and on both sides of a page's end.
POSITIONS = [1, 2, 23, 24, 25, 40, 62, 64, 65, 90]
DRAFT_LENGTH = 5


def published_model(name: str) -> tuple[Any, list[int]]:
    """A model of tests/fixtures/published, and its tokens."""
    folder = FIXTURES / "published" / name
    case = next(case for case in CASES if case.name == name)
    return models.load(case, folder), [int(token) for token in folder.with_suffix(".tokens").read_text().split()]


def write_expected(stem: Path, drafts: dict[int, Tensor]) -> None:
    """`drafts` has, for each position, the logits of every token of the greedy draft that begins there."""
    lines = [[position, *logits.argmax(-1).tolist()] for position, logits in drafts.items()]
    best = torch.cat(list(drafts.values())).topk(2).values
    assert (best[:, 0] - best[:, 1]).min() > 1e-3, "a draft token is nearly tied"
    stem.with_suffix(".drafts").write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    np.save(stem.with_suffix(".logits.npy"), torch.stack([logits[0] for logits in drafts.values()]).numpy())
    print(stem.name, f"has {len({token for line in lines for token in line[1:]})} distinct draft tokens")


def read_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_text())
    return config
