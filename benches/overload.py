#!/usr/bin/env python3
"""Sends a server requests that could stop the others, and times what becomes of them and of a bystander.

    benches/overload.py [MODEL] [--only WORD] [--bin target/release/tensorweld] [--cap-gb 4]

Each case gets a fresh server whose address space is capped. Meanwhile a bystander asks in turn for /health and for one
token. The case is then sent again, and the server gets SIGTERM in the middle of it. A case passes if a valid request is
served and any other is refused within two seconds, the bystander never waits a second, and the server exits in time.

The default model is a fixture with a vision tower, so that the server's own work is what is timed. Further arguments go
to `tensorweld serve`. It needs Linux, and its exit status says whether every case passed.
"""

import argparse
import base64
import collections
import contextlib
import http.client
import json
import re
import resource
import socket
import struct
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MAX_REFUSAL_SECONDS = 2.0
MAX_BYSTANDER_SECONDS = 1.0
DRAIN_SECONDS = 1
#: The drain, two seconds for last events, one for the log, and one to spare.
MAX_EXIT_SECONDS = DRAIN_SECONDS + 4
#: How long clients that leave, or never read, stay.
STAY_SECONDS = 3.0

Json = dict[str, Any]
#: What a client does, given the port. It returns the status, or a word for having none.
Client = Callable[[int], int | str]


@dataclass
class Case:
    name: str
    #: With "either", it is valid but may meet a stated limit. With "nothing", its clients never look.
    expects: Literal["served", "refused", "either", "nothing"]
    clients: Callable[[], list[Client]]
    reads_stderr: bool = True


def exchange(port: int, path: str, body: bytes | None) -> int | str:
    try:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            response = connection.getresponse()
            while response.read(1 << 20):
                pass
            return response.status
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__


def encoded(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def posts(body: Json, path: str = CHAT) -> Client:
    data = encoded(body)
    return lambda port: exchange(port, path, data)


def head(length: int) -> bytes:
    return f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


def sends_and_ignores(data: bytes, connections: int = 1, seconds: float = STAY_SECONDS) -> Client:
    def client(port: int) -> str:
        with contextlib.ExitStack() as stack:
            for _ in range(connections):
                with contextlib.suppress(OSError):
                    stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)
            time.sleep(seconds)
        return "left"

    return client


def posts_and_ignores(body: Json, seconds: float = STAY_SECONDS) -> Client:
    return sends_and_ignores(head(len(encoded(body))) + encoded(body), seconds=seconds)


def chat(content: object = "Hi", **fields: object) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def with_schema(schema: Json) -> Json:
    return chat(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}, max_tokens=8)


def with_tool(schema: Json) -> Json:
    return chat(tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}], max_tokens=8)


def chained(count: int) -> Json:
    links = {f"d{nth}": {"properties": {"a": {"$ref": f"#/$defs/d{nth + 1}"}}} for nth in range(count)}
    return {"type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": {**links, f"d{count}": {}}}


def patterned(count: int) -> Json:
    return {"type": "object", "patternProperties": {f"^k{nth}_[a-z]+$": {"type": "integer"} for nth in range(count)}}


def png_part(side: int, shade: int) -> Json:
    """A square of one colour, with one bit for each pixel."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = zlib.compress(bytes((1 + (side + 7) // 8) * side), 9)
    header = struct.pack(">IIBBBBB", side, side, 1, 3, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"PLTE", bytes([shade] * 3)), (b"IDAT", rows), (b"IEND", b"")]
    file = b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks)
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(file).decode()}}


def fills_the_log(port: int) -> int | str:
    """Each request logs a line. These fill a pipe many times over."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        for _ in range(20_000):
            connection.request("GET", "/v1/models")
            connection.getresponse().read()
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__
    return 200


def scored(choices: int, tokens: int, **fields: object) -> Json:
    return chat(n=choices, max_tokens=tokens, ignore_eos=True, logprobs=True, top_logprobs=20, **fields)


def cases() -> list[Case]:
    optional = {"type": "string", "pattern": "a?" * 25_000}
    large = "word " * 12_000_000
    empty = {"role": "user", "content": ""}
    return [
        Case("1,840 chained $refs in a schema", "either", lambda: [posts(with_schema(chained(1840)))]),
        Case("1,840 chained $refs in a tool", "either", lambda: [posts(with_tool(chained(1840)))]),
        Case("a pattern of 25,000 times a?", "either", lambda: [posts(with_schema(optional))]),
        Case(
            "4 schemas of 800 patternProperties, left",
            "nothing",
            lambda: [posts_and_ignores(with_schema(patterned(800)), 0.5)] * 4,
        ),
        Case("40 prompts of 60 MB", "refused", lambda: [posts(chat(large))] * 40),
        Case("40 valid bodies of 60 MB", "either", lambda: [posts(chat(padding=large))] * 40),
        Case("4 valid bodies of 60 MB", "served", lambda: [posts(chat(padding=large))] * 4),
        Case("a million empty messages", "refused", lambda: [posts(chat(messages=[empty] * 1_000_000))]),
        Case("8 bodies of 2 million values", "either", lambda: [posts(chat(padding=[0] * 2_000_000))] * 8),
        Case("n 32, 1,000 tokens, top_logprobs 20", "served", lambda: [posts(scored(32, 1000))]),
        Case("the same, streamed", "served", lambda: [posts(scored(32, 1000, stream=True))]),
        Case("the same, never read", "nothing", lambda: [posts_and_ignores(scored(32, 1000, stream=True))] * 4),
        Case("n 128, 2,000 tokens, top_logprobs 20", "refused", lambda: [posts(scored(128, 2000))]),
        Case("8 PNGs of 100 megapixels", "served", lambda: [posts(chat([png_part(10_000, nth)])) for nth in range(8)]),
        Case("30 such PNGs in one prompt", "refused", lambda: [posts(chat([png_part(10_000, 0)] * 30))]),
        Case("a stderr that nobody reads", "served", lambda: [fills_the_log], reads_stderr=False),
        Case("2,000 uploads that stall", "nothing", lambda: [sends_and_ignores(head(60_000_000) + b"{", 2000)]),
        Case("a million prompts", "refused", lambda: [posts({"prompt": ["a"] * 1_000_000, "n": 128}, COMPLETIONS)]),
        Case(
            "an echo of 60 MB, n 128",
            "refused",
            lambda: [posts({"prompt": large, "echo": True, "n": 128}, COMPLETIONS)],
        ),
        Case(
            "a logit_bias of 2 million entries",
            "refused",
            lambda: [posts(chat(logit_bias={str(token): 1 for token in range(2_000_000)}))],
        ),
    ]


