"""The outside programs that the deployment files are checked with."""

import contextlib
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"


def need(*programs):
    if absent := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not on PATH: {', '.join(absent)}; docs/deploy.md says where to get them")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def server(folder, *command):
    with (
        open(folder / f"{command[0]}.log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def eventually(check, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.3)
    return result
