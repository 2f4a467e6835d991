import contextlib
import os
import subprocess
import time
import uuid

import psutil
import pytest

from tests.cluster import network
from tests.commands import OPLEDGER


class Live:
    """A run in the background. All its processes carry a mark, by which leftovers are found."""

    def __init__(self, folder, *args, env=None, on=None):
        self.folder, self.mark = folder, uuid.uuid4().hex
        command = [*OPLEDGER, "run", *map(str, args)]
        with open(folder / "output.txt", "w") as output:
            self.process = subprocess.Popen(
                on.command(*command, cwd=folder) if on else command,
                cwd=folder,
                env=(on.env if on else os.environ) | {"MARK": self.mark} | (env or {}),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._seen = set()

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()

    def processes(self):
        # Ray's workers overwrite their environment with their title, so remember the family too.
        with contextlib.suppress(psutil.Error):
            self._seen |= set(psutil.Process(self.process.pid).children(recursive=True))
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                self._seen |= {process} if process.environ().get("MARK") == self.mark else set()
        alive = []
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                alive += [process] * (process.is_running() and process.status() != "zombie")
        return alive

    def wait_for(self, text, times=1):
        deadline = time.monotonic() + 240
        while self.output.count(text) < times:
            assert time.monotonic() < deadline, self.output
            assert self.process.poll() is None, self.output
            time.sleep(0.05)
        self.processes()

    def wait_for_save(self):
        """Until an audit has taken in another checkpoint."""
        self.wait_for(".pt (", self.output.count(".pt (") + 1)

    def named(self, word):
        return [process for process in self.processes() if word in " ".join(process.cmdline())]

    def finish(self):
        status = self.process.wait(240)
        _, left = psutil.wait_procs(self.processes(), timeout=20)
        assert [p.cmdline() for p in left if p.status() != "zombie"] == []
        return status


@contextlib.contextmanager
def running_cluster(**options):
    if reason := network.why_not():
        pytest.skip(reason)
    with network.Cluster(**options) as cluster:
        yield cluster


@pytest.fixture
def live(folder):
    runs = []
    yield lambda *args, **options: runs.append(Live(folder, *args, **options)) or runs[-1]
    for run in runs:
        for process in run.processes():
            process.kill()
