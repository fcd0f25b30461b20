#!/usr/bin/env python3
"""Checks tensorweld against other implementations, on models too large for `cargo test`.

    accuracy.py tokens FOLDER MODEL...   token ids of awkward text, against the tokenizers library
    accuracy.py float FOLDER MODEL...    float-mode logits, against transformers
    accuracy.py kl FOLDER MODEL...       the fast path's distance from transformers, against llama.cpp's
    accuracy.py cache FOLDER MODEL...    the KL that each type of cache adds, with float activations
    accuracy.py rounding FOLDER MODEL... the KL that each of --activations adds to float mode on the CPU
    accuracy.py peer GGUF MODEL...       the fast path's logits, against llama.cpp's on the same weights
    accuracy.py medians GGUF MODEL...    the same for experts and chosen keys, where near ties flip at a few positions

FOLDER is the published safetensors folder that each MODEL was made from. The exit status is 1 if a check fails.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[1]
FLOAT_MODE = ("--activations", "f32", "--kv-dtype", "f32")
# Limits on the relative L2 error of one position's logits.
FLOAT_LIMIT, FAST_MEDIAN_LIMIT, FAST_LIMIT = 2e-4, 0.04, 0.15
INT8_CACHE_LIMIT = 0.005  # about what Q8_0 weights cost
ROUNDING_LIMITS = {"auto": 0.005, "fp8": 0.05}
STRETCH = 1024  # GLM's indexer drops no key in the first two
KL_LIMIT = 1.1  # as a multiple of llama.cpp's
AWKWARD_TEXTS = [
    "",
    " ",
    "  two  spaces,   three and a trailing one ",
    "tabs\tand\r\nline ends\n\n\n \n\tthen more\r",
    "I'm sure they'LL say it's O'Neill's ’til we've gone",
    "1 12 123 1234567 3.14159 1,000,000 x2 ٣٤٥ ½ Ⅷ",
    "caf\u00e9 and cafe\u0301; \u212b and \u00c5; \ufb01ne",
    "盆栽を育てる。한국어 مرحبا שלום नमस्ते สวัสดี",
    "👩\u200d👩\u200d👧 🇯🇵 👍🏽 \U0010ffff",
    "\ufeffmark, no\u00a0break, zero\u200bwidth, wide\u3000space, \x00\x01\x1b[0m\x7f\x85",
    "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n <|endoftext|> <|im_end <|im_<|im_end|>",
    'fn main() {\n    println!("{:?}", &x[..=1]); // ->> !!!\n}\n',
    "a" * 300 + " " * 100 + "=" * 100,
]

Logits = NDArray[Any]  # [tokens, vocabulary]; row t follows token t


class Verdict(NamedTuple):
    model: Path
    passed: bool
    figures: str


def tensorweld(args: argparse.Namespace, *words: str | Path, stdin: str = "") -> str:
    done = subprocess.run([args.bin, *words], input=stdin.encode(), capture_output=True, check=False)
    if done.returncode:
        raise SystemExit(f"tensorweld {words[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode()


def our_logits(args: argparse.Namespace, model: Path, tokens: list[int], *flags: str) -> Logits:
    with tempfile.TemporaryDirectory() as folder:
        ids, out = Path(folder, "tokens"), Path(folder, "logits.npy")
        ids.write_text(" ".join(map(str, tokens)))
        tensorweld(args, "logits", model, "--tokens", ids, "--out", out, "--device", args.device, *flags)
        return np.asarray(np.load(out))


# The other implementations are imported where they are used: each takes seconds to load, and no check needs all.


def encode(folder: Path, text: str) -> list[int]:
    from tokenizers import Tokenizer

    return list(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids)


def transformers_logits(folder: Path, tokens: list[int]) -> Logits:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    with torch.no_grad():
        return np.asarray(model(torch.tensor([tokens]), use_cache=False).logits[0].numpy())


def llama_cpp_logits(model: Path, tokens: list[int]) -> Logits:
    from llama_cpp import Llama

    llama = Llama(str(model), n_ctx=max(len(tokens), 512), logits_all=True, verbose=False)
    llama.eval(tokens)
    return np.array(llama.scores[: len(tokens)])


def errors(got: Logits, want: Logits) -> NDArray[Any]:
    """The relative L2 error at each position."""
    return np.asarray(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1))


def mean_kl(got: Logits, want: Logits) -> float:
    """KL(want ‖ got) in nats, averaged over positions."""

    def log_softmax(logits: Logits) -> Logits:
        shifted = logits.astype(np.float64) - logits.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))

    rows = zip(map(log_softmax, want), map(log_softmax, got), strict=True)
    return float(np.mean([np.exp(p) @ (p - q) for p, q in rows]))


def prose(args: argparse.Namespace, default_count: int) -> list[int]:
    """The first tokens of `--text`, without its indentation and line breaks, which are too easy to predict."""
    text = " ".join(args.text.read_text(encoding="utf-8").split())
    return encode(args.reference, text)[: args.tokens or default_count]


def check_tokens(args: argparse.Namespace) -> Iterator[Verdict]:
    want = {text: encode(args.reference, text) for text in [*AWKWARD_TEXTS, args.text.read_text(encoding="utf-8")]}
    for model in args.models:
        got = {text: list(map(int, tensorweld(args, "tokenize", model, stdin=text).split())) for text in want}
        wrong = [f"\n  differs on {text[:60]!a}" for text in want if got[text] != want[text]]
        yield Verdict(model, not wrong, f"{len(want) - len(wrong)} of {len(want)} texts agree" + "".join(wrong))


def check_float(args: argparse.Namespace) -> Iterator[Verdict]:
    tokens = prose(args, 256)
    want = transformers_logits(args.reference, tokens)
    for model in args.models:
        worst = errors(our_logits(args, model, tokens, *FLOAT_MODE), want).max()
        yield Verdict(model, worst <= FLOAT_LIMIT, f"largest error {worst:.1e} over {len(tokens)} tokens")


def check_kl(args: argparse.Namespace) -> Iterator[Verdict]:
    tokens = prose(args, 1024)
    want = transformers_logits(args.reference, tokens)
    for model in args.models:
        both = our_logits(args, model, tokens), llama_cpp_logits(model, tokens)
        ours, theirs = (mean_kl(logits, want) for logits in both)
        # Most of that distance is the file's own. Measuring from its float-mode logits leaves only the engines'.
        unrounded = our_logits(args, model, tokens, *FLOAT_MODE)
        ours_alone, theirs_alone = (mean_kl(logits, unrounded) for logits in both)
        figures = (
            f"mean KL over {len(tokens)} tokens {ours:.5f}, llama.cpp {theirs:.5f}, ratio {ours / theirs:.2f}; "
            f"from this file in float mode {ours_alone:.5f}, llama.cpp {theirs_alone:.5f}"
        )
        yield Verdict(model, ours <= KL_LIMIT * theirs, figures)


def check_cache(args: argparse.Namespace) -> Iterator[Verdict]:
    tokens = prose(args, 1024)
    for model in args.models:
        want = our_logits(args, model, tokens, *FLOAT_MODE)
        costs = {
            name: mean_kl(our_logits(args, model, tokens, "--activations", "f32", "--kv-dtype", name), want)
            for name in ("f16", "int8", "int4")
        }
        figures = ", ".join(f"{name} {cost:.1e}" for name, cost in costs.items())
        yield Verdict(model, costs["int8"] <= INT8_CACHE_LIMIT, f"mean KL from an f32 cache: {figures}")


def check_rounding(args: argparse.Namespace) -> Iterator[Verdict]:
    tokens = prose(args, 256)
    on_cpu = argparse.Namespace(bin=args.bin, device="cpu")
    for model in args.models:
        want = our_logits(on_cpu, model, tokens, *FLOAT_MODE)
        for name in args.activations:
            cost = mean_kl(our_logits(args, model, tokens, "--activations", name), want)
            figures = f"mean KL from float mode over {len(tokens)} tokens, with {name}: {cost:.1e}"
            yield Verdict(model, cost <= ROUNDING_LIMITS[name], figures)


def errors_from_peer(args: argparse.Namespace, default_count: int) -> Iterator[tuple[Path, NDArray[Any]]]:
    from llama_cpp import Llama

    vocabulary = Llama(str(args.reference), vocab_only=True, verbose=False).n_vocab()
    tokens = np.random.default_rng(0).integers(0, vocabulary, args.tokens or default_count).tolist()
    want = llama_cpp_logits(args.reference, tokens)
    for model in args.models:
        yield model, errors(our_logits(args, model, tokens), want)


def check_medians(args: argparse.Namespace) -> Iterator[Verdict]:
    for model, error in errors_from_peer(args, 3 * STRETCH):
        medians = [np.median(error[start : start + STRETCH]) for start in range(0, len(error), STRETCH)]
        figures = f"median error from llama.cpp in each {STRETCH} positions: " + ", ".join(f"{m:.1e}" for m in medians)
        yield Verdict(model, bool(max(medians) <= FAST_MEDIAN_LIMIT), figures)


def check_peer(args: argparse.Namespace) -> Iterator[Verdict]:
    for model, error in errors_from_peer(args, 96):
        median, worst = np.median(error), error.max()
        passed = bool(median <= FAST_MEDIAN_LIMIT and worst <= FAST_LIMIT)
        yield Verdict(model, passed, f"error from llama.cpp: median {median:.1e}, largest {worst:.1e}")


CHECKS: dict[str, Callable[[argparse.Namespace], Iterator[Verdict]]] = {
    "tokens": check_tokens,
    "float": check_float,
    "kl": check_kl,
    "cache": check_cache,
    "rounding": check_rounding,
    "peer": check_peer,
    "medians": check_medians,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("reference", type=Path, metavar="FOLDER|GGUF")
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE", help="natural text; by default the licence")
    parser.add_argument("--tokens", type=int, help="positions; each check has its own default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--activations", nargs="+", choices=ROUNDING_LIMITS, default=["auto"], help="for `rounding`")
    parser.add_argument("--bin", type=Path, default=ROOT / "target" / "release" / "tensorweld")
    args = parser.parse_args()
    if not args.bin.exists():
        parser.error(f"{args.bin} is missing; run `cargo build --release`")
    failed = False
    for verdict in CHECKS[args.check](args):
        print("ok  " if verdict.passed else "FAIL", f"{verdict.model.name}: {verdict.figures}", flush=True)
        failed |= not verdict.passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
