"""The thread that turns a ring's ops into sealed segments."""

import threading
import time

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opledger.errors import UsageError
from opledger.storage.chain import Chain
from opledger.storage.drain import RingReader
from opledger.storage.records import Exit, Head
from opledger.storage.ring import PATIENCE, Ring
from opledger.storage.rows import AUDIT, SAVE

SEAL_EVERY = 0.8
"""Seconds. With the time that sealing takes, no op stays unsealed for a second."""

_POLL = 0.02
_SAVES_EVERY = 0.2
"""Seconds between the seals that saves bring forward."""
_HUNG = f"The script waited {PATIENCE:g} seconds for a seal. The ledger's file system may hang."


class Sealer:
    """Seals while the notary sweeps or proves, and whatever state the workload is in.

    If `prompt`, it seals a save at once: a checkpoint that outlived its row would have no lineage.
    """

    def __init__(self, ring: Ring, chain: Chain, key: Ed25519PrivateKey, prompt: bool) -> None:
        self._prompt = prompt
        self._ring = ring
        self._reader = RingReader(ring)
        self._chain = chain
        self._key = key
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.wanted = 0
        """A time that is not before any sealed save or request for an audit."""
        self._failure: str | None = None
        self._drained = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="opledger-sealer", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> str | None:
        """Why sealing stopped early, if it did. The log then has no end, which is a finding."""
        return self._failure or (_HUNG if self._ring.timed_out else None)

    @property
    def lag(self) -> float:
        """Seconds for which the oldest op that is not sealed has waited. It takes no lock."""
        return time.monotonic() - self._drained if self._ring.head > self._ring.tail else 0.0

    def seal(self, exit: Exit | None = None) -> Head:
        """Seal every op that has been logged."""
        with self._lock:
            head = self._ring.head
            if not self._ring.abandoned and (exit or head > self._ring.tail):
                try:
                    self._seal(head, exit)
                except Exception as error:
                    # Whatever went wrong, the workload must not wait for room for ever.
                    named = f"{type(error).__name__}: " * (not isinstance(error, UsageError))
                    self._failure = f"{named}{error}"
                    self._ring.abandon()
            return self._chain.heads[-1]

    def close(self, exit: Exit) -> None:
        self._closed.set()
        self._thread.join()
        self.seal(exit)
        self._ring.abandon()

    def _seal(self, head: int, exit: Exit | None) -> None:
        began, batch = time.monotonic(), self._reader.read(head)
        if batch.sites or exit:
            self._chain.append(batch, self._key, exit)
        self._ring.release(head)
        self._drained = began
        if any(site.op in (SAVE, AUDIT) for site in batch.sites):
            self.wanted = int(batch.time[-1])

    def _run(self) -> None:
        due, rested = time.monotonic() + SEAL_EVERY, 0.0
        while not self._closed.wait(_POLL):
            now = time.monotonic()
            if self._ring.head == self._ring.tail:
                self._drained = now
            if self._prompt and self._ring.holds_save and now >= rested:
                due, rested = now, now + _SAVES_EVERY
            if now >= due or self._ring.head - self._ring.tail > self._ring.capacity // 4:
                due = now + SEAL_EVERY
                self.seal()
