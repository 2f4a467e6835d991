"""Opening a run: the operator signs its roster and its terms into the ledger."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opledger.attest import Attestation
from opledger.audit.history import History, Run
from opledger.errors import DamageError, UsageError
from opledger.storage import layout
from opledger.storage.policy import Policy
from opledger.storage.records import (
    Cover,
    Enrolled,
    Mandate,
    Opening,
    Purpose,
    pack,
    public_key,
    sign,
)
from opledger.storage.rows import text
from opledger.storage.settings import Settings
from opledger.storage.store import Store
from opledger.summaries import Checkpoint

if TYPE_CHECKING:
    from opledger.graph.declaration import Declaration


@dataclass(frozen=True)
class Charter:
    """What a run is held to, and what it may build on. It is checked before anything starts."""

    policy: Policy | None = None
    declaration: "Declaration | None" = None
    parents: Sequence[Checkpoint] = ()
    """Checkpoints from other ledgers and from certificates."""
    audit_every: float | None = None
    settings: Settings | None = None
    """For the recorders' checks."""
    purpose: Purpose = Purpose.WORKLOAD
    statement: bytes | None = None
    earlier: Mapping[str, int] = field(default_factory=dict)
    """The runs of which this is a restart, with their FLOPs."""
    unrecorded: Sequence[str] = ()
    """Those of them in which a rank trained on after its log had stopped."""

    def __post_init__(self) -> None:
        if self.policy is None:
            return
        asked, allowed = self.audit_every, self.policy.audit_every
        if asked is not None and allowed is not None and asked > allowed:
            raise UsageError(
                f"The policy requires an audit every {allowed:g} seconds, and an option cannot "
                f"loosen that to {asked:g}."
            )
        if self.declaration:
            from opledger.audit.approval import rule_on
            from opledger.graph.profile import step_profiles

            profiles = step_profiles(self.declaration)
            if findings := rule_on(self.policy, self.declaration, profiles).findings:
                raise UsageError(f"The policy refuses the declaration. {findings[0].message}")


def open_run(
    store: Store,
    identity: Ed25519PrivateKey,
    script: str,
    coordinator: bytes,
    devices: Sequence[Enrolled],
    charter: Charter,
    attestation: Attestation | None = None,
) -> Opening:
    operator = public_key(identity)
    opening = Opening(
        run=layout.new_run(),
        time=time.time_ns() // 1000,
        script=text(script),
        operator=operator,
        coordinator=coordinator,
        devices=tuple(devices),
        covers=_uncovered(store, operator),
        purpose=charter.purpose,
        policy=charter.policy,
        declaration=pack(charter.declaration) if charter.declaration else None,
        attestation=pack(attestation) if attestation else None,
        spot_check=charter.settings.spot_check if charter.settings else None,
        statement=charter.statement,
        earlier=dict(charter.earlier),
        unrecorded=tuple(charter.unrecorded),
    )
    store.create(layout.opening(opening.run), sign(opening, identity))
    return opening


def bearing_on(store: Store, names: Sequence[str]) -> list[str]:
    """These runs and the operator's statements, the only others that can change their figures."""
    stated = (each.run for each in _openings(store) if each.purpose is not Purpose.WORKLOAD)
    return list(dict.fromkeys((*stated, *names)))


def _openings(store: Store) -> list[Opening]:
    """Those that can be read. Unlike a `History`, this costs nothing for each audit."""

    def read(name: str) -> Opening | None:
        with contextlib.suppress(DamageError):
            return Run(store, name).opening
        return None

    return list(filter(None, store.each(read, store.runs())))


def _uncovered(store: Store, operator: bytes) -> tuple[Cover, ...]:
    """Each run's latest record, unless one of the operator's openings covers it already."""
    others = _openings(store)
    covered = {cover for each in others if each.operator == operator for cover in each.covers}
    reached = {(cover.run, cover.audits) for cover in covered}
    audits = store.each(lambda each: max(store.count(layout.verdicts(each.run)) - 1, 0), others)
    grown = [
        o.run for o, count in zip(others, audits, strict=True) if (o.run, count) not in reached
    ]
    runs = History(store).read(grown).runs.values()
    latest = (Cover(run.id, len(run.verdicts), run.digests[-1]) for run in runs)
    return tuple(cover for cover in latest if cover not in covered)


def mandate(identity: Ed25519PrivateKey, run: str, coordinator: bytes) -> bytes:
    """With this a coordinator may continue a run, and audit the stored logs of the others."""
    return sign(Mandate(run, coordinator), identity)
