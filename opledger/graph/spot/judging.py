"""Whether rounding explains what a device gave."""

import math
from typing import Any, NamedTuple

import numpy as np

from opledger.graph.operators.reference import Array
from opledger.graph.spot.estimates import KINDS
from opledger.graph.spot.precision import FORMATS, Precision

_SURPRISE = math.log(1e12)
"""Each of the two tests fails an honest device less than once in so many times."""


class Sample(NamedTuple):
    """`operands` are those of a function in `KINDS`, and `result` is the device's own."""

    kind: str
    precision: Precision
    operands: tuple[Any, ...]
    result: Array


class Judged(NamedTuple):
    """`entries` leaves out those that overflow or are not numbers, on which nothing is said."""

    entries: int
    excess: float
    """The error as a multiple of what rounding allows."""

    @property
    def is_wrong(self) -> bool:
        return self.excess > 1


def judge(sample: Sample) -> Judged:
    """One entry may be far off, or many a little, as with lower precision than was declared."""
    form = FORMATS[sample.precision.result]
    with np.errstate(all="ignore"):
        exact, scale, peak = KINDS[sample.kind](sample.precision, *sample.operands)
        errors = abs(sample.result - exact)
        ratios = errors / (scale + form.floor)
        counted = np.isfinite(exact + scale) & (peak < FORMATS[sample.precision.sums].largest / 2)
        if not np.isfinite(sample.result).all():  # That says nothing if an overflow explains it.
            counted &= np.isfinite(sample.result) | (
                np.maximum(peak, abs(exact)) < form.largest / 2
            )
            ratios = np.where(np.isnan(ratios), math.inf, ratios)
        if not len(ratios := ratios[counted]):
            return Judged(0, 0)
        worst = ratios.max() / math.sqrt(2 * (_SURPRISE + math.log(2 * len(ratios))))
        # Equal rows have equal errors, which are one piece of evidence.
        share = _SURPRISE / len(set(errors[counted].tolist()))
        typical = math.sqrt(
            (ratios**2).sum() / len(ratios) / (1 + 2 * math.sqrt(share) + 2 * share)
        )
    return Judged(len(ratios), float(max(worst, typical)))
