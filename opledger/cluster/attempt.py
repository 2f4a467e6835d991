"""One run, notarised and audited. Whoever starts the ranks calls `open`, `step` and `finish`.

Training goes on whatever fails here, unless a policy says otherwise.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opledger.attest import Attestation, DeviceInfo
from opledger.audit import Charter, Schedule, Verdict, mandate, open_run
from opledger.cluster.actors import cause
from opledger.cluster.auditing import Auditing, DeviceLeftError
from opledger.cluster.metrics import RunMeter
from opledger.cluster.notaries import Notaries, Rank, Reach, Seat
from opledger.cluster.pulse import LOST, UNREACHABLE
from opledger.cluster.services import prove_gpus
from opledger.errors import UsageError
from opledger.storage.medium import UnreachableError
from opledger.storage.records import roster_root
from opledger.storage.store import Store
from opledger.storage.streams import name_ranks

POLL = 0.05
_CLOSING_TRIES = 4
_LONGEST_PAUSE = 30.0


class Observer(Protocol):
    def working(self, what: str) -> contextlib.AbstractContextManager[object]: ...
    def started(self, run: str, devices: int, kind: str) -> None: ...
    def audited(self, verdict: Verdict) -> None: ...
    def problem(self, message: str) -> None: ...


class Attempt:
    def __init__(
        self, store: Store, seats: Sequence[Seat], observer: Observer, unproven: bool = False
    ) -> None:
        """Place the notaries and the coordinator, and challenge the GPUs."""
        self._store = store
        self._observer = observer
        self._events: queue.SimpleQueue[Verdict | Exception | None] = queue.SimpleQueue()
        """From the thread of an audit: its verdicts, and then why it failed, or None."""
        self._is_auditing = self._is_closed = False
        self._audited = Reach()
        self._due: tuple[int | None, int] | None = None
        self._failures, self._failed_at, self._retry_at = 0, 0.0, 0.0
        self._failure: Exception | None = None
        self._outage: str | None = None
        self.stopped = False
        """Whether the policy wants the script stopped."""
        self.violated = False
        """Whether that is for a finding, which a restart would not mend."""
        self._flops = 0
        """What the run had executed by its latest audit."""

        with contextlib.ExitStack() as stack:
            with observer.working("Starting the notaries"):
                self._notaries = stack.enter_context(contextlib.closing(Notaries(seats)))
                self._auditing = Auditing(store, self._notaries)
                stack.callback(self._auditing.close)
                self._roster = self._auditing.key(), self._notaries.roster()
            self._attestation: Attestation | None = None
            self._provers: Sequence[DeviceInfo | None] = [None] * len(seats)
            if seats[0].gpu is not None and not unproven:
                with observer.working("Challenging the GPUs"):
                    gpus = [(seat.machine, seat.gpu or "") for seat in seats]
                    self._attestation, self._provers = prove_gpus(gpus, roster_root(*self._roster))
            self._stack = stack.pop_all()

    def open(
        self, key: Ed25519PrivateKey, name: str, charter: Charter, ranks: Sequence[Rank]
    ) -> None:
        """Open the run in the ledger. The ranks may start recording once this returns."""
        store, self._ranks, self._charter = self._store, ranks, charter
        self.run = run = open_run(store, key, name, *self._roster, charter, self._attestation).run
        self._schedule = Schedule(run, charter, ranks)
        self._stack.callback(self._schedule.close)
        self._meter = RunMeter(run, name, len(ranks), charter.policy, sum(charter.earlier.values()))
        self._stack.callback(self._meter.close)
        self._auditing.start(run, charter.parents, partial(mandate, key, run))
        self._notaries.start(store, run, self._provers, charter.settings)
        self._heard_all = time.monotonic()
        self._observer.started(run, len(ranks), self._roster[1][0].kind)

    def step(self) -> None:
        """Do what is due, without waiting."""
        self._tend()
        if self._is_auditing or time.monotonic() < self._retry_at:
            return
        notaries = self._notaries
        anyway = notaries.reach != self._audited
        if notaries.stuck and not (anyway or notaries.reach.absent):
            return  # The cut would only wait for the ledger.
        self._due = self._due or self._schedule.due(notaries.wanted, anyway)
        if self._due:
            self._start_audit(*self._due)

    def finish(self) -> None:
        """Once every rank has ended, store the ends of the logs and make the closing audit."""
        deadline = time.monotonic() + LOST
        while not self._notaries.settle(2 * UNREACHABLE) and time.monotonic() < deadline:
            self._pause()
        while self._is_auditing:
            self._pause()
        if self._notaries.reach.lost:
            with contextlib.suppress(UsageError):
                self._store.recover()
        tries = 0
        while not self._is_closed and tries < _CLOSING_TRIES:
            self._start_audit(None, 0)
            while self._is_auditing:
                self._pause()
            if not isinstance(self._failure, UnreachableError):
                tries += 1
            elif time.monotonic() > deadline:
                break
            resume = time.monotonic() + 0.5 * tries + 0.1
            while not self._is_closed and time.monotonic() < resume:
                self._pause()
        if not self._is_closed:
            assert self._failure
            self._observer.problem(f"The run could not be closed: {cause(self._failure)}")
            if self._notaries.stuck:
                self._observer.problem(
                    "What is not in the ledger is in each machine's spool. "
                    "Run `opledger upload LEDGER` there, and then `opledger recover LEDGER`."
                )

    def next_charter(self) -> Charter:
        """For a restart of this run, once it has finished."""
        charter = self._charter
        return replace(
            charter,
            earlier={**charter.earlier, self.run: self._flops},
            unrecorded=(*charter.unrecorded, *[self.run] * self._notaries.outlived()),
        )

    def close(self) -> None:
        self._stack.close()

    def _pause(self) -> None:
        time.sleep(POLL / 5)
        self._tend()

    def _tend(self) -> None:
        notaries, before = self._notaries, self._notaries.reach
        for rank, problem in notaries.tend(self._ranks):
            self._observer.problem(problem)
            self._meter.lost(rank)
            self.stopped |= self._schedule.stops
        if left := notaries.reach.silent - before.silent:
            self._observer.problem(f"Nothing has come from {name_ranks(left)} for a while.")
        if not notaries.reach.silent:
            self._heard_all = time.monotonic()
        # Until it is back, neither its FLOPs nor any new save are held to the policy.
        self.stopped |= self._schedule.stops and time.monotonic() - self._heard_all > LOST
        if notaries.stuck and not self._outage:
            self._observer.problem(f"Sealed files wait on local disk. {notaries.stuck}")
        self._outage = notaries.stuck

        while not self._events.empty():
            event = self._events.get()
            if isinstance(event, Verdict):
                self._take(event)
            else:
                self._end_audit(event)

    def _take(self, verdict: Verdict) -> None:
        self._flops, self._is_closed = verdict.conclusion.flops.total, verdict.closing
        verdict = self._schedule.with_limits(verdict)
        self._observer.audited(verdict)
        self._meter.audited(verdict)
        self.violated |= self._schedule.violated(verdict)
        self.stopped |= self.violated
        self._latest = verdict

    def _start_audit(self, until: int | None, patience: int) -> None:
        def audit() -> None:
            try:
                for verdict in self._auditing.audit(until, patience):
                    self._events.put(verdict)
            except Exception as error:
                self._events.put(error)
            else:
                self._events.put(None)

        self._is_auditing, self._audited = True, self._notaries.reach
        self._meter.audit_started()
        threading.Thread(target=audit, name="opledger-audit", daemon=True).start()

    def _end_audit(self, failure: Exception | None) -> None:
        now, self._is_auditing, self._failure = time.monotonic(), False, failure
        if failure is None:
            self._due, self._failures = None, 0
            self._schedule.done(self._latest)
            return
        self._meter.lost(None)
        if isinstance(failure, DeviceLeftError):
            return
        if not self._failures:
            self._failed_at = now
            self._observer.problem(
                f"An audit broke off, and a new coordinator will make it: {cause(failure)}"
            )
        self._failures += 1
        self._retry_at = now + min(0.25 * 1.5 ** min(self._failures, 20), _LONGEST_PAUSE)
        self.stopped |= self._schedule.stops and now - self._failed_at > LOST
