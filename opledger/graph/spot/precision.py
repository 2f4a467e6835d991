"""The arithmetic that an op declares, and what rounding in it can do to a sum of products.

A *scale* is the square root of the summed squares of the largest errors that each rounding can
make. If those errors have mean zero, Hoeffding's inequality puts the chance that their total
passes `x` scales at `2 exp(-x^2 / 2)`. A scale grows with the root of a sum's length, where the
worst case grows with the length itself.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from opledger.graph.operators.reference import Array, matmul


class Format(NamedTuple):
    roundoff: float
    floor: float
    """An absolute error that underflow explains, also where subnormal numbers are flushed."""
    largest: float

    def rounded(self, value: float) -> float:
        step = max(math.ldexp(self.roundoff, math.frexp(value)[1]), self.floor)
        return float(np.round(value / step)) * step


FORMATS = {
    "float64": Format(2.0**-52, 1e-290, 1.7e308),  # Twice its own, as the reference rounds too.
    "float32": Format(2.0**-24, 1e-30, 3.4e38),
    "tf32x3": Format(2.0**-21, 1e-30, 3.4e38),
    "tf32": Format(2.0**-10, 1e-30, 3.4e38),  # Tensor cores may truncate.
    "float16": Format(2.0**-11, 2.0**-24, 65504),
    "bfloat16": Format(2.0**-8, 1e-30, 3.38e38),
    "int32": Format(0, 1e-30, 2.0**31 - 1),
}
_BLOCKS = 16
_TINY = 5e-324


class Precision(Struct, frozen=True):
    """Each name is a key of `FORMATS`."""

    result: str
    sums: str
    operands: str | None = None
    """What they are rounded to first, if they are."""
    stages: int = 1
    """How often a partial sum may be rounded to the result's format."""

    @property
    def unit(self) -> float:
        return FORMATS[self.result].roundoff

    @property
    def working(self) -> float:
        return FORMATS[self.sums].roundoff


class Estimate(NamedTuple):
    """For each entry: the exact value, the scale of an honest error, and a bound on all that the
    device may have met on its way there."""

    exact: Array
    scale: Array
    peak: Array


def products(a: Array, b: Array, precision: Precision, a_scale: Any = None) -> Estimate:
    """`a @ b`, in any order of summation. `a_scale` is that of errors which `a` has already."""
    length, stages = a.shape[-1], precision.stages
    blocks = _block_sums(a, b)
    running = blocks.cumsum(0)
    exact, total, norm = running[-1], abs(a) @ abs(b), np.sqrt((a * a) @ (b * b))
    # Terms of one sign can all round the same way, so as far as they are, the worst case holds.
    drift = exact * (exact / (total + _TINY))
    # No order of blocks has larger partial sums. The last term is for sums in interleaved lanes.
    reach = abs(blocks).sum(0) + norm + total / _BLOCKS
    stored = np.hypot(abs(running).max(0), norm / 2) * math.sqrt(stages)
    scale = precision.working * math.sqrt(length) * reach + precision.unit * np.hypot(exact, stored)
    scale += (precision.working * length / 2 + precision.unit * (stages - 1) / 4) * drift
    scale += FORMATS[precision.result].floor * stages
    if precision.operands:
        scale += FORMATS[precision.operands].roundoff * (norm + abs(exact))
    if a_scale is not None:
        scale += np.sqrt((a_scale * a_scale) @ (b * b))
    return Estimate(exact, scale, total)


def _block_sums(a: Array, b: Array) -> Array:
    size = -(-a.shape[-1] // _BLOCKS)
    count = a.shape[-1] // size
    whole = count * size
    left = a[:, :whole].reshape(len(a), count, size).swapaxes(0, 1)
    sums = matmul(left, b[:whole].reshape(count, size, b.shape[-1]))
    if whole < len(b):
        sums[-1] += matmul(a[:, whole:], b[whole:])
    return sums
