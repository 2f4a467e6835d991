"""The live side of auditing: asking the notaries, and signing verdicts."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opledger.attest import Judgement, Transcript, challenge
from opledger.audit.auditor import Auditor, Spread
from opledger.audit.history import History, Run
from opledger.audit.logs import Expected
from opledger.audit.orphans import Orphans, await_audit, orphans_of
from opledger.audit.verdict import Occasion, Verdict, audit_root, lasting
from opledger.audit.witness import with_stand_ins
from opledger.errors import DamageError
from opledger.storage import layout
from opledger.storage.records import Purpose, digest, public_key, sign
from opledger.storage.store import Store
from opledger.summaries import Checkpoint, Devices
from opledger.summaries.checkpoint import by_digest

PROOF_SHARE = 0.01
"""Of a run's time, what the challenges that share GPUs with it may take."""
_FIRST_GUESS = 0.02
"""Seconds that a challenge is expected to take, until one has been timed."""


class Coordinator:
    """Its key is made here and never leaves. Call `enrol`, then `start`, then `audit`.

    An audit that raises leaves the devices half way. Only a new coordinator can go on from there.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._key = Ed25519PrivateKey.generate()
        self._clock = clock
        self._waiting: frozenset[str] = frozenset()
        """The runs whose audits wait for this one's."""

    def enrol(self) -> bytes:
        """The public key, for the run's roster."""
        return public_key(self._key)

    def start(
        self,
        store: Store,
        run: str,
        notaries: Devices | None,
        parents: Sequence[Checkpoint] = (),
        spread: Spread = map,
        absent: Sequence[int] = (),
        mandate: bytes | None = None,
    ) -> list[Verdict]:
        """Continue from the verdicts in the ledger, which it returns.

        `notaries` reaches the devices that are not `absent`. Without any, all are absent.
        """
        opened = Run(store, run)
        opened.follow()
        self._store = store
        self._opening = opened.opening
        self._mandate = mandate
        self._absent = tuple(sorted(absent) if notaries else range(len(self._opening.devices)))
        self._notaries = with_stand_ins(notaries, store, Expected.of(opened), self._absent)
        self._auditor = Auditor(self._opening, self._notaries, spread)
        self._history = History(store)
        self._parents = by_digest(parents)
        self._previous = opened.digests[-1]
        self._number = len(opened.verdicts)
        self._sound = not any(lasting(verdict.findings) for verdict in opened.verdicts)
        self._started = self._clock()
        self._proving, self._longest = 0.0, _FIRST_GUESS

        if self.enrol() != self._opening.coordinator:
            self._notaries.each("forget")
        for verdict in () if opened.closed else opened.verdicts:
            if self._auditor.repeat(verdict).conclusion != verdict.conclusion:
                file = layout.verdict(run, verdict.number)
                raise DamageError("false-verdict", file, "does not follow from the logs")
        return opened.verdicts

    def audit(self, until: int | None, patience: int = 0) -> Verdict:
        """Audit the run with its saves up to a time that has passed, or close it."""
        allowed = PROOF_SHARE * (self._clock() - self._started)
        affordable = self._proving + self._longest <= allowed
        challenged = until is None or affordable or not self._auditor.shares_gpus
        challenged &= self._opening.purpose is not Purpose.IMPORTED  # Its devices are not here.
        occasion = Occasion(until, patience, challenged, self._absent)

        self._history_is_current = False
        self._orphans: dict[str, Orphans] | None = None
        heads = self._notaries.each("cut")
        conclusion, findings, waits, _ = self._auditor.conclude(heads, occasion, self._find)
        root = audit_root(self._previous, occasion, heads, conclusion.inherited)
        proofs = self._challenge(root) if challenged else ()
        findings += self._auditor.judge(root, proofs, self._absent) if challenged else []
        self._number += 1
        self._sound = self._sound and not lasting(findings)
        verdict = Verdict(
            run=self._opening.run,
            number=self._number,
            time=time.time_ns() // 1000,
            previous=self._previous,
            occasion=occasion,
            heads=tuple(heads),
            root=root,
            ok=self._sound and not findings,
            findings=tuple(findings),
            waits=tuple(waits),
            conclusion=conclusion,
            summaries=tuple(self._notaries.each("sign", root)),
            proofs=proofs,
            mandate=None if self.enrol() == self._opening.coordinator else self._mandate,
        )
        signed = sign(verdict, self._key)
        self._store.create(layout.verdict(verdict.run, verdict.number), signed)
        self._previous = digest(signed)
        return verdict

    @property
    def attested(self) -> Judgement | None:
        return self._auditor.attested

    def _challenge(self, root: bytes) -> tuple[Transcript, ...]:
        start, exchange = self._clock(), partial(self._notaries.each, "prove")
        proofs = challenge(exchange, root=root, provers=len(self._opening.devices))
        spent = self._clock() - start
        self._proving, self._longest = self._proving + spent, max(self._longest, spent)
        return proofs

    def _find(self, file: str) -> list[Checkpoint]:
        if not self._history_is_current:
            self._history.read([run for run in self._store.runs() if run != self._opening.run])
            self._history_is_current = True
        if self._mandate and not self._history.find(file, self._opening):
            self._adopt(file)
        here = self._history.find(file, self._opening)
        names = {checkpoint.name for checkpoint in here}
        return here + [parent for parent in self._parents.get(file, []) if parent.name not in names]

    def _adopt(self, file: str) -> None:
        """If another run has sealed a save of this file and not audited it, see that it is."""
        waiting, history = self._waiting | {self._opening.run}, self._history
        if self._orphans is None:
            self._orphans = {
                name: orphans_of(self._store, run)
                for name, run in history.runs.items()
                if run.opening.operator == self._opening.operator and name not in waiting
                if not run.closed and name not in history.damage
            }
        for name in [name for name, orphans in self._orphans.items() if file in orphans.digests]:
            if until := await_audit(history, name, self._orphans.pop(name)):
                other = Coordinator(self._clock)
                other._key, other._waiting = self._key, waiting
                parents = [parent for holders in self._parents.values() for parent in holders]
                # If its own coordinator comes first, all is well. If it is damaged, nothing helps.
                with contextlib.suppress(FileExistsError, DamageError):
                    stored = other.start(self._store, name, None, parents, mandate=self._mandate)
                    if not (stored and stored[-1].closing):
                        other.audit(until)
            history.read([name])
