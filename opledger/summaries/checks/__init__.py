"""Checks that what a log declares is what happened.

Each has two halves. An `Inspector` reads one device's log, and a `Judge` puts questions to the
inspectors of all devices, whose answers merge. Adding a check is one entry in `CHECKS`.
"""

from collections.abc import Callable

from opledger.storage.records import Opening
from opledger.summaries.checks import kernels, messages, samples, snapshots, traffic
from opledger.summaries.checks.halves import Context, Inspector, Judge, Outcome

CHECKS: dict[str, tuple[Callable[[Context], Inspector], Callable[[Opening], Judge]]] = {
    "samples": (samples.Inspector, samples.Judge),
    "kernels": (kernels.Inspector, kernels.Judge),
    "snapshots": (snapshots.Inspector, snapshots.Judge),
    "messages": (messages.Inspector, messages.Judge),
    "traffic": (traffic.Inspector, traffic.Judge),
}

__all__ = ["CHECKS", "Context", "Outcome"]
