"""Rows that wait for a device to finish their fingerprints, or for a harmless place in the log.

A hang is diagnosed from a rank's last row and its time. So these rows are written only where the
script is about to go on, and they never advance the log's clock.
"""

import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from blake3 import blake3

from opledger.graph import Category, Count, Form
from opledger.recorder.journal import Journal
from opledger.recorder.pytorch.state.prints import Prints, is_capturing
from opledger.storage.digests import DIGEST, PRIME
from opledger.storage.ring import OP_HEADER, PACK
from opledger.storage.rows import Detail, Note

_FORM, _COUNT = Form(DIGEST, {}, ()), Count(Category.MOVEMENT, 0)
_LAST_WAIT = 2.0
"""Seconds at the end of the script. A device that hangs in a collective never finishes."""


class Outbox:
    def __init__(self, journal: Journal, secret: bytes) -> None:
        self._journal = journal
        self._secret = secret
        self._queue: deque[tuple[Sequence[Prints], Callable[[], Detail | None]]] = deque()
        self._flushing = threading.Lock()

    def digest(self, values: Iterable[int]) -> int:
        keyed = blake3(array("Q", values).tobytes(), key=self._secret)
        return int.from_bytes(keyed.digest(16), "little") % PRIME

    def later(self, needed: Sequence[Prints], make: Callable[[], Detail | None]) -> None:
        """Call a function once some fingerprints are ready, and log what it gives."""
        self._queue.append((needed, make))

    @property
    def is_waiting(self) -> bool:
        return bool(self._queue)

    def put(self, detail: Detail) -> None:
        self.later((), lambda: detail)

    def flush(self) -> None:
        """Log what is ready, in order."""
        queue = self._queue
        if not queue or is_capturing() or not self._flushing.acquire(blocking=False):
            return
        try:
            while queue and all(prints.ready for prints in queue[0][0]):
                if detail := queue.popleft()[1]():
                    self._write(detail)
        finally:
            self._flushing.release()

    def close(self) -> None:
        deadline = time.monotonic() + _LAST_WAIT
        try:
            self.flush()
            while self._queue and time.monotonic() < deadline:
                time.sleep(0.01)
                self.flush()
        except RuntimeError:
            pass  # The device has failed, which the script has been told.
        if self._queue:
            self._write(Note("unchecked", "The last work of a device"))

    def _write(self, detail: Detail) -> None:
        journal = self._journal
        site = journal.sites.get(detail) or journal.define(detail, _FORM, 0, detail, _COUNT)
        journal.append(PACK[OP_HEADER](site, journal.outside, 0))
