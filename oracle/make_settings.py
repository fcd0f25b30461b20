#!/usr/bin/env python3
"""Regenerates tests/fixtures/settings: edits of the fixture models' settings, each with its result in a peer.

Every key of a GGUF fixture and every field of a folder's config.json is left out and changed in turn, and others are
added. llama.cpp runs the GGUF files, and transformers the folders. The tests make the same edits.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import transformers

from settings import folders, ggufs

TARGETS: dict[str, Callable[[], None]] = {
    **{f"{name}.gguf": partial(ggufs.make, name) for name in ggufs.MODELS},
    **{model.split("/")[1]: partial(folders.make, model) for model in folders.MODELS},
    "generation": folders.make_generation,
    "tower": folders.make_tower,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS), metavar="NAME")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    for name in args.only:
        TARGETS[name]()


if __name__ == "__main__":
    main()
