"""A recorder, a notary and a coordinator wired together in this process."""

import _thread
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opledger.api.charter import StrPath, read_charter, read_settings
from opledger.attest import Attestation, Judgement
from opledger.audit import (
    Charter,
    Coordinator,
    History,
    Run,
    Schedule,
    Verdict,
    bearing_on,
    mandate,
    open_run,
)
from opledger.errors import UsageError
from opledger.findings import Finding, Gap
from opledger.node import Notary
from opledger.recorder import Recording
from opledger.storage.identity import identity
from opledger.storage.medium import UnreachableError
from opledger.storage.records import Enrolled, Exit, roster_root
from opledger.storage.ring import Ring, create_ring
from opledger.storage.samples import prepare_samples
from opledger.storage.store import Store
from opledger.summaries import Checkpoint, Devices

if TYPE_CHECKING:
    from opledger.graph.declaration import Declaration

_POLL, _RETRY = 0.1, 1.0
OUTAGE = 120.0
"""Seconds that the end of a run, or a policy that stops it, waits for the ledger."""


class _Audits:
    """A run's coordinator. After an outage of the ledger, a new one continues from there."""

    def __init__(self, store: Store, notary: Notary, key: Ed25519PrivateKey) -> None:
        self._store, self._devices, self._key = store, Devices.local([notary]), key
        self.coordinator = Coordinator()
        self._known, self._is_broken = 0, False

    def start(self, run: str, parents: Sequence[Checkpoint]) -> list[Verdict]:
        self._run, self._parents = run, parents
        signed = mandate(self._key, run, self.coordinator.enrol())
        return self.coordinator.start(self._store, run, self._devices, parents, mandate=signed)

    def audit(self, until: int | None, patience: int = 0) -> list[Verdict]:
        """Its verdict, after any that was stored although its reply was lost."""
        verdicts = []
        if self._is_broken:
            self.coordinator = Coordinator()
            verdicts = self.start(self._run, self._parents)[self._known :]
        self._is_broken = True
        if not (verdicts and verdicts[-1].closing):
            verdicts.append(self.coordinator.audit(until, patience))
        self._known, self._is_broken = verdicts[-1].number, False
        return verdicts


class Session:
    """A run that `record` makes. Its results are those of its audits so far."""

    def __init__(self, store: Store, run: str, audits: _Audits) -> None:
        self.ledger = store.location
        self.run = run
        self._history = History(store)
        self._audits = audits

    def _current(self) -> Run:
        return self._history.read([self.run]).runs[self.run]

    def _ledger(self) -> History:
        """With the statements, which may have declared figures for this one."""
        return self._history.read(bearing_on(self._history.store, [self.run]))

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return self._ledger().checkpoints(self.run)

    @property
    def findings(self) -> list[Finding]:
        """Until the block has ended, one of these says that the run is incomplete."""
        return self._ledger().findings(self.run)

    @property
    def gaps(self) -> list[Gap]:
        return self._ledger().gaps(self._current())

    @property
    def attested(self) -> Judgement | None:
        return self._audits.coordinator.attested

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def root(self) -> str | None:
        """The latest audit's root, to publish."""
        verdicts = self._current().verdicts
        return verdicts[-1].root.hex() if verdicts else None


@contextlib.contextmanager
def record(
    ledger: StrPath = "ledger",
    *,
    name: str = "python",
    policy: StrPath | None = None,
    declaration: "StrPath | Declaration | None" = None,
    parents: Iterable[StrPath] = (),
    trust: Iterable[str] = (),
    audit_every: str | None = None,
    spot_check: float | str | None = None,
    snapshot_every: str | None = None,
    keep_samples: StrPath | None = None,
) -> Iterator[Session]:
    """Record the block as a run of one device. The options are those of `opledger run`.

    A policy that stops the run does so with one KeyboardInterrupt in the main thread, on a
    violation or when recording or auditing fails. If the block catches it, audits go on.
    """
    if Recording.active:
        raise UsageError(
            "This process is being recorded already, by `opledger run` or an outer `record()`."
        )
    settings = read_settings(spot_check, snapshot_every, keep_samples, ledger)
    charter = read_charter(policy, declaration, parents, trust, audit_every, settings)
    prepare_samples(settings.samples)
    with (
        notarised(Store(ledger), name, charter) as (session, ring),
        contextlib.closing(Recording(ring, rank=0, devices=1)),
    ):
        yield session


@contextlib.contextmanager
def notarised(
    store: Store,
    name: str,
    charter: Charter,
    attest: Callable[[bytes], Attestation] | None = None,
) -> Iterator[tuple[Session, Ring]]:
    """Open a run of one device, audit what the block writes to its ring, and close it."""
    store.prepare()
    key, notary = identity(), Notary()
    audits = _Audits(store, notary, key)
    roster = audits.coordinator.enrol(), [Enrolled(notary.enrol(), "cpu", notary.commitment)]
    attestation = attest(roster_root(*roster)) if attest else None
    run = open_run(store, key, name, *roster, charter, attestation).run
    descriptor = create_ring()
    ring = Ring(descriptor)
    os.close(descriptor)
    notary.start(store, run, 0, ring, settings=charter.settings)
    audits.start(run, charter.parents)
    schedule, ended = Schedule(run, charter, [ring]), threading.Event()

    pid, status = os.getpid(), 1
    auditor = ThreadPoolExecutor(1, "opledger-auditor")
    auditing = auditor.submit(_audit_when_due, schedule, notary, audits, ended)
    try:
        yield Session(store, run, audits), ring
        status = 0
    finally:
        if os.getpid() == pid:
            with contextlib.closing(schedule):
                ended.set()
                _, failure = notary.close(Exit(status))
                auditor.shutdown()
                if failure:
                    raise UsageError(f"The log could not be written to {store.location}: {failure}")
                auditing.result()
                schedule.done(_close(audits))


def _close(audits: _Audits) -> Verdict:
    deadline = time.monotonic() + OUTAGE
    while time.monotonic() < deadline:
        with contextlib.suppress(UnreachableError):
            return audits.audit(None)[-1]
        time.sleep(_RETRY)
    try:
        return audits.audit(None)[-1]
    except UnreachableError as error:
        raise UnreachableError(
            f"{error} The run is not closed. When the ledger is back, run `opledger upload LEDGER` "
            "on this machine and then `opledger recover LEDGER`."
        ) from error


def _audit_when_due(
    schedule: Schedule, notary: Notary, audits: _Audits, ended: threading.Event
) -> None:
    may_stop = schedule.stops

    def stop() -> None:
        """Only once, so that a script which then saves is not interrupted again."""
        nonlocal may_stop
        if may_stop and not ended.is_set():
            may_stop = False
            _thread.interrupt_main()

    due, worked = None, time.monotonic()
    try:
        while not ended.wait(_POLL):
            wanted, failure = notary.news()
            if failure:
                stop()
            try:
                if due := due or schedule.due(wanted):
                    verdicts, due = audits.audit(*due), None
                    schedule.done(verdicts[-1])
                    if any(map(schedule.violated, verdicts)):
                        stop()
                worked = time.monotonic()
            except UnreachableError:
                if time.monotonic() - worked > OUTAGE:
                    stop()
                ended.wait(_RETRY)
    except Exception:
        schedule.close()  # Or `opledger audit` would wait for a verdict that never comes.
        stop()
        raise
