#!/usr/bin/env python3
"""Makes the fixtures of DeepSeek-V4's MTP head, Gemma 4's assistants and EAGLE-3 in tests/fixtures/drafters.

The assistants and EAGLE-3 draft for models of tests/fixtures/published, so this must run again when those change.
"""

import argparse
from pathlib import Path

import torch

from drafters import deepseek4, eagle3, gemma4_assistant

KINDS = ["deepseek4", "assistant", "eagle3"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout of llama.cpp, for its converter")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    if "deepseek4" in arguments.only:
        deepseek4.make(arguments.llama_cpp)
    if "assistant" in arguments.only:
        torch.manual_seed(1)
        gemma4_assistant.make("gemma4-e2b", "gemma4_assistant", arguments.llama_cpp)
        gemma4_assistant.make("gemma4_unified", "gemma4_unified_assistant", None)
    if "eagle3" in arguments.only:
        torch.manual_seed(1)
        for drafter in eagle3.DRAFTERS_TO_MAKE:
            eagle3.make(drafter, arguments.llama_cpp)


if __name__ == "__main__":
    main()