@contextlib.contextmanager
def serving(command: list[str], cap: int, reads_stderr: bool) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """Yields the process and its port. It has the 1,024 descriptors that most systems give."""
    limits = ["prlimit", f"--as={cap}", "--nofile=1024"]
    with subprocess.Popen([*limits, *command], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        log = ""
        while "\nserving " not in log:
            line = process.stderr.readline()
            if not line:
                sys.exit(log)
            log += line
        if reads_stderr:
            threading.Thread(target=process.stderr.read, daemon=True).start()
        try:
            yield process, int(re.findall(r"listening on \S+:(\d+)", log)[0])
        finally:
            process.kill()
            process.wait()


def timed(client: Client, port: int) -> tuple[int | str, float]:
    started = time.monotonic()
    return client(port), time.monotonic() - started


def peak_gb(pid: int) -> float:
    peaks = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peaks[0]) * 1024 / 1e9 if peaks else float("nan")


def is_right(case: Case, status: int | str, seconds: float) -> bool:
    is_refused = isinstance(status, int) and 400 <= status < 500 and seconds <= MAX_REFUSAL_SECONDS
    verdicts = {"served": status == 200, "refused": is_refused, "either": status == 200 or is_refused, "nothing": True}
    return verdicts[case.expects]


def run(case: Case, command: list[str], cap: int) -> bool:
    """Prints the case's row."""
    clients = case.clients()
    bystanders: list[Client] = [lambda port: exchange(port, "/health", None), posts(chat())]
    with ThreadPoolExecutor(len(clients)) as pool, serving(command, cap, case.reads_stderr) as (process, port):
        futures = [pool.submit(timed, client, port) for client in clients]
        waits: list[float] = []
        # Work that its clients have left must not show afterwards either.
        afterwards = 10
        while afterwards > 0:
            afterwards -= all(future.done() for future in futures)
            for status, seconds in (timed(bystander, port) for bystander in bystanders):
                waits.append(seconds if status == 200 else float("inf"))
            time.sleep(0.05)
        outcomes = [future.result() for future in futures]
        peak = peak_gb(process.pid)

        for client in clients:
            pool.submit(client, port)
        time.sleep(min(0.5, max(seconds for _, seconds in outcomes) / 2))
        started = time.monotonic()
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2 * MAX_EXIT_SECONDS)
        exit_seconds = time.monotonic() - started if process.returncode == 0 else float("inf")

    times = collections.defaultdict(list)
    for status, seconds in outcomes:
        times[str(status)].append(seconds)
    summary = ", ".join(f"{len(each)} × {status} in {max(each):.2f} s" for status, each in sorted(times.items()))
    passes = all(is_right(case, *outcome) for outcome in outcomes)
    passes = passes and max(waits) <= MAX_BYSTANDER_SECONDS and exit_seconds <= MAX_EXIT_SECONDS
    cells = [case.name, summary, f"{max(waits):.2f} s", f"{peak:.2f} GB", f"{exit_seconds:.2f} s"]
    print("|", " | ".join([*cells, "yes" if passes else "NO"]), "|", flush=True)
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--bin", default="target/release/tensorweld")
    parser.add_argument("--cap-gb", type=float, default=4)
    parser.add_argument("--only", action="append", help="only the cases whose names contain this; may be repeated")
    arguments, flags = parser.parse_known_args()
    fixture = [
        str(FIXTURES / "models/bonsai2-tied.gguf"),
        "--mmproj",
        str(FIXTURES / "images/bonsai2-tied.mmproj.gguf"),
    ]
    model = [arguments.model] if arguments.model else fixture
    command = [arguments.bin, "serve", *model, "--port", "0", "--device", "cpu", "--drain", str(DRAIN_SECONDS), *flags]

    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    print(
        "| Case | Outcome | Slowest bystander | Peak memory | Exit after SIGTERM | Passes |\n|---|---|---|---|---|---|"
    )
    chosen = [case for case in cases() if any(word in case.name for word in arguments.only or [""])]
    verdicts = [run(case, command, int(arguments.cap_gb * 1e9)) for case in chosen]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
