"""The install script and the Homebrew formula, of a release that the workflow's own scripts make on loopback."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from conftest import BINARY, ROOT

PACKAGING = ROOT / "packaging"
TARGETS = {
    "Linux x86_64": "x86_64-unknown-linux-gnu",
    "Linux aarch64": "aarch64-unknown-linux-gnu",
    "Darwin arm64": "aarch64-apple-darwin",
}


def write_program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def release(tmp_path):
    """The folder of a release that is being served. Each target's program is a script that calls the debug build."""
    folder = tmp_path / "site/releases/download/v1.2.3"
    for target in TARGETS.values():
        program = write_program(tmp_path / target / "tensorweld", f'exec "{BINARY}" "$@" # {target}')
        subprocess.run([PACKAGING / "pack", program, target, folder], check=True)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            subprocess.run(
                [PACKAGING / "assemble", folder, f"http://127.0.0.1:{server.server_port}", "v1.2.3"], check=True
            )
            yield folder
        finally:
            server.shutdown()


def install(script, home, machine="Linux x86_64"):
    """Pipes a script to `sh`, on a machine that `uname` describes so."""
    system, architecture = machine.split()
    uname = write_program(home / "fake/uname", f'[ "$1" = -s ] && echo {system} || echo {architecture}')
    variables = os.environ | {"HOME": str(home), "PATH": f"{uname.parent}:{os.environ['PATH']}", "no_proxy": "*"}
    return subprocess.run(["sh"], input=script.read_text(), env=variables, capture_output=True, text=True)


def test_each_machine_gets_its_own_build_over_the_last(release, tmp_path):
    installed = tmp_path / ".local/bin/tensorweld"
    for machine, target in TARGETS.items():
        done = install(release / "install.sh", tmp_path, machine)
        assert done.returncode == 0, done.stderr
        assert target in installed.read_text()
    assert f"add {installed.parent} to PATH" in done.stdout
    assert "kv-dtype" in (tmp_path / ".local/share/zsh/site-functions/_tensorweld").read_text()
    assert subprocess.run([installed, "--version"], capture_output=True).stdout.startswith(b"tensorweld ")


def test_nothing_is_installed_unless_its_checksum_is_right(release, tmp_path):
    def refusal(script=release / "install.sh", machine="Linux x86_64"):
        done = install(script, tmp_path, machine)
        assert done.returncode == 1
        assert not (tmp_path / ".local").exists()
        return done.stderr

    assert "no build for Linux on riscv64" in refusal(machine="Linux riscv64")
    assert "give --url" in refusal(PACKAGING / "install.sh")
    archive = release / "tensorweld-x86_64-unknown-linux-gnu.tar.gz"
    shutil.copy(release / "tensorweld-aarch64-apple-darwin.tar.gz", archive)
    assert f"the checksum of {archive.name} is" in refusal()
    (release / "SHA256SUMS").write_text("")
    assert "does not list" in refusal()
    archive.unlink()
    assert "cannot download" in refusal()


def test_the_formula_has_the_address_and_the_checksum_of_each_archive(release):
    formula = (release / "tensorweld.rb").read_text()
    listed = re.findall(r'url "http://127.0.0.1:\d+/releases/download/v1.2.3/(\S+)"\s+sha256 "(\w+)"', formula)
    assert dict(listed) == {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in release.glob("*.gz")}
    assert 'version "1.2.3"' in formula
    assert "@" not in formula
