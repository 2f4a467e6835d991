"""The bytes that ranks' calls send to each other, if each member sends straight to each other one.

A library may route them through a ring or a tree, which a log does not show.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opledger.analysis.report.tally import DeviceTally, Floats
from opledger.graph import TensorSpec
from opledger.storage.collectives import PARTS, ROOTED, TO_ROOT
from opledger.storage.drain import Ints
from opledger.storage.rows import Call
from opledger.storage.streams import members

SIDE = 128
"""The matrix has at most so many rows."""


class Traffic(NamedTuple):
    """Row `i` of `matrix` is what ranks `i * band` and on sent. Each member's call counts."""

    matrix: Floats
    band: int
    sent: Counter[str]
    calls: Counter[str]
    unsized: set[str]
    """The kinds of which some calls do not say what went where."""


def band_of(devices: int, rows: int) -> int:
    """A power of two, so that bands end where machines and groups do."""
    return 1 << ((devices - 1) // rows).bit_length()


def traffic(devices: Sequence[DeviceTally]) -> Traffic:
    band = band_of(len(devices), SIDE)
    side = -(-len(devices) // band)
    result = Traffic(np.zeros((side, side)), band, Counter(), Counter(), set())

    @functools.cache
    def group(stream: str) -> tuple[Ints, Ints]:
        """A stream's members, and how many of them are in each band."""
        try:
            ranks = np.array(members(stream, len(devices)))
        except ValueError:
            ranks = np.zeros(0, np.int64)  # Verification has made it a finding.
        return ranks, np.bincount(ranks // band, minlength=side)

    for rank, device in enumerate(devices):
        row = result.matrix[rank // band]
        for call, count in device.calls.items():
            result.calls[call.kind] += count
            ranks, in_band = group(call.stream)
            size = TensorSpec(call.dtype, (call.elements,)).bytes
            if _is_unsized(call) or not len(ranks):
                result.unsized.add(call.kind)
            elif not call.gives or len(ranks) == 1:
                continue
            elif call.sends or call.kind in TO_ROOT:
                pairs = zip(ranks.tolist(), call.sends, strict=False)
                for peer, own in pairs if call.sends else [(call.root or 0, size)]:
                    if peer != rank and 0 <= peer < len(devices):
                        row[peer // band] += float(own * count)
                        result.sent[call.kind] += own * count
            else:
                each = size * PARTS[call.kind] // len(ranks) if call.kind in PARTS else size
                others = in_band - (np.arange(side) == rank // band)
                row += others * float(each * count)
                result.sent[call.kind] += each * count * (len(ranks) - 1)
    return result


def _is_unsized(call: Call) -> bool:
    """An imported call may lack its partners, its root or its sizes, and a false one be absurd."""
    if not all(0 <= size < 1 << 63 for size in (call.elements, *call.sends)):
        return True
    if call.kind == "all_to_all" and not call.sends:
        return True
    return ":alone@" in call.stream or (call.kind in ROOTED and call.root is None)
