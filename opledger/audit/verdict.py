"""What an audit signs."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import astuple

from opledger.attest import Transcript
from opledger.findings import Finding, Gap
from opledger.storage.records import Head, Record, digest, pack
from opledger.summaries import Checkpoint, Flops
from opledger.summaries.waiting import MOMENTARY


class Occasion(Struct, frozen=True):
    """What the coordinator chose for an audit. All else follows from the logs and the proofs."""

    until: int | None
    """The time up to which it takes in saves. The closing audit has none, and takes in all."""
    patience: int = 0
    """Microseconds after which a rank that keeps others waiting has stalled."""
    challenged: bool = True
    absent: tuple[int, ...] = ()
    """The devices that it could not reach. Their stored logs answer, and they prove nothing."""


class Conclusion(Struct, frozen=True):
    """What follows from the logs. The totals cover the run so far; the rest is new."""

    ops: int
    flops: Flops
    checkpoints: tuple[Checkpoint, ...]
    paths: tuple[tuple[int, str], ...]
    recounts: tuple[tuple[int, int], ...]
    inherited: tuple[Checkpoint, ...]
    gaps: tuple[Gap, ...]
    checks: dict[str, int]
    """How much the checks in `summaries.checks` have covered."""


class Verdict(Record, frozen=True):
    kind = "verdict"
    run: str
    number: int
    time: int
    previous: bytes
    occasion: Occasion
    heads: tuple[Head, ...]
    root: bytes
    ok: bool
    """Whether this audit has no finding, and no earlier one has a finding that lasts."""
    findings: tuple[Finding, ...]
    waits: tuple[Finding, ...]
    """Ranks that keep others waiting, and may only be slow."""
    conclusion: Conclusion
    summaries: tuple[bytes, ...]
    proofs: tuple[Transcript, ...]
    mandate: bytes | None = None
    """A signed `Mandate`, if the coordinator is not the one that the opening names."""

    @property
    def closing(self) -> bool:
        return self.occasion.until is None


PASSING = MOMENTARY | {"unreachable"}
"""Findings that lapse, unless the next audit makes them again."""
CUT_SHORT = PASSING | {"incomplete", "unmatched-call"}
"""Findings about how a run ended. One that crashed after saving is a sound parent."""


def lasting(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.code not in PASSING]


def audit_root(
    previous: bytes, occasion: Occasion, heads: Sequence[Head], inherited: Sequence[Checkpoint]
) -> bytes:
    """One hash over all that a verdict is derived from."""
    chosen = [occasion.until, occasion.patience, occasion.challenged, occasion.absent]
    parents = [
        [
            c.name,
            sorted(c.spans.items()),
            sorted(c.executed.items()),
            sorted((file, *astuple(source)) for file, source in c.sources.items()),
            c.gaps,
            c.at_most,
            c.signer,
        ]
        for c in inherited
    ]
    return digest(pack(["opledger root", previous, chosen, [h.digest for h in heads], parents]))
