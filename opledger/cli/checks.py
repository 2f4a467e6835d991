"""Saying how much a verdict's checks covered."""

from collections.abc import Mapping
from typing import Any

from opledger.cli.terminal import out, say
from opledger.summaries.checks.samples import Coverage
from opledger.words import plural


def show_checks(figures: Mapping[str, int], flops: int) -> None:
    if coverage := Coverage.of(figures, flops):
        say(out, "Spot checks:", "bold", str(coverage))


def show_witness(figures: Mapping[str, int]) -> None:
    """Whose word an auditor has for the outcomes."""
    if recomputed := figures.get("recomputed"):
        say(out, "Recomputed:", "bold", f"{plural(recomputed, 'sample')}, with the same outcomes.")
    if attested := _attested(figures):
        message = f"{plural(attested, 'outcome')}. To recompute kept samples, pass --samples DIR."
        say(out, "Attested by the devices:", "bold", message)


def _attested(figures: Mapping[str, int]) -> int:
    return max(figures.get("spot_checks", 0) - figures.get("recomputed", 0), 0)


def checks_json(figures: Mapping[str, int], flops: int) -> dict[str, Any]:
    coverage = Coverage.of(figures, flops)
    derived = {"checkable_share": coverage.share, "chance": coverage.chance} if coverage else {}
    return {**figures, **derived, "attested_by_devices": _attested(figures)}
