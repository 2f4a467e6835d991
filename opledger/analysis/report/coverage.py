"""How much a verdict's checks covered, in words."""

import re
from collections.abc import Mapping

from opledger.analysis.report.units import data

_SPOT_CHECKS = ("checkable_flops", "spot_checks", "fewest_spot_checks", "recomputed")
"""These figures have sentences of their own."""

_LABELS = {
    "Snapshots": {
        "snapshots": "Snapshots of parameters and optimizer state",
        "buffers_compared": "Buffers held against an earlier snapshot",
        "buffers_skipped": "Buffers that a snapshot could not read",
        "tensors_read_back": "Saved or loaded tensors held against their files",
        "tensors_not_read_back": "Saved or loaded tensors not held against them",
        "replica_comparisons": "Comparisons of replicas",
    },
    "Traffic": {
        "calls": "Calls that moved data",
        "comparable_calls": "Of those, with contents that can be compared",
        "calls_compared": "Of those, compared",
        "bytes_that_calls_explain": "The most sent that calls can explain",
    },
    "Kernels": {"kernels": "Compiled kernels, by digest"},
}
_COUNTER = re.compile(r"(\w+)_bytes_(sent|received)")


def figures(checks: Mapping[str, int]) -> dict[str, dict[str, str]]:
    """By check and label. A figure with no label is still shown, by its name."""
    labels = {key: (check, own[key]) for check, own in _LABELS.items() for key in own}
    groups: dict[str, dict[str, str]] = {}
    for key in labels | dict(checks):
        if key not in checks or key in _SPOT_CHECKS:
            continue
        if counter := _COUNTER.fullmatch(key):
            check, label = "Traffic", f"Counted as {counter[2]} over {counter[1].upper()}"
        else:
            check, label = labels.get(key, ("Other", key.replace("_", " ").capitalize()))
        value = data(checks[key]) if "bytes" in key else f"{checks[key]:,}"
        groups.setdefault(check, {})[label] = value
    return groups
