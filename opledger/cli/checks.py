"""Saying how much a verdict's checks covered."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from opledger.cli.terminal import out, say
from opledger.summaries.checks.samples import Coverage
from opledger.words import plural


def show_checks(figures: Mapping[str, int], flops: int) -> None:
    if coverage := Coverage.of(figures, flops):
        say(out, "Spot checks:", "bold", str(coverage))
    count = Counter(figures)
    if snapshots := count["snapshots"]:
        message = f"{snapshots:,} taken, and {plural(count['replica_comparisons'], 'comparison')}"
        sampled = "A weight in training is checked at sampled steps, and between them only against "
        say(out, "Snapshots:", "bold", f"{message} between replicas. {sampled}a replica.")
    if tensors := count["tensors_read_back"] + count["tensors_not_read_back"]:
        message = f"{count['tensors_read_back']:,} of {plural(tensors, 'saved or loaded tensor')}"
        say(out, "Read back:", "bold", f"{message}.")
    if calls := count["calls"]:
        message = f"The data of {count['calls_compared']:,} of {plural(calls, 'call')}"
        say(out, "Traffic:", "bold", f"{message} was compared.")


def show_witness(figures: Mapping[str, int]) -> None:
    """Whose word an auditor has for the outcomes."""
    if recomputed := figures.get("recomputed"):
        say(out, "Recomputed:", "bold", f"{plural(recomputed, 'sample')}, with the same outcomes.")
    if attested := _attested(figures):
        advice = " To recompute kept samples, pass --samples DIR." * (recomputed is None)
        say(out, "Attested by the devices:", "bold", f"{plural(attested, 'outcome')}.{advice}")


def _attested(figures: Mapping[str, int]) -> int:
    return max(figures.get("spot_checks", 0) - figures.get("recomputed", 0), 0)


def checks_json(figures: Mapping[str, int], flops: int) -> dict[str, Any]:
    coverage = Coverage.of(figures, flops)
    derived = {"checkable_share": coverage.share, "chance": coverage.chance} if coverage else {}
    return {**figures, **derived, "attested_by_devices": _attested(figures)}
