"""Keeping a coordinator for a run.

There is one remedy, whether the coordinator died, an audit broke off, or a device left or came
back: a new coordinator, which continues from the ledger.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from opledger.audit import Verdict
from opledger.cluster.actors import CoordinatorActor, here, hire, started
from opledger.cluster.notaries import Notaries, Reach
from opledger.cluster.pulse import UNREACHABLE, Pulse
from opledger.errors import UsageError
from opledger.storage.store import Store
from opledger.summaries import Checkpoint

_POLL = 0.1


class DeviceLeftError(UsageError):
    """An audit was broken off, as it might have waited for that device for ever."""


class Auditing:
    """`audit` waits, so it is for a thread of its own, while another tends the notaries."""

    def __init__(self, store: Store, notaries: Notaries) -> None:
        self._store = store
        self._notaries = notaries
        self._closed = threading.Event()
        self._term = self._known = self._until = 0
        self._reach: Reach | None = Reach()
        """What the coordinator was started with, or None if it must be replaced."""
        self._hire()

    def key(self) -> bytes:
        """The first coordinator's, for the roster."""
        return bytes(started([self._enrolling], "the coordinator")[0])

    def start(
        self, run: str, parents: Sequence[Checkpoint], mandate: Callable[[bytes], bytes]
    ) -> None:
        self._run, self._parents, self._mandate = run, parents, mandate
        self._starting = self._start(Reach())

    def audit(self, until: int | None, patience: int) -> Iterator[Verdict]:
        """Its verdict, after any that a coordinator stored and did not live to report."""
        try:
            if self._reach != self._notaries.reach or (until is None and self._reach.absent):
                self._replace()
            assert self._reach
            for verdict in self._wait(self._starting):
                if verdict.number > self._known:
                    yield self._note(verdict)
                    if verdict.closing:
                        return
            if until is not None and self._reach.silent:
                # A save may depend on what a silent device has logged, so it waits for that. So
                # does one that an audit which broke off was to take in.
                until = self._until
            verdict = self._wait(self._actor.audit.remote(until, patience))
        except BaseException:
            self._dismiss()
            raise
        yield self._note(verdict)

    def close(self) -> None:
        self._closed.set()
        self._dismiss()

    def _note(self, verdict: Verdict) -> Verdict:
        self._known, self._until = verdict.number, verdict.occasion.until or self._until
        return verdict

    def _hire(self) -> None:
        self._actor, self._enrolling = hire(CoordinatorActor, here())

    def _dismiss(self) -> None:
        self._reach = None
        with contextlib.suppress(ray.exceptions.RayError):
            ray.kill(self._actor)

    def _replace(self) -> None:
        self._dismiss()
        self._store.prepare()
        # After an outage, a device that is about to catch up should not be named.
        deadline = time.monotonic() + UNREACHABLE
        while self._notaries.stuck and time.monotonic() < deadline and not self._closed.is_set():
            time.sleep(_POLL)
        self._term += 1
        self._hire()
        self._wait(self._enrolling)
        self._reach = self._notaries.reach
        self._starting = self._start(self._reach)

    def _start(self, reach: Reach) -> Any:
        notaries, absent = self._notaries, reach.absent
        present = [None if rank in absent else each for rank, each in enumerate(notaries.actors)]
        machines = [seat.machine for seat in notaries.seats]
        terms = self._parents, self._mandate(self.key()), self._term, self._known
        return self._actor.start.remote(self._store, self._run, present, machines, *terms)

    def _wait(self, call: Any) -> Any:
        pulse = Pulse[bool](self._actor, 1)
        while not ray.wait([call], timeout=_POLL)[0]:
            pulse.take(self._actor.tend.remote)  # One that it gives up is killed, which ends this.
            left = self._reach and self._notaries.reach.absent - self._reach.absent
            if left or self._closed.is_set():
                raise DeviceLeftError("a device does not answer")
        return ray.get(call)
