#!/usr/bin/env python3
"""Measures any OpenAI-compatible server under many clients: throughput, and the time to and between tokens.

    benches/traffic.py chat http://127.0.0.1:8080 [--clients 32]
    benches/traffic.py agent http://127.0.0.1:8080 [--clients 32]

In `chat`, each client sends distinct prompts of 256 tokens, and gets replies of 256. In `agent`, all clients share a
system prompt of 4,000 tokens, and each then takes 8 turns that add 300 tokens and get 128. Prompts are made of common
words, which most tokenizers give one token each. The server must honour `ignore_eos`, and report usage.
"""

import argparse
import dataclasses
import itertools
import json
import os
import random
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

WORDS = """
time year people way day man thing woman life child world school state family student group country problem hand part
place case week company system program question work government number night point home water room mother area money
story fact month lot right study book eye job word business issue side kind head house service friend father power
hour game line end member law car city community name team minute idea body information back parent face level office
door health person art war history party result change morning reason research girl moment air teacher force
"""


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The sizes of one kind of traffic, in tokens."""

    shared: int
    turns: int
    added: int
    reply: int
    #: Whether each turn sends the earlier ones again. Otherwise it is a new conversation.
    has_history: bool


KINDS = {
    "chat": Traffic(shared=0, turns=2, added=256, reply=256, has_history=False),
    "agent": Traffic(shared=4000, turns=8, added=300, reply=128, has_history=True),
}


@dataclasses.dataclass
class Reply:
    text: str = ""
    #: The seconds from the request to each event that had text.
    arrivals: list[float] = dataclasses.field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0


def words(seed: str, count: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS.split(), k=count))


def ask(arguments: argparse.Namespace, messages: list[dict[str, str]], tokens: int, seed: int) -> Reply:
    body = {
        "model": arguments.model,
        "messages": messages,
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 1,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"content-type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["authorization"] = f"Bearer {key}"
    request = urllib.request.Request(f"{arguments.url}/v1/chat/completions", json.dumps(body).encode(), headers)
    reply = Reply()
    started = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            delta = event["choices"][0]["delta"] if event.get("choices") else {}
            if delta.get("content") or delta.get("reasoning_content"):
                reply.arrivals.append(time.perf_counter() - started)
                reply.text += delta.get("content") or ""
            if usage := event.get("usage"):
                reply.prompt_tokens = usage["prompt_tokens"]
                reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
                reply.tokens = usage["completion_tokens"]
    if reply.tokens != tokens:
        sys.exit(f"a reply had {reply.tokens} tokens, not {tokens}")
    return reply


def converse(arguments: argparse.Namespace, traffic: Traffic, client: int) -> list[Reply]:
    opening = [{"role": "system", "content": words(f"{arguments.seed}", traffic.shared)}] if traffic.shared else []
    messages: list[dict[str, str]] = []
    replies = []
    for turn in range(traffic.turns):
        if not traffic.has_history:
            messages.clear()
        messages.append({"role": "user", "content": words(f"{arguments.seed} {client} {turn}", traffic.added)})
        replies.append(ask(arguments, opening + messages, traffic.reply, seed=1000 * client + turn))
        messages.append({"role": "assistant", "content": replies[-1].text})
    return replies


def percentiles(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"p{rank}": round(ordered[(len(ordered) - 1) * rank // 100], 4) for rank in (50, 90, 99) if ordered}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("url", help="the server, without /v1; a key is taken from OPENAI_API_KEY")
    parser.add_argument("--model", default="default")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0, help="another gives prompts that the server has not cached")
    sizes = ["shared", "turns", "added", "reply"]
    for size in sizes:
        parser.add_argument(f"--{size}", type=int, help="in place of the kind's own")
    arguments = parser.parse_args()
    given = {size: getattr(arguments, size) for size in sizes if getattr(arguments, size) is not None}
    traffic = dataclasses.replace(KINDS[arguments.kind], **given)

    started = time.perf_counter()
    with ThreadPoolExecutor(arguments.clients) as clients:
        conversations = clients.map(lambda client: converse(arguments, traffic, client), range(arguments.clients))
        replies = list(itertools.chain.from_iterable(conversations))
    seconds = time.perf_counter() - started
    gaps = [later - earlier for reply in replies for earlier, later in itertools.pairwise(reply.arrivals)]
    report = {
        "seconds": round(seconds, 1),
        "requests": len(replies),
        "prompt_tokens": sum(reply.prompt_tokens for reply in replies),
        "cached_tokens": sum(reply.cached_tokens for reply in replies),
        "reply_tok_s": round(sum(reply.tokens for reply in replies) / seconds, 1),
        "first_token_s": percentiles([reply.arrivals[0] for reply in replies if reply.arrivals]),
        "between_tokens_s": percentiles(gaps),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
