"""The arithmetic that an op declares, and what rounding in it can do to a sum of products.

A *scale* is the square root of the summed squares of the largest errors that each rounding can
make. If those errors have mean zero, Hoeffding's inequality puts the chance that their total
passes `x` scales at `2 exp(-x^2 / 2)`. A scale grows with the root of a sum's length, where the
worst case grows with the length itself.
"""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from opledger.graph.operators.reference import Array, matmul


class Format(NamedTuple):
    roundoff: float
    floor: float
    """An absolute error that underflow explains, also where subnormal numbers are flushed."""
    largest: float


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
    length = a.shape[-1]
    blocks = _block_sums(a, b)
    exact, total = blocks.sum(0), matmul(abs(a), abs(b))
    norm = np.sqrt(matmul(a * a, b * b))
    # Terms of one sign can all round the same way, so as far as they are, the worst case holds.
    drift = exact * exact / np.where(total > 0, total, 1) / 2
    # No order of blocks has larger partial sums. The last term is for sums in interleaved lanes.
    reach = abs(blocks).sum(0) + norm + total / _BLOCKS
    scale = precision.working * (np.sqrt(length) * reach + length * drift)
    stored = np.hypot(abs(blocks.cumsum(0)).max(0), norm / 2) * np.sqrt(precision.stages)
    scale += precision.unit * (np.hypot(exact, stored) + (precision.stages - 1) * drift / 2)
    scale += FORMATS[precision.result].floor * precision.stages
    if precision.operands:
        scale += FORMATS[precision.operands].roundoff * (norm + abs(exact))
    if a_scale is not None:
        scale += np.sqrt(matmul(a_scale * a_scale, b * b))
    return Estimate(exact, scale, total)


def _block_sums(a: Array, b: Array) -> Array:
    size = -(-a.shape[-1] // _BLOCKS)
    count = a.shape[-1] // size
    whole = count * size
    left = a[:, :whole].reshape(len(a), count, size).swapaxes(0, 1)
    sums = matmul(left, b[:whole].reshape(count, size, b.shape[-1]))
    sums[-1] += matmul(a[:, whole:], b[whole:])
    return sums
