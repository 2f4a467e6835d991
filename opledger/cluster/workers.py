"""The script's processes on one machine.

On the launcher's machine they are its own children, so they get its terminal. On another they are
the children of an actor that does nothing else. Either way they outlive a notary that crashes, and
the kernel kills them when their parent is gone.
"""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from opledger.cluster.environment import Rendezvous, environments
from opledger.cluster.fence import Fence
from opledger.errors import UsageError
from opledger.recorder import boot
from opledger.storage.records import Exit
from opledger.storage.ring import Ring, create_ring
from opledger.storage.samples import prepare_samples

_PIPE_BYTES = 1 << 20


class Script(NamedTuple):
    name: str
    args: Sequence[str]
    is_module: bool
    samples: str | None = None
    """The folder in which its ranks keep their samples."""

    def is_in(self, folder: str) -> bool:
        path = os.path.join(folder, self.name)
        found = self.is_module or os.path.isfile(path) or os.path.isfile(f"{path}/__main__.py")
        return found and os.path.isdir(folder)


class Report(NamedTuple):
    """For each rank of the machine, and then for standard output and standard error."""

    exits: list[Exit | None]
    heads: list[int]
    output: tuple[bytes, bytes]


class Worker:
    """One rank: its ring, and once started, its process group."""

    def __init__(self) -> None:
        self.descriptor = create_ring()
        self.ring = Ring(self.descriptor)
        self._process: subprocess.Popen[bytes] | None = None
        self._lifeline: int | None = None

    def start(
        self, target: Sequence[str], env: Mapping[str, str], cwd: str, output: Sequence[int | None]
    ) -> None:
        theirs, self._lifeline = os.pipe()
        try:
            self._process = subprocess.Popen(
                boot.command(self.descriptor, theirs, target),
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL if output[1] else None,
                stdout=output[0],
                stderr=output[1],
                pass_fds=(self.descriptor, theirs),
                start_new_session=True,
            )
        finally:
            os.close(theirs)

    def exit(self) -> Exit | None:
        """How it ended, or None while it runs.

        The process is not reaped before `close`, so its id cannot pass to another meanwhile.
        """
        assert self._process
        ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        if ended.si_code == os.CLD_EXITED:
            return Exit(ended.si_status)
        # Gloo, or a second SIGTERM, can end a process as it shuts down after its script succeeded.
        is_late = ended.si_status in (signal.SIGABRT, signal.SIGTERM) and self.ring.finished
        return Exit(0 if is_late else -ended.si_status)

    def send(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def close(self) -> None:
        """End whatever is left of the process group."""
        self.send(signal.SIGKILL)
        if self._process:
            self._process.wait()
        for descriptor in filter(None, (self.descriptor, self._lifeline)):
            os.close(descriptor)


class Pipe:
    """One stream of one rank. It gives whole lines, so that those of two ranks do not mix."""

    def __init__(self) -> None:
        self._ours, self.theirs = os.pipe()
        os.set_blocking(self._ours, False)
        with contextlib.suppress(PermissionError):  # The user has too many large pipes.
            fcntl.fcntl(self._ours, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._held = b""

    def take(self, last: bool) -> bytes:
        """An unfinished line, such as a progress bar's, waits for one turn only."""
        new = b""
        with contextlib.suppress(BlockingIOError):
            new = os.read(self._ours, _PIPE_BYTES)
        end = new.rfind(b"\n") + 1
        if last or (self._held and not end):
            end = len(new)
        taken, self._held = self._held + new[:end], new[end:]
        return taken

    def close(self) -> None:
        os.close(self._ours)
        os.close(self.theirs)


class Workers:
    """`relayed` says that the ranks' output is gathered for a launcher on another machine."""

    def __init__(self, count: int, environment: Mapping[str, str], relayed: bool) -> None:
        self._ranks = [Worker() for _ in range(count)]
        self._pipes = [(Pipe(), Pipe()) for _ in range(count * relayed)]
        self._environment = environment
        self._sent: int | None = None
        self._fence: Fence | None = None

    def prepare(self, script: Script, folders: Sequence[str]) -> list[str]:
        """Choose the first folder that has the script. Gives the path of each rank's ring."""
        self._script = script
        self._folder = next(filter(script.is_in, folders), "")
        if not self._folder:
            missing = script.name if os.path.isdir(folders[0]) else "The folder"
            raise UsageError(
                f"{missing} is not at {folders[0]} on {os.uname().nodename}. Use a folder that "
                "all machines share, or `ray job submit --working-dir`."
            )
        prepare_samples(script.samples)
        return [f"/proc/{os.getpid()}/fd/{worker.descriptor}" for worker in self._ranks]

    def port(self, address: str, port: int | None) -> int:
        """One on which rank 0 can listen."""
        try:
            family = socket.getaddrinfo(address, 0)[0][0]
            with socket.create_server((address, port or 0), family=family) as probe:
                return int(probe.getsockname()[1])
        except OSError as error:
            raise UsageError(
                f"Rank 0 cannot listen on {address}{f':{port}' * bool(port)}, on "
                f"{os.uname().nodename}: {error.strerror}. "
                "Leave out --master-addr and --master-port, and opledger chooses them."
            ) from error

    def start(
        self, meeting: Rendezvous, group: int, variables: Mapping[str, str], quiet: bool
    ) -> None:
        script, base = self._script, {**self._environment, **variables}
        target = [*["-m"] * script.is_module, script.name, *script.args]
        for at, env in enumerate(environments(base, meeting, group)):
            output = (
                [p.theirs for p in self._pipes[at]] if self._pipes else [2 * quiet or None, None]
            )
            self._ranks[at].start(target, env, self._folder, output)
        if self._pipes:
            self._fence = Fence(self._send)

    def tend(self, number: int | None, abandoned: Set[int]) -> Report:
        """Send a signal unless it was the last one sent, and abandon some ranks' rings."""
        if self._fence:
            self._fence.hear()
        if number is not None and number != self._sent:
            self._sent = number
            self._send(number)
        for at in abandoned:
            self._ranks[at].ring.abandon()
        exits = [worker.exit() for worker in self._ranks]
        out, err = (
            b"".join(
                pipes[at].take(bool(exit)) for pipes, exit in zip(self._pipes, exits, strict=False)
            )
            for at in (0, 1)
        )
        return Report(exits, [worker.ring.head for worker in self._ranks], (out, err))

    def _send(self, number: int) -> None:
        for worker in self._ranks:
            worker.send(number)

    def close(self) -> None:
        if self._fence:
            self._fence.close()
        for worker in self._ranks:
            worker.close()
        for each in (pipe for pipes in self._pipes for pipe in pipes):
            each.close()
