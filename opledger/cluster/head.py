"""The embedded Ray: a private cluster on loopback that needs a token and contacts nothing.

It runs in a session of its own, so that a signal meant for the script does not take the notaries
down before they have sealed. It lasts until its standard input closes, and so ends in good order
even if the launcher is killed.
"""

import contextlib
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opledger.attest.visibility import well_formed
from opledger.errors import UsageError
from opledger.storage.identity import without_identity

_MAX_TEMP = 24
"""Characters in the temporary folder's path: a socket's holds 107, and Ray adds most of them."""


class Head:
    def __init__(
        self, process: "subprocess.Popen[str]", log: Path, joining: dict[str, str]
    ) -> None:
        self._process = process
        self._log = log
        self.environment = joining
        """What a process must set, before it imports Ray, to join."""

    def address(self) -> str:
        """Wait until the cluster is up."""
        assert self._process.stdout
        address = self._process.stdout.readline().strip()
        if not address:
            raise UsageError(f"Ray did not start:\n{self._log.read_text(errors='replace')[-2000:]}")
        return address


@contextlib.contextmanager
def embedded() -> Iterator[Head]:
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _MAX_TEMP else "/tmp"
    private = Path(tempfile.mkdtemp(prefix="opl", dir=parent))
    token, log = private / "token", private / "head.log"
    token.touch(0o600)
    token.write_text(secrets.token_hex(32))
    # Without this file in its home folder, Ray's head asks cloud metadata addresses where it is.
    (private / "ray_bootstrap_config.yaml").write_text("{}")
    joining = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
    }
    environment = {
        **without_identity(os.environ),
        **joining,
        "HOME": str(private),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, _python_path())),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Under memory pressure Ray would kill the notaries, though it is training that is large.
        "RAY_memory_monitor_refresh_ms": "0",
        # By default Ray lowers its workers' priority, and a busy script would starve its notary.
        "RAY_worker_niceness": "0",
        # With no core in its books, Ray would start the actors one after another.
        "RAY_worker_maximum_startup_concurrency": str(len(os.sched_getaffinity(0)) + 1),
    }
    if "CUDA_VISIBLE_DEVICES" in environment:  # Ray would count `-1` as one GPU.
        environment["CUDA_VISIBLE_DEVICES"] = well_formed(environment["CUDA_VISIBLE_DEVICES"])
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("head_process.py")],
            cwd=private,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        yield Head(process, log, joining)


def _python_path() -> list[str]:
    return [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
