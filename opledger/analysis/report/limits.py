"""A run's FLOPs against its policies' limits, and what of that fits on one chart."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opledger.audit.limits import Shortfall, unaccepted
from opledger.storage.policy import Policy
from opledger.summaries import Checkpoint

REACH = 10
"""A figure more than so many times the run's own would flatten its curve."""


class Marks(NamedTuple):
    """Checkpoints on the curve of FLOPs: their times, and one figure for each, by its name."""

    times: Sequence[int]
    figures: Mapping[str, Sequence[int]]


class Limit(NamedTuple):
    """`on` is `run`, `ceiling` or `lineage`. It is `signed` into the run, or the verifier's."""

    policy: str
    signed: bool
    on: str
    allowed: int
    used: int
    at_least: bool = False
    is_checked: bool = True
    spent: int = 0
    """The part of `used` that is from the runs of which this is a restart."""

    @property
    def label(self) -> str:
        if self.spent:
            return "Left of the limit" if self.signed else "Left of the verifier's limit"
        whose = "Limit" if self.signed else "Verifier's limit"
        return f"{whose} on {'the run' if self.on == 'run' else f'{self.on}s'}"


def limits_of(
    policy: Policy,
    signed: bool,
    executed: int,
    spent: int,
    checkpoints: Sequence[Checkpoint],
    shortfalls: Sequence[Shortfall],
) -> Iterator[Limit]:
    low = {each.on for each in shortfalls}
    unchecked = {each.on for each in unaccepted(policy, shortfalls)}

    def limit(on: str, allowed: int, used: int, spent: int = 0) -> Limit:
        return Limit(policy.name, signed, on, allowed, used, on in low, on not in unchecked, spent)

    if policy.max_run_flops is not None:
        yield limit("run", policy.max_run_flops, executed + spent, spent)
    if policy.max_checkpoint_flops is not None:
        on = "lineage" if policy.limit_applies_to == "lineage" else "ceiling"
        used = max((c.flops if on == "lineage" else c.ceiling for c in checkpoints), default=0)
        yield limit(on, policy.max_checkpoint_flops, used)


def marks_of(checkpoints: Sequence[Checkpoint], executed: int) -> Marks:
    """With much inherited, the marks only show how far the run itself had come."""
    # A false verdict may state anything, which no axis could hold.
    checkpoints = [
        c
        for c in checkpoints
        if all(0 <= n < 10**39 for n in (c.time, c.flops, c.ceiling, *c.executed.values()))
    ]
    if any(c.ceiling > REACH * executed for c in checkpoints):
        figures = {"Checkpoint saved": [c.executed.get(c.run, 0) for c in checkpoints]}
    else:
        inherits = ", inherited too" * any(
            c.ceiling > c.executed.get(c.run, 0) for c in checkpoints
        )
        figures = {
            f"Checkpoint's ceiling{inherits}": [c.ceiling for c in checkpoints],
            "Its lineage": [c.flops for c in checkpoints],
        }
    return Marks([c.time for c in checkpoints], figures if checkpoints else {})


def in_reach(limits: Sequence[Limit], marks: Marks, executed: int) -> dict[str, int]:
    """A limit on checkpoints is drawn only with the figures that it applies to."""
    return {
        limit.label: max(limit.allowed - limit.spent, 0)
        for limit in limits
        if limit.allowed - limit.spent <= REACH * executed
        and (limit.on == "run" or len(marks.figures) != 1)
    }
