#!/usr/bin/env python3
"""Runs a model on two ranks that can reach each other only over TCP, each in a network namespace of its own.

    cluster.py speed MODEL    one single-thread process against two, by tensors and by layers, and against two threads
    cluster.py idle MODEL     the CPU time that a waiting cluster takes
    cluster.py cut MODEL      what a client and the operator see when the link goes down during a reply

Needs Linux, root, iproute2, and MPICH's mpiexec on PATH.
"""

import argparse
import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

RELEASE = Path(__file__).resolve().parent.parent / "target" / "release" / "tensorweld"
NAMESPACES = [f"tensorweld-{os.getpid()}-{rank}" for rank in range(2)]
DEVICE = "link0"
# MPICH would otherwise see that both ranks are on one host, and use shared memory.
OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": DEVICE,
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": DEVICE,
}
PORT = 8080


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def namespaces() -> Iterator[None]:
    """Two namespaces with one virtual cable between them."""
    try:
        for name in NAMESPACES:
            ip("netns", "add", name)
        ip("-n", NAMESPACES[0], "link", "add", DEVICE, "type", "veth", "peer", "name", DEVICE, "netns", NAMESPACES[1])
        for rank, name in enumerate(NAMESPACES):
            ip("-n", name, "address", "add", f"10.77.0.{rank + 1}/24", "dev", DEVICE)
            ip("-n", name, "link", "set", DEVICE, "up")
            ip("-n", name, "link", "set", "lo", "up")
        # MPI passes over a device whose carrier the kernel has not yet noticed.
        for name in NAMESPACES:
            while b"state UP" not in subprocess.check_output(["ip", "-n", name, "link", "show", DEVICE]):
                time.sleep(0.1)
        yield
    finally:
        for name in NAMESPACES:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def on_two_ranks(command: Sequence[str | Path]) -> list[str | Path]:
    first, second = (["-n", "1", "ip", "netns", "exec", name, *command] for name in NAMESPACES)
    return ["env", *(f"{name}={value}" for name, value in OVER_TCP.items()), "mpiexec", *first, ":", *second]


def process_ids() -> list[int]:
    """The process of each rank that is running, without its helpers."""
    listed = (subprocess.check_output(["ip", "netns", "pids", name], text=True) for name in NAMESPACES)
    return [min(map(int, text.split())) for text in listed if text]


def peak_bytes(process_id: int) -> int:
    try:
        status = Path(f"/proc/{process_id}/status").read_text()
    except OSError:
        return 0
    return next((1024 * int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM")), 0)


def bench(command: Sequence[str | Path], is_cluster: bool) -> tuple[Any, list[int]]:
    """What `bench` reports, and the peak resident memory of each process."""
    peaks: dict[int, int] = {}
    launch = on_two_ranks(command) if is_cluster else command
    with subprocess.Popen(launch, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            time.sleep(0.5)
            for process_id in process_ids() if is_cluster else [process.pid]:
                peaks[process_id] = max(peaks.get(process_id, 0), peak_bytes(process_id))
        assert process.stdout
        if process.returncode:
            raise SystemExit(f"{' '.join(map(str, launch))} failed")
        return json.load(process.stdout), sorted(peaks.values())[-2:]


def speed(args: argparse.Namespace) -> None:
    sizes = ["-p", str(args.p), "-n", str(args.n), "--parallel", str(args.parallel), "--batch", str(args.batch)]
    command = [args.bin, "bench", args.model, *sizes, "-r", "1", "--device", "cpu", "--json"]
    # Two threads of one process show what the machine's second core can add, with no messages at all.
    entrants = {
        "one": (["--threads", "1"], False),
        "threads": (["--threads", "2"], False),
        "tensor": (["--threads", "1", "--split-mode", "tensor"], True),
        "layer": (["--threads", "1", "--split-mode", "layer"], True),
    }
    runs: dict[str, list[tuple[Any, list[int]]]] = {name: [] for name in entrants}
    for _ in range(args.r):
        for name, (flags, is_cluster) in entrants.items():
            runs[name].append(bench([*command, *flags], is_cluster))
    for name, results in runs.items():
        line = f"{name:8}"
        for phase in ["prefill_tok_s", "decode_tok_s"]:
            rates = [report[phase] for report, _ in results]
            ratios = [rate / report[phase] for rate, (report, _) in zip(rates, runs["one"], strict=True)]
            line += f"{phase} {statistics.median(rates):.1f} ({statistics.median(ratios):.2f} x)  "
        print(line + "peak GB " + ", ".join(f"{peak / 1e9:.2f}" for peak in results[-1][1]))


@contextmanager
def server(args: argparse.Namespace) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """A cluster that is ready to serve, with its log."""
    command = [args.bin, "serve", args.model, "--device", "cpu", "--threads", "1", "--split-mode", "tensor"]
    with tempfile.NamedTemporaryFile() as log:
        launch = on_two_ranks([*command, "--port", str(PORT)])
        with subprocess.Popen(launch, stdout=log, stderr=log) as process:
            try:
                while process.poll() is None and "serving " not in Path(log.name).read_text():
                    time.sleep(0.2)
                if process.returncode is not None:
                    raise SystemExit(Path(log.name).read_text())
                yield process, Path(log.name)
            finally:
                process.terminate()


def cpu_seconds(process_id: int) -> float:
    tasks = Path(f"/proc/{process_id}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def idle(args: argparse.Namespace) -> None:
    seconds = 20
    with server(args):
        time.sleep(5)
        before = {process_id: cpu_seconds(process_id) for process_id in process_ids()}
        time.sleep(seconds)
        shares = [(cpu_seconds(process_id) - used) / seconds for process_id, used in before.items()]
        print("share of a core:", ", ".join(f"{share:.2%}" for share in shares))


def cut(args: argparse.Namespace) -> None:
    with server(args) as (process, log):
        client = ["ip", "netns", "exec", NAMESPACES[0], sys.executable, __file__, "client", args.model]
        with subprocess.Popen(client, stdout=subprocess.PIPE, text=True) as stream:
            assert stream.stdout
            stream.stdout.readline()
            ip("-n", NAMESPACES[1], "link", "set", DEVICE, "down")
            start = time.monotonic()
            last = [line for line in stream.stdout if line.startswith("data: {")][-1]
            print(f"after {time.monotonic() - start:.1f} s, the client has: {last.strip()}")
        process.wait()
        print(f"after {time.monotonic() - start:.1f} s, the job has ended with status {process.returncode}")
        print(*(line for line in log.read_text().splitlines() if line.startswith("error")), sep="\n")


def client() -> None:
    """Streams a long reply to stdout. It runs in rank 0's namespace."""
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    request = {"prompt": [1, 2, 3], "max_tokens": 2000, "ignore_eos": True, "stream": True}
    connection.request("POST", "/v1/completions", json.dumps(request), {"content-type": "application/json"})
    for line in connection.getresponse():
        print(line.decode().rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["speed", "idle", "cut", "client"])
    parser.add_argument("model", type=Path)
    parser.add_argument("-p", type=int, default=128, help="prompt tokens")
    parser.add_argument("-n", type=int, default=32, help="new tokens")
    parser.add_argument("-r", type=int, default=3, help="rounds")
    parser.add_argument("--parallel", type=int, default=1, help="sequences that decode together")
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--bin", type=Path, default=RELEASE)
    args = parser.parse_args()
    if args.case == "client":
        client()
        return
    with namespaces():
        {"speed": speed, "idle": idle, "cut": cut}[args.case](args)


if __name__ == "__main__":
    main()
