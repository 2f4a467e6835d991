"""Pausing the ranks of a machine that no longer hears its launcher.

The job may be restarted elsewhere meanwhile, and they must not write over its checkpoints.
"""

import signal
import threading
import time
from collections.abc import Callable

SECONDS = 10.0
"""Less than Ray takes, by default, to give a machine up."""


class Fence:
    def __init__(self, send: Callable[[int], object], seconds: float = SECONDS) -> None:
        self._send = send
        self._seconds = seconds
        self._heard = time.monotonic()
        self._is_paused = False
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="opledger-fence", daemon=True)
        self._thread.start()

    def hear(self) -> None:
        """It takes two calls to resume: the first may have been on its way all that time."""
        with self._lock:
            before, self._heard = self._heard, time.monotonic()
            if self._is_paused and self._heard - before < self._seconds:
                self._is_paused = False
                self._send(signal.SIGCONT)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.wait(self._seconds / 20):
            with self._lock:
                if not self._is_paused and time.monotonic() - self._heard > self._seconds:
                    self._is_paused = True
                    self._send(signal.SIGSTOP)
