"""The fixture models as transformers runs them, for the fixtures that add a part to one."""

import numpy as np
import torch

import family_reference
import make_families
import make_fixtures
import reference
import weights
from families.base import Family
from packing import Stored
from spec import Spec, Tensor
from tensors import tensor_table


def rebuild(name: str) -> tuple[Spec, torch.nn.Module]:
    """Draws the weights again, as the script that made the fixture did."""
    s = make_families.MODELS.get(name) or make_fixtures.MODELS[name]
    return s, draw(s)


def draw_weights(s: Spec) -> dict[Tensor, Stored]:
    rng = np.random.default_rng(1)
    return {t: weights.draw(rng, s, t) for t in (s.table() if isinstance(s, Family) else tensor_table(s))}


def draw(s: Spec) -> torch.nn.Module:
    if isinstance(s, Family):
        return family_reference.build(s, {t.name: each for t, each in draw_weights(s).items()})
    parameters = weights.parameters(s, draw_weights(s))
    if s.shards:
        rounded = {key: torch.from_numpy(x).to(reference.DTYPES[s.packing]) for key, x in parameters.items()}
        parameters = {key: x.float().numpy() for key, x in rounded.items()}
    return reference.model(s, parameters)
