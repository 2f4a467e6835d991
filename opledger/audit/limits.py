"""Whether a policy's limits could be checked: a figure or a log that leaves work out passes none.

This is judged from the signed verdicts whenever they are read, and is no part of them, because a
figure may be declared after the run has closed.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opledger.audit.policy import violation
from opledger.findings import PARENT, UNCOUNTED, Finding, Gap
from opledger.storage.policy import Policy
from opledger.summaries import Checkpoint
from opledger.summaries.sources import MAX_SOURCES, NAMELESS

UNCHECKED = "unchecked-limit"

_CAUSES = {
    "file": (
        "unknown-ancestry",
        "rests on a loaded file that no known run saved. Sign a figure for it, now or later, with "
        "`opledger declare-flops PATH FLOPS`: 0 for plain data",
    ),
    "nameless": (
        "unknown-ancestry",
        "rests on weights from outside PyTorch, on a log that was lost, or on more than "
        f"{MAX_SOURCES} unknown files. Load weights from a file that has a declared figure",
    ),
    "opaque-op": (
        "opaque-op",
        "counts ops with no formula as 0. Give them one with `opledger.register_formula`",
    ),
    "unrecorded": ("unrecorded", "leaves out work that was not recorded, as the gaps say"),
    "lost": ("unrecorded", "leaves out whatever ran after a log stopped"),
    "child-process": ("child-process", "leaves out the processes that a script started"),
    "outside-call": ("outside-call", "leaves out the members of a call that are outside the run"),
    "nothing-recorded": ("nothing-recorded", "has no op at all from some device"),
    "unclaimed-flops": (
        "unclaimed-flops",
        "would be above it with the unclaimed FLOPs. Apply the limit to the ceiling",
    ),
    "imported": ("imported", "is unknown, since an import has no saves, loads or kernel digests"),
    "stale-parent": ("stale-parent", "lacks a larger figure that has since been declared for it"),
}
"""For each, the gap by which a policy accepts it, and what it does to a figure."""

_UNSEEN = {"child-process", "nothing-recorded"}
_RULES = {
    **dict.fromkeys(
        ("allowed_ops", "allowed_dtypes", "inference_only"), (*_UNSEEN, "unrecorded", "lost")
    ),
    **dict.fromkeys(("allowed_parents", "allowed_kernels"), (*_UNSEEN, "imported")),
}
"""The causes for which a log may lack what would break a rule."""


class Shortfall(NamedTuple):
    """Why a limit cannot be checked. `on` is `run`, `ceiling`, `lineage` or the key of a rule."""

    on: str
    cause: str
    saved: Checkpoint | None = None

    @property
    def gap(self) -> str:
        return _CAUSES[self.cause][0]

    @property
    def may_be_a_fault(self) -> bool:
        """Whether a device that was lost, or only out of reach, could be all there is to it."""
        is_cut_off = self.saved is not None and "unrecorded" in self.saved.gaps
        return self.gap == "unrecorded" or (self.cause == "nameless" and is_cut_off)


def shortfalls(
    policy: Policy, checkpoints: Iterable[Checkpoint], gaps: Sequence[Gap], lost: bool = False
) -> Iterator[Shortfall]:
    """Of all that a policy limits. `gaps` are the run's, and `lost` a log with no end."""
    own = {gap.code for gap in gaps if not gap.subject.startswith(PARENT)}
    own.update(["lost"] * lost)
    for key, causes in _RULES.items():
        if getattr(policy, key) not in (None, False):
            yield from (Shortfall(key, cause) for cause in sorted(own.intersection(causes)))
    if policy.max_run_flops is not None:
        yield from (Shortfall("run", c) for c in sorted(own & {*UNCOUNTED, *_UNSEEN, "lost"}))
    if (limit := policy.max_checkpoint_flops) is None:
        return
    on = "lineage" if policy.limit_applies_to == "lineage" else "ceiling"
    if "imported" in own:
        yield Shortfall(on, "imported")
    for saved in checkpoints:
        found = set(UNCOUNTED.intersection(saved.gaps))
        for digest, source in saved.sources.items():
            if not source.declared and (source.in_lineage or on == "ceiling"):
                found.add("nameless" if digest == NAMELESS else "file")
        # Until it is a gap, a later checkpoint may claim what this one did not.
        could_exceed = saved.flops <= limit < saved.flops + saved.unclaimed
        if on == "lineage" and "unclaimed-flops" in own and could_exceed:
            found.add("unclaimed-flops")
        yield from (Shortfall(on, cause, saved) for cause in sorted(found))


def unaccepted(policy: Policy, found: Iterable[Shortfall]) -> list[Shortfall]:
    """The first with each cause, for each limit."""
    first: dict[tuple[str, str], Shortfall] = {}
    for each in found:
        if each.gap not in policy.accepted_gaps:
            first.setdefault((each.on, each.cause), each)
    return list(first.values())


def unchecked(policy: Policy, shortfall: Shortfall) -> Finding:
    on, cause, saved = shortfall
    if on in _RULES:
        return limit_unchecked(policy, on, "the record of the run", cause)
    key = "max_run_flops" if on == "run" else "max_checkpoint_flops"
    figure = "the run's total" if on == "run" else f"the {on} of any checkpoint"
    if saved:
        figure = f"the {on} of {saved.title}"
    return limit_unchecked(policy, key, figure, cause)


def limit_unchecked(policy: Policy, limit: str, figure: str, cause: str) -> Finding:
    gap, effect = _CAUSES[cause]
    message = (
        f"{limit} could not be checked: {figure} {effect}. To hold only the known part to the "
        f'limit, a policy can have accepted_gaps = ["{gap}"]'
    )
    return violation(policy, Finding(UNCHECKED, message))
