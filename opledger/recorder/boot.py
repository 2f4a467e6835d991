"""The first code of a workload process: start recording, then become `python -u SCRIPT`."""

import atexit
import fcntl
import os
import runpy
import signal
import sys
import time
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import TracebackType

from opledger.recorder import Recording
from opledger.storage.ring import Ring

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
"""The signals that a launcher passes on."""

_GLOO_GRACE = 0.1
"""Seconds. Gloo's threads abort the process if they free a tensor while Python shuts down."""

# `-c` puts the working folder first on the path, where a user's module could shadow one of ours.
_BOOT = f"import sys; del sys.path[:not sys.flags.safe_path]; import {__name__} as b; b.main()"


def command(ring: int, lifeline: int, target: Sequence[str]) -> list[str]:
    """How to run `SCRIPT ARG...` or `-m MODULE ARG...` with these inherited descriptors."""
    return [sys.executable, "-u", "-c", _BOOT, str(ring), str(lifeline), *target]


def main() -> None:
    descriptor, lifeline = map(int, sys.argv[1:3])
    target = sys.argv[3:]
    _end_with_launcher(lifeline)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)  # Ray's workers block some.
    ring = Ring(descriptor)
    os.close(descriptor)
    rank, devices = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    recording = Recording(ring, rank, devices)
    pid, succeeded = os.getpid(), False

    # Registered first, so it runs after the script's own handlers, which may still save.
    @atexit.register
    def finish() -> None:
        if os.getpid() == pid:
            recording.close()
            if succeeded:
                ring.finish()
            if "torch.distributed" in sys.modules:
                time.sleep(_GLOO_GRACE)

    try:
        _run(target)
        succeeded = True
    except SystemExit as exit:
        succeeded = exit.code in (None, 0)
        raise
    except BaseException:
        _hide_our_frames()
        raise


def _end_with_launcher(lifeline: int) -> None:
    """Have the kernel kill this process group when the launcher's end of a pipe closes."""
    os.set_inheritable(lifeline, False)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        return
    sys.exit("The launcher is gone.")


def _run(target: list[str]) -> None:
    """Run the script in the real `__main__`, as the interpreter would."""
    namespace = vars(sys.modules["__main__"])
    del namespace["sys"], namespace["b"]
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    script = os.path.abspath(target[0])
    if target[0] == "-m":
        sys.argv = ["-m", *target[2:]]
        sys.path[:0] = [] if sys.flags.safe_path else [os.getcwd()]
        run_module(target[1])
    elif os.path.isdir(script):
        sys.argv = target
        sys.path.insert(0, script)
        run_module("__main__", alter_argv=False)
    else:
        sys.argv = target
        sys.path[:0] = [] if sys.flags.safe_path else [os.path.dirname(os.path.realpath(script))]
        loader = SourceFileLoader("__main__", script)
        namespace.update(__file__=script, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(script), script, "exec", dont_inherit=True), namespace)


def _hide_our_frames() -> None:
    """Start the traceback that is about to be shown at the script, as it would be without us."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace and trace.tb_frame.f_code.co_filename in ("<string>", __file__):
            trace = trace.tb_next
        show(kind, error.with_traceback(trace), trace)

    sys.excepthook = hook
