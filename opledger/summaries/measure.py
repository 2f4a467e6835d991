"""Exact FLOP sums, and the one rule by which all answers merge."""

from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pyroaring import BitMap, BitMap64

from opledger.graph import Category
from opledger.storage.segment import CATEGORIES, Segment

A = TypeVar("A")
_SETS = (set, BitMap, BitMap64)
Rows = NDArray[np.integer] | slice


class ByRank(dict[int, A]):
    """An argument of a question, of which a device needs only the entry for its rank."""


class ByStream(dict[str, A]):
    """An argument of a question, of which a device needs only the entries for its streams."""


class Flops(NamedTuple):
    """FLOPs in each category that has any."""

    tensor_math: int = 0
    elementwise: int = 0
    reduction: int = 0

    @property
    def total(self) -> int:
        return sum(self)


assert CATEGORIES[: len(Flops._fields)] == list(Flops._fields)


def merge(a: A, b: A) -> A:
    """Add numbers, unite sets, and merge dicts by key and tuples by field.

    The rule is commutative and associative. Lists are joined, and so keep the order of ranks.
    It may change `a`, and reuse parts of `b`.
    """
    left: Any = a
    right: Any = b
    if isinstance(left, dict):
        for key, value in right.items():
            left[key] = merge(left[key], value) if key in left else value
    elif isinstance(left, _SETS):
        left |= right
    elif isinstance(left, tuple):
        left = tuple.__new__(type(left), map(merge, left, right))
    elif left is not None:
        left += right
    merged: A = left
    return merged


def exact_sums(values: NDArray[np.int64], groups: NDArray[np.integer], size: int) -> list[int]:
    """The sum of each group, which may pass 2^64."""
    high, low = np.zeros((2, size), np.int64)
    np.add.at(high, groups, values >> 32)
    np.add.at(low, groups, values & 0xFFFFFFFF)
    return [(h << 32) + rest for h, rest in zip(high.tolist(), low.tolist(), strict=True)]


def flops_by_group(
    segment: Segment, rows: Rows, groups: NDArray[np.integer] | int, size: int
) -> list[Flops]:
    width = len(CATEGORIES)
    keys = segment.category[rows].astype(np.intp) + groups * width
    sums = exact_sums(segment.flops[rows], keys, size * width)
    return [Flops(*sums[at : at + len(Flops._fields)]) for at in range(0, len(sums), width)]


def flops_of(segment: Segment, rows: Rows) -> Flops:
    return flops_by_group(segment, rows, 0, 1)[0]


def training_rows(segment: Segment) -> NDArray[np.bool_]:
    """The ops that count as unclaimed until some checkpoint's lineage holds them."""
    return segment.training & segment.in_category(Category.TENSOR_MATH)
