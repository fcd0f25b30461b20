#!/usr/bin/env python3
"""Measures what serving costs beside `bench`, or keeps a server under load from well and badly behaved clients.

    benches/serving.py cost MODEL [--tokens 128] [--rounds 9]
    benches/serving.py soak MODEL [--clients 64] [--seconds 300]

Further arguments go to `tensorweld serve`. The soak needs Linux, and its exit status says whether all went well.
"""

import argparse
import collections
import contextlib
import http.client
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
#: Where each route's events have their text.
TEXT_KEYS = {"content", "reasoning_content", "text", "thinking"}
CASES = 48
#: Twice the keep-alive interval.
STALL_SECONDS = 20


@contextlib.contextmanager
def serving(binary: str, model: str, flags: list[str]) -> Iterator[tuple[int, int]]:
    """Yields the port and the process id."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder) / "log").open("w") as stderr:
        process = subprocess.Popen([binary, "serve", model, "--port", "0", *flags], stderr=stderr)
        try:
            while "\nserving " not in log.read_text():
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.05)
            yield int(re.findall(r"listening on \S+:(\d+)", log.read_text())[0]), process.pid
        finally:
            process.terminate()
            process.wait()


def send(port: int, path: str, body: dict[str, Any] | None = None) -> http.client.HTTPResponse:
    is_silent = body is not None and not body["stream"]
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600 if is_silent else STALL_SECONDS)
    connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, {"connection": "close"})
    return connection.getresponse()


def cost(arguments: argparse.Namespace, flags: list[str]) -> None:
    """Alternates the two, since the machine's speed drifts. Both decode from an empty context, without drafts."""
    bench = [
        arguments.bin,
        "bench",
        arguments.model,
        "-p",
        "0",
        "-n",
        str(arguments.tokens),
        "-r",
        "1",
        "--json",
        *flags,
    ]
    body = {
        "prompt": [1],
        "max_tokens": arguments.tokens + 1,
        "ignore_eos": True,
        "draft": False,
        "stream": True,
        "seed": 1,
    }
    ratios = []
    for _ in range(arguments.rounds):
        plain = json.loads(subprocess.run(bench, check=True, capture_output=True).stdout)["decode_tok_s"]
        with serving(arguments.bin, arguments.model, flags) as (port, _):
            send(port, ROUTES[1], body | {"max_tokens": 2}).read()
            started = time.perf_counter()
            send(port, ROUTES[1], body | {"temperature": arguments.temperature}).read()
            # The whole request counts, from its connection to its last byte.
            served = (arguments.tokens + 1) / (time.perf_counter() - started)
        ratios.append(served / plain)
        print(f"bench {plain:.2f} tok/s, served {served:.2f} tok/s")
    print(f"served / bench: median {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


def request(case: int, stream: bool) -> tuple[str, dict[str, Any]]:
    route, text = ROUTES[case % 4], f"Tell story {case % 12} about {'trees and ' * (case % 7)}rain."
    limit = 8 + case % 17
    body = (
        {"prompt": text}
        if route == ROUTES[1]
        else {"input": text}
        if route == ROUTES[2]
        else {"messages": [{"role": "user", "content": text}]}
    )
    return route, body | {
        "seed": case,
        "temperature": 1,
        "max_tokens": limit,
        "max_output_tokens": limit,
        "stream": stream,
    }


def texts(value: object) -> Iterator[str]:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []:
        yield from [item] if isinstance(item, str) and key in TEXT_KEYS else texts(item)


def reply_text(route: str, response: http.client.HTTPResponse, stream: bool) -> str:
    if not stream:
        return "".join(texts(json.load(response)))
    events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    return "".join(event.get("delta", "") for event in events) if route == ROUTES[2] else "".join(texts(events))


def soak(arguments: argparse.Namespace, flags: list[str]) -> None:
    counts: collections.Counter[str] = collections.Counter()
    lock = threading.Lock()

    def visit(port: int, chance: random.Random, solo: list[str], unread: list[socket.socket]) -> str:
        case, manner = (
            chance.randrange(CASES),
            chance.choices(["streams", "waits", "leaves", "never reads"], [9, 5, 4, 2])[0],
        )
        route, body = request(case, stream=manner != "waits")
        if manner == "never reads":
            unread.append(deaf := socket.socket())
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            deaf.connect(("127.0.0.1", port))
            deaf.sendall(
                f"POST {route} HTTP/1.1\r\ncontent-length: {len(json.dumps(body))}\r\n\r\n{json.dumps(body)}".encode()
            )
            time.sleep(5)
            return manner
        with send(port, route, body) as response:
            if response.status != 200:
                return f"FAULT: status {response.status}"
            if manner == "leaves":
                for _ in range(chance.randrange(12)):
                    response.readline()
            elif reply_text(route, response, body["stream"]) != solo[case]:
                return "FAULT: a reply differs from its solo run"
        return manner

    def client(port: int, number: int, solo: list[str], end: float) -> None:
        chance, unread = random.Random(number), list[socket.socket]()
        while time.monotonic() < end:
            try:
                outcome = visit(port, chance, solo, unread)
            except (OSError, http.client.HTTPException) as error:
                outcome = f"FAULT: {error!r}"
            with lock:
                counts[outcome] += 1

    with serving(arguments.bin, arguments.model, flags) as (port, pid):
        alone = [request(case, stream=False) for case in range(CASES)]
        solo = [reply_text(route, send(port, route, body | {"draft": False}), False) for route, body in alone]
        end = time.monotonic() + arguments.seconds
        threads = [
            threading.Thread(target=client, args=(port, number, solo, end)) for number in range(arguments.clients)
        ]
        for thread in threads:
            thread.start()
        health, megabytes = [], []
        while any(thread.is_alive() for thread in threads):
            started = time.monotonic()
            with send(port, "/health") as response:
                health.append(time.monotonic() - started if response.status == 200 else float("inf"))
            megabytes.append(int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1000)
            time.sleep(0.2)
        status = json.load(send(port, "/status"))

    print(dict(counts), f"with {len(set(solo))} different replies", status["engine"], sep="\n")
    print(f"/health: median {1000 * statistics.median(health):.1f} ms, slowest {1000 * max(health):.1f} ms")
    print("resident MB at each fifth:", [round(megabytes[fifth * len(megabytes) // 5 - 1], 1) for fifth in range(1, 6)])
    sys.exit(max(health) > 1 or any(outcome.startswith("FAULT") for outcome in counts))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("what", choices=["cost", "soak"])
    parser.add_argument("model")
    parser.add_argument("--bin", default="target/release/tensorweld")
    parser.add_argument("--temperature", type=float, default=0, help="of the served request; bench is greedy")
    for name, default in {"tokens": 128, "rounds": 9, "clients": 64, "seconds": 300}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, flags = parser.parse_known_args()
    (cost if arguments.what == "cost" else soak)(arguments, flags)


if __name__ == "__main__":
    main()
